"""Keep a replica in step with a trainer, kill the trainer, and verify every byte."""

import argparse
import contextlib
import hashlib
import statistics
import threading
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

_STEPS = 5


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
    with ferry.Engine() as engine:
        with in_child(_train, arguments.checkpoint) as ticket:
            replica = engine.fetch(ticket)
            subscription = engine.subscribe(ticket, into=replica)
            subscription.sync()
            seconds = [_timed_sync(engine, ticket, subscription) for _ in range(_STEPS)]
        used = [name for name, tally in engine.stats()["transports"].items() if tally["reads"]]
        try:
            outcome = f"gave version {subscription.sync(newer=True)}"
        except ferry.PeerLostError:
            outcome = f"raised, and the replica keeps version {subscription.version}"

    weights: Weights = replica["weights"]
    nbytes, median = sum(array.nbytes for array in weights.values()), statistics.median(seconds)
    print(
        f"Weights:      {len(weights)} tensors, {nbytes / 1e6:.1f} MB, trained by another process"
    )
    print(f"Transport:    {', '.join(used)}")
    print(f"Speed:        {nbytes / median / 1e9:.2f} GB/s ({median * 1e3:.1f} ms per sync)")
    print(f"Failure:      the trainer was killed; the next sync {outcome}")
    if _digest(weights) != replica["sha256"]:
        print(f"Verification: FAILED, the replica differs from version {subscription.version}")
        return 1
    print(f"Verification: every byte verified (SHA-256 of version {subscription.version} matches)")
    return 0


def _timed_sync(
    engine: ferry.Engine, ticket: ferry.Ticket, subscription: ferry.Subscription
) -> float:
    """The time of the trainer's step is left out."""
    version = (subscription.version or 0) + 1
    engine.fetch(ticket, names=["sha256"], min_version=version)
    start = time.perf_counter()
    subscription.sync(version)
    seconds = time.perf_counter() - start
    print(f"Version {version}:    synced in {seconds * 1e3:.1f} ms", flush=True)
    return seconds


@contextlib.contextmanager
def _train(checkpoint: str | None) -> Iterator[ferry.Ticket]:
    """Each step changes every byte, once the replica has the version before it."""

    def steps() -> None:
        for version in range(_STEPS):
            while all(reader.version != version for reader in share.readers()):
                time.sleep(0.005)
            with share.update():
                for array in weights.values():
                    _bytes_of(array)[:] += 1
                tree["sha256"] = _digest(weights) if version == _STEPS - 1 else ""

    with ferry.Engine() as engine:
        weights = _load(checkpoint) if checkpoint else _generate()
        tree = {"weights": weights, "sha256": ""}
        share = engine.share(tree, keep=1)
        threading.Thread(target=steps, daemon=True).start()
        yield share.ticket


def _load(path: str) -> Weights:
    """Load the weights as plain bytes, since NumPy alone lacks the dtypes of most models."""
    with Checkpoint(path) as checkpoint:
        sizes = {name: checkpoint.find(name)[1].nbytes for name in checkpoint.names}
        weights = {name: np.empty(size, np.uint8) for name, size in sizes.items()}
        checkpoint.read(weights.items())
    return weights


def _generate() -> Weights:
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
            weights[name] = random.random(shape, np.float32)
            progress.advance()
    return weights


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for array in weights.values():
        digest.update(_bytes_of(array).data)
    return digest.hexdigest()
