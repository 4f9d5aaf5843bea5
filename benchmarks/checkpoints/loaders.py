"""Each way to load. These run in worker processes."""

import ctypes
import gc
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

import tensorferry as ferry
from benchmarks.harness.pattern import WrongBytesError
from benchmarks.storage import conditions, loaders
from benchmarks.storage.loaders import Tensors, status_bytes

RANK, RANKS = 1, 4


class Sample(NamedTuple):
    seconds: float
    cpu_seconds: float
    nbytes: int
    peak_bytes: int


def _box_of(name: str, shape: list[int]) -> tuple[slice, ...]:
    """Llama's usual split: by columns where a layer's results are summed, and otherwise by rows."""
    box = [slice(0, size) for size in shape]
    if len(shape) == 2:
        axis = int(name.endswith(("o_proj.weight", "down_proj.weight")))
        box[axis] = slice(RANK * shape[axis] // RANKS, (RANK + 1) * shape[axis] // RANKS)
    return tuple(box)


class Loader:
    """A rank's tensors exist before it loads, as those of a model do. Its samples count them."""

    def __init__(self, path: str, url: str) -> None:
        self._path, self._url = path, url
        self._whole = loaders.with_lazy_mmap(path)
        self._boxes = {name: _box_of(name, list(each.shape)) for name, each in self._whole.items()}

    def sample(self, method: str) -> Sample:
        sliced = method.startswith("rank")
        expected = {
            name: each[self._boxes[name]] if sliced else each for name, each in self._whole.items()
        }
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        conditions.cache(self._path)
        conditions.refresh_memory(2 * sum(each.nbytes for each in expected.values()))
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = status_bytes("VmRSS")
        self._model = {
            name: torch.zeros(each.shape, dtype=each.dtype)
            for name, each in expected.items()
            if sliced
        }
        start, cpu = time.perf_counter(), time.process_time()
        tensors = getattr(self, method)()
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        peak = status_bytes("VmHWM") - before
        self._model = {}
        if tensors.keys() != expected.keys() or not all(
            torch.equal(tensors[name], each) for name, each in expected.items()
        ):
            raise WrongBytesError(f"{method} differs from the file")
        return Sample(seconds, cpu, sum(each.nbytes for each in tensors.values()), peak)

    def whole(self) -> Any:
        return ferry.load(self._path)

    def rank(self) -> Tensors:
        starts = {name: [each.start for each in box] for name, box in self._boxes.items()}
        ferry.load(self._path, into={n: ferry.Slice(t, starts[n]) for n, t in self._model.items()})
        return self._model

    def rank_with_get_slice(self) -> Tensors:
        with safe_open(self._path, "pt") as file:
            for name, tensor in self._model.items():
                tensor.copy_(file.get_slice(name)[self._boxes[name]])
        return self._model

    def s3(self) -> Any:
        return ferry.load(self._url)

    def s3_with_runai(self) -> Tensors:
        return loaders.with_runai(self._url)
