"""Finding a checkpoint's files, and which of them has which tensor."""

import bisect
import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tensorferry._buffers.spec import Bytes
from tensorferry._engine.closing import Closing
from tensorferry._errors import CheckpointError, InvalidArgumentError
from tensorferry._storage import folders, header, paths
from tensorferry._storage.header import Entry, FormatError, Header
from tensorferry._storage.store import Blob, MissingCheckpointError, Store, failure
from tensorferry._storage.stores import store_for


@dataclass(frozen=True, eq=False)
class Shard:
    blob: Blob
    header: Header

    @property
    def path(self) -> str:
        return self.blob.path


class Checkpoint(Closing):
    """A file, or the shards of an index. A shard is opened and checked when it is first asked for.

    It then stays open, so its header and its data are of one version even if it is replaced.
    """

    def __init__(self, path: paths.PathLike, store: Store | None = None) -> None:
        self.path = paths.name_of(path)
        self.store = store or store_for(self.path)
        self.folder: str | None = None  # The path that was given, if that is a folder.
        self._shards: dict[str, Shard] = {}
        try:
            if self.store.is_folder(self.path):
                self.folder, self.path = self.path, _choose_in_folder(self.store, self.path)
            with blaming(self.path):
                blob = self.store.open(self.path)
                self.sharded = _looks_like_an_index(self.path, _start_of(blob))
                if self.sharded:
                    self._homes = read_index(blob)
                else:
                    self._homes = dict.fromkeys(self._add_shard(blob).header.entries, self.path)
        except BaseException:
            if store is None:
                self.close()
            raise

    @property
    def names(self) -> list[str]:
        return list(self._homes)

    def select(self, names: Iterable[str] | None) -> list[str]:
        """Each is a tensor's name, or else the dotted prefix of some."""
        if names is None:
            return self.names
        chosen: list[str] = []
        for name in [names] if isinstance(names, str) else names:
            if not isinstance(name, str):
                raise TypeError(f"a tensor's name is text, not {type(name).__name__}")
            found = [name] if name in self._homes else self._below(name)
            if not found:
                raise failure(self.path, f"it has no tensor named {name!r}", InvalidArgumentError)
            chosen += found
        return list(dict.fromkeys(chosen))

    def _below(self, prefix: str) -> list[str]:
        """Return the names under ``prefix``, in the checkpoint's order."""
        # The slash is the character after the dot.
        start, end = (bisect.bisect_left(self._by_name, (prefix + mark,)) for mark in "./")
        return [name for name, _ in sorted(self._by_name[start:end], key=lambda each: each[1])]

    @functools.cached_property
    def _by_name(self) -> list[tuple[str, int]]:
        return sorted((name, position) for position, name in enumerate(self._homes))

    def find(self, name: str) -> tuple[Shard, Entry]:
        shard = self.shard(self._homes[name])
        if name not in shard.header.entries:
            raise failure(self.path, f"the shard {shard.path} lacks the tensor {name!r}")
        return shard, shard.header.entries[name]

    def shard(self, path: str) -> Shard:
        if path not in self._shards:
            try:
                with blaming(path):
                    self._add_shard(self.store.open(path))
            except FileNotFoundError:
                if os.path.islink(path):
                    raise
                cause = f"the shard {path} is missing, or a save has just replaced the checkpoint"
                raise failure(self.path, cause, MissingCheckpointError) from None
        return self._shards[path]

    def read(self, targets: Iterable[tuple[str, Bytes]], direct: bool | None = None) -> None:
        """Fill an array of bytes for each name."""
        by_blob: dict[Blob, list[tuple[int, Bytes]]] = {}
        for name, array in targets:
            shard, entry = self.find(name)
            by_blob.setdefault(shard.blob, []).append(
                (shard.header.data_start + entry.start, array)
            )
        self.store.read(by_blob, direct)

    def close(self) -> None:
        self.store.close()

    def _add_shard(self, blob: Blob) -> Shard:
        length = header.stated_length(_start_of(blob), blob.size)
        parsed = header.parse(blob.read(length, header.LENGTH_BYTES), blob.size)
        self._shards[blob.path] = shard = Shard(blob, parsed)
        return shard


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    try:
        with paths.explaining("loading", path):
            yield
    except FormatError as error:
        raise failure(path, error) from None


def _start_of(blob: Blob) -> bytes:
    return blob.read(min(header.START_BYTES, blob.size), 0)


def listed_in(store: Store, index: str) -> set[str]:
    """The shards of an index, relative to its folder. None, if it is missing or damaged."""
    try:
        with blaming(index):
            shards = set(read_index(store.open(index)).values())
    except CheckpointError:
        return set()
    return {os.path.relpath(shard, os.path.dirname(index) or ".") for shard in shards}


def _choose_in_folder(store: Store, folder: str) -> str:
    def shards_of(index: str) -> set[str]:
        return listed_in(store, os.path.join(folder, index))

    def tensors_of(name: str) -> set[str]:
        path = os.path.join(folder, name)
        with contextlib.suppress(CheckpointError, OSError):
            if not store.is_folder(path):
                return set(Checkpoint(path, store).names)
        return set()

    with blaming(folder):
        return os.path.join(folder, folders.choose(store.names_in(folder), shards_of, tensors_of))


def _looks_like_an_index(path: str, start: bytes) -> bool:
    """Judge by contents as well as name, since a resolved link into a cache has no suffix."""
    if path.lower().endswith(".json"):
        return True
    is_text = b"\0" not in start and len(start) > header.LENGTH_BYTES
    return is_text and start.lstrip().startswith(b"{")


def read_index(blob: Blob) -> dict[str, str]:
    """The path of each tensor's shard."""
    path, size = blob.path, blob.size
    if size == 0:
        raise FormatError("the index is empty")
    if size > header.MAX_BYTES:
        raise FormatError(f"the index of {size} bytes is over the limit of {header.MAX_BYTES}")
    text = blob.read(size, 0)
    if cause := header.name_other_format(text[: header.START_BYTES]):
        raise FormatError(cause)
    weight_map = header.parse_json(text, "the index").get("weight_map")
    if not isinstance(weight_map, dict):
        raise FormatError("it is JSON, but has no weight_map as the index of a checkpoint does")
    folder = os.path.dirname(path)
    for name, shard in weight_map.items():
        if (
            not isinstance(shard, str)
            or not shard
            or "\0" in shard
            or shard != paths.printable(shard)
        ):
            raise FormatError(f"the index gives no file name for the tensor {name!r}")
        # Judged by the name alone, so that the links of a Hugging Face cache may lead elsewhere.
        if os.path.isabs(shard) or ".." in shard.split("/"):
            raise FormatError(f"the index names the shard {shard}, which is outside the folder")
    return {name: os.path.join(folder, shard) for name, shard in weight_map.items()}
