"""The transports of this build, and the choice of a stream to a peer."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorferry import _native
from tensorferry._errors import UnavailableError


class Transport(NamedTuple):
    name: str
    bit: int
    kind: str  # "copy", or how a stream reaches a listener: "host", "address" or "upgrade".
    automatic: bool  # Used without being listed.

    @property
    def local(self) -> bool:
        return self.kind == "host"

    @property
    def carries(self) -> tuple[str, ...]:
        """The transports that a connection of this stream offers."""
        return (*_COPY_BACKENDS, self.name) if self.local else (self.name,)


TRANSPORTS = {row[0]: Transport(*row) for row in _native.transports()}  # Fastest first.
_COPY_BACKENDS = [each.name for each in TRANSPORTS.values() if each.kind == "copy"]
STREAMS = [each for each in TRANSPORTS.values() if each.kind != "copy"]
# Every listener takes this one on its port.
PORT_STREAM = next(each for each in STREAMS if each.kind == "address")


def transport_bits(names: Iterable[str]) -> int:
    return sum(1 << TRANSPORTS[name].bit for name in names)


class StreamChoice:
    """Yields an engine's streams, fastest first, and collects why each was passed over."""

    def __init__(self, ours: tuple[str, ...]) -> None:
        self._ours = ours
        self.reasons: dict[str, str] = {}
        self.faster: dict[str, str] = {}  # The reasons for those before the current stream.

    def __iter__(self) -> Iterator[Transport]:
        for stream in STREAMS:
            self.faster = dict(self.reasons)
            for name in stream.carries:
                if name in self._ours or TRANSPORTS[name].automatic:
                    self.reasons[name] = "not among this engine's transports"
            if set(stream.carries) & set(self._ours):
                yield stream

    def pass_over(self, stream: Transport, why: str) -> None:
        self.reasons |= {name: why for name in stream.carries if name in self._ours}

    def failure(self, goal: str) -> UnavailableError:
        causes = "; ".join(f"{name}: {why}" for name, why in self.reasons.items())
        return UnavailableError(f"no transport can {goal} ({causes})")
