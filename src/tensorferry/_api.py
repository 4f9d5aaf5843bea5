"""The public engine, which joins the layers."""

from tensorferry._engine.engine import CoreEngine
from tensorferry._storage.file import File
from tensorferry._storage.paths import PathLike


class Engine(CoreEngine):
    """Serves this process's regions and opens those of others. Any thread may use it.

    Args:
        address: Where to listen, as ``host:port``. Port 0 takes a free one.
        transports: The only ones to use and to serve. Defaults to ``TENSORFERRY_TRANSPORTS``, or
            else all but "ucx".
        key: If set, only engines with the same key can connect. Defaults to ``TENSORFERRY_KEY``.
        timeout: How many seconds a transfer may go without progress.
        advertise: The ``host`` or ``host:port`` that tickets name, where peers cannot reach
            ``address`` itself. For a wildcard address it defaults to this host's name.
    """

    def open_file(self, path: PathLike, mode: str = "r", direct: bool | None = None) -> File:
        """Open a file to read ("r"), to read and write ("r+"), or emptied or new ("w").

        By default each request goes through the page cache or past it, whichever is faster.
        ``direct`` fixes the choice. True raises where the file system has no direct I/O.
        """
        return File._open(self, path, mode, direct)
