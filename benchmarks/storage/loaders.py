"""Each way to load a checkpoint into torch tensors. These run in worker processes."""

import ctypes
import gc
import json
import mmap
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness.pattern import WrongBytesError
from benchmarks.storage import conditions

Tensors = dict[str, Any]


def with_tensorferry(path: str) -> Tensors:
    import tensorferry as ferry

    return dict(ferry.load(path))


def with_lazy_mmap(path: str) -> Tensors:
    from safetensors.torch import load_file

    return load_file(path)


def with_mmap_and_clone(path: str) -> Tensors:
    return {name: tensor.clone() for name, tensor in with_lazy_mmap(path).items()}


def with_pread(path: str) -> Tensors:
    from safetensors.torch import load_file

    return load_file(path, backend="pread")


def with_fastsafetensors(path: str) -> Tensors:
    from fastsafetensors import fastsafe_open

    # Not cloned, although its tensors are all views of one buffer.
    with fastsafe_open([path], nogds=True, device="cpu") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}


def with_runai(path: str) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer

    # Its tensors are views of a buffer that it reuses.
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        return {name: tensor.clone() for name, tensor in streamer.get_tensors()}


class Loader:
    def __init__(self, function: str, path: str) -> None:
        self._load = globals()[function]
        self._path = path
        self._load(path)  # Imports, and whatever else happens once.

    def sample(self, cached: bool) -> tuple[float, int]:
        """The seconds until every page has been touched, and the most bytes added meanwhile."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        (conditions.cache if cached else conditions.evict)(self._path)
        conditions.refresh_memory(2 * os.path.getsize(self._path))
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = status_bytes("VmRSS")
        start = time.perf_counter()
        tensors = self._load(self._path)
        for tensor in tensors.values():
            _bytes_of(tensor)[:: mmap.PAGESIZE].sum()
        seconds = time.perf_counter() - start
        peak = status_bytes("VmHWM") - before
        _verify(tensors, self._path)
        return seconds, peak


def _bytes_of(tensor: Any) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy()


def status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def _verify(tensors: Tensors, path: str) -> None:
    contents = np.memmap(path, np.uint8, "r")
    data_start = 8 + int.from_bytes(contents[:8].tobytes(), "little")
    entries = json.loads(contents[8:data_start].tobytes())
    entries.pop("__metadata__", None)
    if entries.keys() != tensors.keys():
        raise WrongBytesError("the names differ from the file's")
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        if not np.array_equal(_bytes_of(tensors[name]), contents[data_start:][start:end]):
            raise WrongBytesError(f"{name} differs from the file")
