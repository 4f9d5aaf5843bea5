"""A checkpoint held in memory for other processes to fetch as tensors, or to copy as a file."""

from collections.abc import Callable
from typing import Any

from tensorferry._buffers import View
from tensorferry._buffers.device_array import dense_strides
from tensorferry._buffers.spec import Bytes, private_bytes
from tensorferry._engine import description
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.ticket import Ticket, as_ticket
from tensorferry._errors import InvalidArgumentError
from tensorferry._storage import header
from tensorferry._storage.checkpoint import Checkpoint, failure
from tensorferry._storage.file import File
from tensorferry._storage.header import Entry
from tensorferry._storage.loading import stored_spec
from tensorferry._storage.paths import PathLike
from tensorferry._storage.replacing import replacing
from tensorferry._weights.share import Share

# One piece is written while the next is fetched.
_PIECE_BYTES = 32 << 20


class ServedCheckpoint(Share):
    """A share of the tensors, whose description also leads to the bytes of one whole file."""

    def __init__(self, engine: CoreEngine, path: PathLike) -> None:
        with Checkpoint(path) as checkpoint:
            specs = {name: stored_spec(checkpoint, name, torch=True) for name in checkpoint.names}
            image, entries = (_merge if checkpoint.sharded else _copy)(checkpoint)
        data = image.ctypes.data + image.nbytes - sum(entry.nbytes for entry in entries.values())
        tensors = {
            name: View(
                spec, data + entries[name].start, dense_strides(spec.shape, spec.itemsize), image
            )
            for name, spec in specs.items()
        }
        self.nbytes, self.count = image.nbytes, len(tensors)
        self._image = engine.register(image)
        file = [self._image.ticket._region, self._image.ticket._secret.hex()]
        super().__init__(engine, tensors, snapshot=False, extras={"file": file})

    def close(self) -> None:
        super().close()
        self._image.close()


class Download:
    """The file behind the ticket of a ``ServedCheckpoint``."""

    def __init__(self, engine: CoreEngine, ticket: Ticket | str) -> None:
        ticket = as_ticket(ticket)
        head = engine.open(ticket)
        with head, description.decoding(head._native.description, head.peer) as fields:
            if "file" not in fields:
                raise InvalidArgumentError("this ticket does not come from `tensorferry serve`")
            region, secret = int(fields["file"][0]) % (1 << 64), bytes.fromhex(fields["file"][1])
        self.remote = engine.open(Ticket._make(ticket._address, ticket._owner, region, secret))

    def save(self, path: str, on_progress: Callable[[int], object]) -> None:
        nbytes = self.remote.nbytes
        buffers = [private_bytes(min(nbytes, _PIECE_BYTES)) for _ in range(2)]
        with replacing(path) as file:
            writing = file.start_write(b"")
            for number, offset in enumerate(range(0, nbytes, _PIECE_BYTES)):
                piece = self.remote.read(buffers[number % 2][: nbytes - offset], offset)
                writing.wait()
                writing = file.start_write(piece, offset)
                on_progress(piece.nbytes)
            writing.wait()


def _copy(checkpoint: Checkpoint) -> tuple[Bytes, dict[str, Entry]]:
    shard = checkpoint.shard(checkpoint.path)
    entries = shard.header.entries
    image = private_bytes(shard.header.data_start + sum(each.nbytes for each in entries.values()))
    with File(shard.fd, shard.path) as file:
        return file.read(image), entries


def _merge(checkpoint: Checkpoint) -> tuple[Bytes, dict[str, Entry]]:
    found = {name: checkpoint.find(name) for name in checkpoint.names}
    metadata: dict[str, Any] = {}
    for shard in dict.fromkeys(shard for shard, _ in found.values()):
        metadata |= shard.header.metadata
    entries = header.lay_out({name: (each.kind, each.shape) for name, (_, each) in found.items()})
    try:
        header.check_count(len(entries))
        start = header.encode(entries, metadata or None)
    except header.FormatError as error:
        raise failure(checkpoint.path, f"as one file, {error}") from None
    image = private_bytes(len(start) + sum(entry.nbytes for entry in entries))
    image.data[: len(start)] = start
    data = image[len(start) :]
    checkpoint.read((entry.name, data[entry.start : entry.end]) for entry in entries)
    return image, {entry.name: entry for entry in entries}
