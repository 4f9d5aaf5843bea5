"""Times reads from another process beside torch's own copy of the same bytes within this one."""

import contextlib
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import tensorferry as ferry
from benchmarks.harness import pattern, timing
from tensorferry.cli._child import in_child

BLOCK_BYTES = 32 << 10
_MAX_BLOCKS = 4096

# What is cut from a flat bfloat16 tensor.
_VIEWS: dict[str, Callable[[Any], Any]] = {
    "contiguous": lambda flat: flat,
    "half the columns": lambda flat: flat.view(-1, 4096)[:, :2048],
    "one of 8 KV heads": lambda flat: flat.view(-1, 8, 128)[:, 3],
}


def _source(nbytes: int, device: str) -> Any:
    generator = torch.Generator(device).manual_seed(0)
    return torch.rand(nbytes // 2, generator=generator, device=device, dtype=torch.bfloat16)


@contextlib.contextmanager
def _own(nbytes: int, device: str) -> Iterator[dict[str, ferry.Ticket]]:
    with ferry.Engine() as engine:
        flat = _source(nbytes, device)
        yield {name: engine.register(cut(flat)).ticket for name, cut in _VIEWS.items()}


def measure(
    nbytes: int, rounds: int, seconds: float, device: str
) -> dict[str, tuple[float, float]]:
    """Our GB/s and torch's, for each workload. Both wait for the end of each copy."""
    flat = _source(nbytes, device)
    wait = torch.cuda.synchronize if flat.is_cuda else lambda: None
    # Each has a destination, our way to fill it, and torch's.
    workloads: dict[str, tuple[Any, Callable[[Any], object], Callable[[Any], object]]] = {}
    with ferry.Engine() as engine, in_child(_own, nbytes, device) as tickets:
        remotes = {name: engine.open(ticket) for name, ticket in tickets.items()}
        if flat.is_cuda and (why := remotes["contiguous"].passed_over.get("mapped")):
            sys.exit(f"device memory cannot be shared here: {why}")
        for name, cut in _VIEWS.items():
            view = cut(flat)
            dst = torch.empty(view.shape, dtype=view.dtype, device=device)
            workloads[name] = dst, remotes[name].read, lambda to, view=view: to.copy_(view)  # type: ignore[misc]

        blocks = flat.view(torch.int64).view(-1, BLOCK_BYTES // 8)
        order = np.random.default_rng(0).permutation(len(blocks))[:_MAX_BLOCKS]
        index = torch.from_numpy(order).to(device)
        places = np.arange(len(order)) * BLOCK_BYTES, order * BLOCK_BYTES, BLOCK_BYTES
        workloads["scattered 32 KiB blocks"] = (
            torch.empty_like(blocks[: len(order)]).view(flat.dtype),
            lambda to: remotes["contiguous"].read_blocks(to, *places),
            lambda to: torch.index_select(blocks, 0, index, out=to.view(torch.int64)),
        )

        speeds = {}
        for name, (dst, ours, theirs) in workloads.items():
            expected = torch.zeros_like(dst)
            samples = defaultdict(list)
            turns: list[tuple[str, Callable[[], object]]] = [
                ("ours", lambda: ours(dst)),  # noqa: B023
                ("torch", lambda: (theirs(expected), wait())),  # noqa: B023
            ]
            for who, operation in timing.alternate(turns, rounds):
                burst = timing.repeating(operation)
                samples[who].append(timing.median_seconds(burst, timing.warm_up(burst), seconds))
            if not torch.equal(dst, expected):
                raise pattern.WrongBytesError(name)
            our_time, their_time = (statistics.median(samples[who]) for who, _ in turns)
            speeds[name] = dst.nbytes / our_time / 1e9, dst.nbytes / their_time / 1e9
    return speeds
