"""What the fuzzer and the quick tests need of a parser."""

import contextlib

import tensorferry as ferry


class Target(contextlib.ExitStack):
    """Feeds bytes to one parser. Making one sets it up in a folder, and closing it cleans up."""

    # Valid inputs, from which mutation starts.
    seeds: list[bytes]
    # Whether the seeds are text, whose tokens are worth mutating whole.
    textual = False
    # Seconds to wait where a damaged input may rightly get no further.
    patience = 0.005

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def feed(self, data):
        """Raise a FerryError to refuse the input. Any other exception is a finding."""
        raise NotImplementedError

    def accepts(self, data):
        try:
            self.feed(data)
        except ferry.FerryError:
            return False
        return True


class RefusedError(ferry.FerryError):
    """For a refusal that a target sees in some other form than an exception."""
