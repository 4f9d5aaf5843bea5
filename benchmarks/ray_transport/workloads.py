"""What the producer holds, and the two actors of a round."""

import os
import sys

import numpy as np
import torch

from benchmarks.harness import pattern

Tensors = dict[str, torch.Tensor]


def _gpt2_shapes() -> dict[str, tuple[int, ...]]:
    width = 768
    shapes: dict[str, tuple[int, ...]] = {"wte": (50257, width), "wpe": (1024, width)}
    for layer in range(12):
        for name, rows, columns in [("qkv", 1, 3), ("out", 1, 1), ("up", 1, 4), ("down", 4, 1)]:
            shapes[f"{layer}.{name}.weight"] = (rows * width, columns * width)
            shapes[f"{layer}.{name}.bias"] = (columns * width,)
        for name in ("ln_1.weight", "ln_1.bias", "ln_2.weight", "ln_2.bias"):
            shapes[f"{layer}.{name}"] = (width,)
    return shapes | {"ln_f.weight": (width,), "ln_f.bias": (width,)}


# All are float16. The state dict is GPT-2's: 148 tensors and 249 MB.
WORKLOADS: dict[str, dict[str, tuple[int, ...]]] = {
    "1KiB": {"tensor": (512,)},
    "256MiB": {"tensor": (128 << 20,)},
    "state-dict": _gpt2_shapes(),
}


def _make(shape: tuple[int, ...], number: int) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=torch.float16)
    pattern.fill(tensor.numpy().reshape(-1).view(np.uint8))
    _words(tensor).add_(number << 32)
    return tensor


def _words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.int64)


def _checksum(tensors: Tensors) -> int:
    return sum(int(_words(tensor).sum()) for tensor in tensors.values()) % (1 << 64)


class Side:
    """Either actor of a pair."""

    def __init__(self, variables: dict[str, str], packages: list[str]) -> None:
        os.environ.update(variables)
        sys.path.extend(packages)
        self._tensors: Tensors = {}

    def pid(self) -> int:
        return os.getpid()

    def load(self, workload: str | None) -> int:
        """Return the checksum, to which each `produce` adds one."""
        self._tensors = {}
        for number, (name, shape) in enumerate(WORKLOADS[workload].items() if workload else ()):
            self._tensors[name] = _make(shape, number)
        return _checksum(self._tensors)

    def produce(self) -> Tensors:
        # So that an earlier round's bytes cannot pass for this one's.
        _words(next(iter(self._tensors.values())))[0] += 1
        return self._tensors

    def checksum(self, tensors: Tensors) -> int:
        return _checksum(tensors)

    def verify(self, tensors: Tensors, workload: str) -> int:
        """Also compare word for word, but for the first of each tensor."""
        for number, (name, shape) in enumerate(WORKLOADS[workload].items()):
            if not torch.equal(_words(tensors[name])[1:], _words(_make(shape, number))[1:]):
                raise pattern.WrongBytesError(f"{name} differs from what was sent")
        return _checksum(tensors)
