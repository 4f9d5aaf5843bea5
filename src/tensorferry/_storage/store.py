"""A place that has checkpoints: a file system, or an object store."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from tensorferry._buffers.spec import Bytes
from tensorferry._engine.closing import Closing
from tensorferry._errors import CheckpointError
from tensorferry._plan.plan import Carry
from tensorferry._storage import paths


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """The checkpoint, or a file of it, is not there."""


def failure(path: str, cause: object, kind: type[Exception] = CheckpointError) -> Exception:
    return kind(paths.printable(f"loading {path} failed: {cause}"))


class Blob(Protocol):
    """An open file or object. Its bytes are those of one version, or reading them raises."""

    @property
    def path(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read(self, nbytes: int, offset: int) -> bytes: ...


class Content(NamedTuple):
    """The bytes of a file that is to be written."""

    nbytes: int
    pieces: Callable[
        [], Iterator[Bytes]
    ]  # In order. Each is valid until the second after it comes.
    buffers: list[Any] | None = None  # All of them, where they are at hand.

    @classmethod
    def of(cls, contents: Bytes) -> "Content":
        return cls(contents.nbytes, lambda: iter([contents]))


class Store(Closing):
    """Its blobs stay open until it closes."""

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    def may_have(self, folder: str) -> bool:
        """Whether files can be written there without making it first."""
        return True

    @abstractmethod
    def names_in(self, folder: str) -> list[str]: ...

    @abstractmethod
    def open(self, path: str) -> Blob:
        """Raises ``MissingCheckpointError`` if it is not there."""

    @abstractmethod
    def read(self, targets: dict[Any, list[tuple[int, Bytes]]], direct: bool | None) -> None:
        """Fill each array of each blob from its offset there."""

    @abstractmethod
    def carry(self, blobs: list[Any], direct: bool | None) -> Carry:
        """For a plan whose ranks are these blobs."""

    @abstractmethod
    def writing(
        self, path: str, like: str | None = None
    ) -> AbstractContextManager[Callable[[Content], None]]:
        """Give the call that writes a file, which takes the place of ``path`` if it succeeds.

        Whatever stands in the way of that and can be known beforehand raises on entering. The file
        gets the permissions of the one at ``like``, by default the one that it replaces.
        """

    @abstractmethod
    def claiming(self, folder: str) -> AbstractContextManager[bool]:
        """Make the folder. Give whether other saves into it are kept out during the block."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """It need not exist."""
