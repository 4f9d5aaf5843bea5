"""Pull a model's weights out of a second process, and verify every byte."""

import argparse
import contextlib
import hashlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorferry as ferry
from tensorferry._storage.checkpoint import Checkpoint
from tensorferry.cli._child import in_child
from tensorferry.cli._terminal import Progress

Weights = dict[str, NDArray[Any]]

_PULLS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        help="a safetensors checkpoint (default: generated weights in the shapes of GPT-2)",
    )


def run(arguments: argparse.Namespace) -> int:
    source = arguments.checkpoint or "generated weights in the shapes of GPT-2"
    print(f"Source:       {source}", flush=True)
    with in_child(_own, arguments.checkpoint) as (ticket, digests), ferry.Engine() as engine:
        weights: Weights = engine.fetch(ticket)
        nbytes = sum(array.nbytes for array in weights.values())
        seconds = []
        with Progress("Pulling", _PULLS) as progress:
            for _ in range(_PULLS):
                for array in weights.values():
                    _bytes_of(array).fill(0)  # So that only this pull can make them right.
                start = time.perf_counter()
                engine.fetch(ticket, into=weights)
                seconds.append(time.perf_counter() - start)
                progress.advance()
        used = [name for name, tally in engine.stats()["transports"].items() if tally["reads"]]

    arrived = _digests(weights, "Verifying")
    wrong = [name for name in digests if arrived.get(name) != digests[name]]
    median = statistics.median(seconds)
    print(f"Weights:      {len(weights)} tensors, {nbytes / 1e6:.1f} MB, owned by another process")
    print(f"Transport:    {', '.join(used)}")
    print(f"Speed:        {nbytes / median / 1e9:.2f} GB/s ({median * 1e3:.1f} ms per pull)")
    if wrong:
        print(f"Verification: FAILED for {len(wrong)} tensors, the first being {wrong[0]}")
        return 1
    print(f"Verification: every byte verified (SHA-256 of all {len(digests)} tensors matches)")
    return 0


@contextlib.contextmanager
def _own(checkpoint: str | None) -> Iterator[tuple[ferry.Ticket, dict[str, bytes]]]:
    with ferry.Engine() as engine:
        weights = _load(checkpoint, engine) if checkpoint else _generate(engine)
        yield engine.share(weights).ticket, _digests(weights, "Hashing")


def _load(path: str, engine: ferry.Engine) -> Weights:
    """Load the weights as plain bytes, since NumPy alone lacks the dtypes of most models."""
    with Checkpoint(path) as checkpoint:
        sizes = {name: checkpoint.find(name)[1].nbytes for name in checkpoint.names}
        weights = {name: engine.empty(size, np.uint8) for name, size in sizes.items()}
        checkpoint.read(weights.items())
    return weights


def _generate(engine: ferry.Engine) -> Weights:
    width = 768
    shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    for layer in range(12):
        for name, inputs, outputs in [
            ("attn.c_attn", width, 3 * width),
            ("attn.c_proj", width, width),
            ("mlp.c_fc", width, 4 * width),
            ("mlp.c_proj", 4 * width, width),
        ]:
            shapes[f"h.{layer}.{name}.weight"] = (inputs, outputs)
            shapes[f"h.{layer}.{name}.bias"] = (1, outputs)
    random = np.random.default_rng()
    weights = {}
    with Progress("Generating", len(shapes)) as progress:
        for name, shape in shapes.items():
            weights[name] = random.random(dtype=np.float32, out=engine.empty(shape, np.float32))
            progress.advance()
    return weights


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _digests(weights: Weights, label: str) -> dict[str, bytes]:
    digests = {}
    with Progress(label, sum(array.nbytes for array in weights.values())) as progress:
        for name, array in weights.items():
            digests[name] = hashlib.sha256(_bytes_of(array).data).digest()
            progress.advance(array.nbytes)
    return digests
