"""Finding a checkpoint's files, and which of them has which tensor."""

import bisect
import contextlib
import errno
import functools
import itertools
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tensorferry._engine.closing import Closing
from tensorferry._errors import CheckpointError, InvalidArgumentError
from tensorferry._storage import folders, header, paths
from tensorferry._storage.file import File
from tensorferry._storage.header import Entry, FormatError, Header


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """The checkpoint, or a file of it, is not there."""


def failure(path: str, cause: object, kind: type[Exception] = CheckpointError) -> Exception:
    return kind(paths.printable(f"loading {path} failed: {cause}"))


@dataclass(frozen=True, eq=False)
class Shard:
    path: str
    fd: int
    header: Header


class Checkpoint(Closing):
    """A file, or the shards of an index. A shard is opened and checked when it is first asked for.

    It then stays open, so its header and its data are of one version even if it is replaced.
    """

    def __init__(self, path: paths.PathLike) -> None:
        self.path = paths.name_of(path)
        self._files = contextlib.ExitStack()
        self._shards: dict[str, Shard] = {}
        if os.path.isdir(self.path):
            self.path = _choose_in_folder(self.path)
        with _blaming(self.path), _opened(self.path) as (fd, size):
            start = os.pread(fd, header.START_BYTES, 0)
            self.sharded = _looks_like_an_index(self.path, start)
            if self.sharded:
                self._homes = _read_index(self.path, fd, size)
        if not self.sharded:
            try:
                self._homes = dict.fromkeys(self.shard(self.path).header.entries, self.path)
            except BaseException:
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
            if self.sharded and not os.path.lexists(path):
                raise failure(self.path, f"the shard {path} is missing", MissingCheckpointError)
            with _blaming(path):
                fd, size = self._files.enter_context(_opened(path))
                length = header.stated_length(os.pread(fd, header.START_BYTES, 0), size)
                parsed = header.parse(_read(fd, length, header.LENGTH_BYTES), size)
            self._shards[path] = Shard(path, fd, parsed)
        return self._shards[path]

    def read(self, targets: Iterable[tuple[str, Any]], direct: bool | None = None) -> None:
        """Fill a buffer for each name, with one request to each shard."""
        by_shard: dict[Shard, list[tuple[Entry, Any]]] = {}
        for name, buffer in targets:
            shard, entry = self.find(name)
            by_shard.setdefault(shard, []).append((entry, buffer))
        for shard, wanted in by_shard.items():
            wanted.sort(key=lambda each: each[0].start)
            lengths = [entry.nbytes for entry, _ in wanted]
            local = [0, *itertools.accumulate(lengths[:-1])]
            in_file = [shard.header.data_start + entry.start for entry, _ in wanted]
            with File(shard.fd, shard.path, direct=direct) as file:
                file.read_blocks([buffer for _, buffer in wanted], local, in_file, lengths)

    def close(self) -> None:
        self._files.close()


@contextlib.contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        with paths.explaining("loading", path):
            yield
    except FormatError as error:
        raise failure(path, error) from None


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[int, int]]:
    """A descriptor, and the file's size."""
    try:
        os.stat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        cause = "there is no such file or folder"
        if os.path.islink(path):
            cause = f"it is a dangling symbolic link, whose target {os.readlink(path)} is missing"
        raise failure(path, cause, MissingCheckpointError) from None
    with paths.opened(path, os.O_RDONLY) as fd:
        facts = os.fstat(fd)
        if not stat.S_ISREG(facts.st_mode):
            raise FormatError("it is not a regular file")
        yield fd, facts.st_size


def _read(fd: int, nbytes: int, offset: int) -> bytes:
    contents = b""
    while len(contents) < nbytes:
        more = os.pread(fd, nbytes - len(contents), offset + len(contents))
        if not more:
            raise FormatError("the file was truncated while it was read")
        contents += more
    return contents


def _choose_in_folder(folder: str) -> str:
    def shards_of(index: str) -> set[str]:
        path = os.path.join(folder, index)
        try:
            with _blaming(path), _opened(path) as (fd, size):
                shards = set(_read_index(path, fd, size).values())
        except CheckpointError:
            return set()  # The damage is reported if this index is the one chosen.
        return {os.path.relpath(shard, folder) for shard in shards}

    def tensors_of(name: str) -> set[str]:
        path = os.path.join(folder, name)
        with contextlib.suppress(CheckpointError, OSError):
            if os.path.isfile(path):
                with Checkpoint(path) as checkpoint:
                    return set(checkpoint.names)
        return set()

    with _blaming(folder):
        return os.path.join(folder, folders.choose(os.listdir(folder), shards_of, tensors_of))


def _looks_like_an_index(path: str, start: bytes) -> bool:
    """Judge by contents as well as name, since a resolved link into a cache has no suffix."""
    if path.lower().endswith(".json"):
        return True
    is_text = b"\0" not in start and len(start) > header.LENGTH_BYTES
    return is_text and start.lstrip().startswith(b"{")


def _read_index(path: str, fd: int, size: int) -> dict[str, str]:
    """The path of each tensor's shard."""
    if size == 0:
        raise FormatError("the index is empty")
    if size > header.MAX_BYTES:
        raise FormatError(f"the index of {size} bytes is over the limit of {header.MAX_BYTES}")
    text = _read(fd, size, 0)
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
