"""Copying the files of a served checkpoint."""

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator

import numpy as np

from tensorferry._buffers.spec import Bytes, private_bytes
from tensorferry._engine import description
from tensorferry._engine.closing import Closing
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import InvalidArgumentError, PeerLostError
from tensorferry._plan.destination import Destination, reading
from tensorferry._plan.manifest import Leaf
from tensorferry._plan.new_trees import NewTree
from tensorferry._storage import disk, folders, paths
from tensorferry._storage.replacing import Draft, replacing
from tensorferry._storage.store import Content
from tensorferry._weights.catalog import ticket_beside
from tensorferry._weights.client import ShareClient, Wish
from tensorferry._weights.relaying import Stager
from tensorferry._weights.source import Manifests
from tensorferry._weights.waiting import Waiter

# One piece is written while the next is fetched.
_PIECE_BYTES = 32 << 20
_WEIGHTS = ("weights",)


class Pull(Closing):
    def __init__(self, engine: CoreEngine, ticket: Ticket) -> None:
        head = engine.open(ticket)
        with head, description.decoding(head._native.description, head.peer) as fields:
            if "files" not in fields:
                raise InvalidArgumentError("this ticket does not come from `tensorferry serve`")
            self._client = ShareClient(engine, ticket_beside(ticket, fields["files"]), Manifests())
        self._source = source = self._client.obtain(
            Wish(0), lambda it: it, engine._timeout, Waiter()
        )
        leaf = source.manifest.nodes.get(_WEIGHTS)
        if (
            not isinstance(leaf, Leaf)
            or leaf.strides
            or source.manifest.parts[leaf.part].offsets != [0]
        ):
            raise PeerLostError(f"{ticket.address} serves no file of weights")
        self._leaf, self.nbytes = leaf, leaf.spec.nbytes

    @property
    def transport(self) -> str:
        return self._source.transport

    @property
    def has_others(self) -> bool:
        return any(path[:1] == ("others",) and path[1:] for path in self._source.manifest.nodes)

    def to_folder(
        self, folder: str, relay: bool, on_progress: Callable[[int], object]
    ) -> list[str]:
        """Return the paths that it wrote. That of the weights comes first."""
        source = self._source
        wanted = Destination("the share", ["name", "others"])
        tree = wanted.begin(None, source.manifest, source.values).run(reading(source.read))
        name, others = tree["name"], tree["others"]
        if not (
            isinstance(others, dict) and all(type(each) is np.ndarray for each in others.values())
        ):
            raise PeerLostError(f"{self._client.target.address} serves something other than files")
        weights = self._path_in(folder, name, lambda name: name.endswith(".safetensors"))
        files = {self._path_in(folder, each, folders.is_companion): others[each] for each in others}
        with paths.explaining("saving", folder):
            for path in [weights, *files]:
                os.makedirs(os.path.dirname(path), exist_ok=True)
        # No file takes its name before all have been written.
        with contextlib.ExitStack() as drafts:
            for path, contents in files.items():
                draft = drafts.enter_context(replacing(path))
                disk.write(draft, Content.of(contents.reshape(-1).view(np.uint8)))
            self.to_file(weights, relay, on_progress)
        return [weights, *files]

    def to_file(self, path: str, relay: bool, on_progress: Callable[[int], object]) -> None:
        """``on_progress`` gets the number of bytes so far."""
        with replacing(path) as draft:
            afar = not self._source.is_local(0)
            if relay and afar and (memory := _mapped(draft, self.nbytes)) is not None:
                self._relay(draft, memory, on_progress)
            else:
                disk.write(draft, Content(self.nbytes, lambda: self._pieces(on_progress)))

    def close(self) -> None:
        self._client.close()

    def _path_in(self, folder: str, name: object, allowed: Callable[[str], bool]) -> str:
        """No name from the peer may lead out of the folder, by itself or through a link there."""
        parts = name.split("/") if isinstance(name, str) and name.isprintable() else [""]
        if all(part and not part.startswith(".") for part in parts) and allowed(parts[-1]):
            inside = os.path.join(os.path.realpath(folder), *parts[:-1])
            if os.path.realpath(inside) == inside.rstrip("/") or inside == "/":
                return os.path.join(folder, *parts)
        raise PeerLostError(
            f"{self._client.target.address} serves a file named {name!r}, which would lie outside "
            "the folder, be hidden, or be no part of a model"
        )

    def _pieces(self, on_progress: Callable[[int], object]) -> Iterator[Bytes]:
        buffers = [private_bytes(min(self.nbytes, _PIECE_BYTES)) for _ in range(2)]
        for number, offset in enumerate(range(0, self.nbytes, _PIECE_BYTES)):
            piece = buffers[number % 2][: self.nbytes - offset]
            self._source.read([(0, piece, np.array([[offset, piece.nbytes, 0]]))])
            on_progress(offset + piece.nbytes)
            yield piece

    def _relay(self, draft: Draft, memory: Bytes, on_progress: Callable[[int], object]) -> None:
        """The file itself is the staging buffer, so that others can read what it has so far."""
        source, before = self._source, self._source.nbytes
        plan = NewTree(source.manifest, {_WEIGHTS: self._leaf}, "the share").plan
        with Stager(self._client, True, lambda _: memory) as stager:
            with source.waiter.beating(lambda: on_progress(source.nbytes - before)):
                stager.stage(source, plan)
            on_progress(self.nbytes)
            with paths.explaining("saving", draft.path):
                os.fsync(draft.fd)


def _mapped(draft: Draft, nbytes: int) -> Bytes | None:
    """None where the file system cannot map it."""
    if draft.in_place:
        return None
    with paths.explaining("saving", draft.path):
        os.posix_fallocate(
            draft.fd, 0, nbytes
        )  # On a full disk, a store to the mapping would fault.
    try:
        return np.frombuffer(mmap.mmap(draft.fd, nbytes), np.uint8)
    except OSError:
        return None
