"""A checkpoint held in memory for other processes to fetch as tensors, or to copy as a file."""

import contextlib
import os
from typing import Any

from tensorferry._buffers import View
from tensorferry._buffers.device_array import dense_strides
from tensorferry._buffers.spec import Bytes, private_bytes
from tensorferry._engine.closing import Closing
from tensorferry._engine.engine import CoreEngine
from tensorferry._storage import folders, header
from tensorferry._storage.checkpoint import Checkpoint, blaming
from tensorferry._storage.header import Entry
from tensorferry._storage.loading import stored_spec
from tensorferry._storage.paths import PathLike
from tensorferry._storage.store import Blob, Store, failure
from tensorferry._weights.share import Share

# transformers keeps a tokenizer's further chat templates here.
_SUBFOLDER = "additional_chat_templates"
# peft and diffusers look for these names.
_KEPT_NAMES = ("adapter_model.safetensors", "diffusion_pytorch_model.safetensors")


class ServedCheckpoint(Closing):
    """A share of the tensors, whose description leads to a second share, of whole files."""

    def __init__(self, engine: CoreEngine, path: PathLike) -> None:
        with Checkpoint(path) as checkpoint:
            specs = {name: stored_spec(checkpoint, name, torch=True) for name in checkpoint.names}
            image, entries = (_merge if checkpoint.sharded else _copy)(checkpoint)
            others = _companions(checkpoint.store, checkpoint.folder) if checkpoint.folder else {}
        if _name_for(checkpoint) != _KEPT_NAMES[0]:
            others.pop(
                "adapter_config.json", None
            )  # It would send loaders looking for the adapter.
        data = image.ctypes.data + image.nbytes - sum(entry.nbytes for entry in entries.values())
        tensors = {
            name: View(
                spec, data + entries[name].start, dense_strides(spec.shape, spec.itemsize), image
            )
            for name, spec in specs.items()
        }
        self.nbytes, self.count, self.others = image.nbytes, len(tensors), list(others)
        files = {"weights": image, "others": others, "name": _name_for(checkpoint)}
        self._files = Share(engine, files, snapshot=False)
        extras = {"files": str(self._files.ticket)}
        self._tensors = Share(engine, tensors, snapshot=False, extras=extras)
        self.ticket = self._tensors.ticket

    def close(self) -> None:
        self._tensors.close()
        self._files.close()


def _name_for(checkpoint: Checkpoint) -> str:
    name = folders.single_file(os.path.basename(checkpoint.path))
    return name if name in _KEPT_NAMES else "model.safetensors"


def _companions(store: Store, folder: str) -> dict[str, Bytes]:
    with blaming(folder):
        names = list(filter(folders.is_companion, store.names_in(folder)))
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            below = store.names_in(os.path.join(folder, _SUBFOLDER))
            names += [f"{_SUBFOLDER}/{name}" for name in filter(folders.is_companion, below)]
    contents = {}
    for name in sorted(names):
        with blaming(path := os.path.join(folder, name)):
            if not store.is_folder(path):
                contents[name] = _read(store, store.open(path))
    return contents


def _read(store: Store, blob: Blob) -> Bytes:
    contents = private_bytes(blob.size)
    store.read({blob: [(0, contents)]}, None)
    return contents


def _copy(checkpoint: Checkpoint) -> tuple[Bytes, dict[str, Entry]]:
    shard = checkpoint.shard(checkpoint.path)
    return _read(checkpoint.store, shard.blob), shard.header.entries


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
