"""The context manager that everything with a ``close()`` is."""

from abc import ABC, abstractmethod
from typing import Self


class Closing(ABC):
    __slots__ = ()

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class ClosingWriter(Closing):
    """Leaving its block normally waits for the background writes. An exception gives them up."""

    __slots__ = ()

    @abstractmethod
    def abort(self) -> None: ...

    @abstractmethod
    def _finish_writes(self) -> None: ...

    def __exit__(self, *exception: object) -> None:
        if exception[0] is not None:
            return self.abort()
        try:
            self._finish_writes()
        except BaseException:
            self.abort()
            raise
        self._close_after_block()

    def _close_after_block(self) -> None:
        self.close()
