"""The classes of ucxx's low-level module that its asyncio API hands out."""

from typing import Any, Self

from tensorferry._messaging.tags import Probed
from tensorferry.compat.ucxx.exceptions import *  # noqa: F403
from tensorferry.compat.ucxx.exceptions import UCXUnsupportedError
from tensorferry.compat.ucxx.types import Tag, TagMask, TagMaskFull

UCXXTag, UCXXTagMask, UCXXTagMaskFull = Tag, TagMask, TagMaskFull

_NO_LOW_LEVEL = "tensorferry has ucxx's asyncio API, and not its low-level workers and requests"


def __getattr__(name: str) -> Any:
    raise AttributeError(f"ucxx.libucxx has no {name}: {_NO_LOW_LEVEL}")


class UCXWorker:
    """Programs that offer both of ucxx's APIs name this class in their annotations."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise UCXUnsupportedError(_NO_LOW_LEVEL)


class UCXAddress(bytes):
    """Where a process can be reached. It can be pickled, and sent as a buffer."""

    __slots__ = ()

    @classmethod
    def create_from_buffer(cls, buffer: Any) -> Self:
        return cls(memoryview(buffer))

    @property
    def length(self) -> int:
        return len(self)

    def tobytes(self) -> bytes:
        return bytes(memoryview(self))


class TagProbeResult:
    def __init__(self, probed: Probed | None) -> None:
        self._probed = probed

    @property
    def matched(self) -> bool:
        return self._probed is not None

    @property
    def sender_tag(self) -> Tag:
        return Tag(self._match().tag)

    @property
    def length(self) -> int:
        return self._match().nbytes

    @property
    def handle(self) -> int | None:
        """Set if the probe removed the message."""
        claim = self._match().claim
        return None if claim is None else id(claim)

    def __bool__(self) -> bool:
        return self.matched

    def _match(self) -> Probed:
        if self._probed is None:
            raise AttributeError("the probe matched no message")
        return self._probed
