"""Times loading one tensor-parallel rank beside safetensors, and from S3 beside Run:ai's streamer.

The exit status is 1 if a contestant fails or gives wrong bytes. A missed target does not change it.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator

import torch

import tensorferry as ferry
from benchmarks.checkpoints.loaders import Sample
from benchmarks.harness import machine, s3
from benchmarks.harness.tables import figure, markdown_table
from benchmarks.harness.timing import alternate
from benchmarks.harness.workers import Worker, WorkerError
from benchmarks.storage.targets import Target, as_table

_URL = f"s3://{s3.BUCKET}/model.safetensors"
_RUNAI = {
    "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
    "RUNAI_STREAMER_S3_REQUEST_TIMEOUT_MS": "30000",
}
_JOBS = {
    "rank": {
        "whole": "all of a cached file",
        "rank": "one rank of four",
        "rank_with_get_slice": "the same with get_slice",
    },
    "s3": {"s3": "from S3", "s3_with_runai": "the same with Run:ai's streamer"},
}


def _write_checkpoint(path: str, layers: int, width: int) -> None:
    """Random bfloat16 weights. At a width of 4096, the layers are those of Llama 3 8B."""
    inner, keys = width * 7 // 2, width // 4
    shapes = {
        "q_proj": (width, width),
        "k_proj": (keys, width),
        "v_proj": (keys, width),
        "o_proj": (width, width),
        "gate_proj": (inner, width),
        "up_proj": (inner, width),
        "down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    names = {
        f"layers.{n}.{name}.weight": each for n in range(layers) for name, each in shapes.items()
    }
    ferry.save({name: torch.randn(shape).bfloat16() for name, shape in names.items()}, path)


def _measure(
    methods: list[str], path: str, variables: dict[str, str], rounds: int
) -> dict[str, Sample]:
    samples: dict[str, list[Sample]] = {method: [] for method in methods}
    with contextlib.ExitStack() as cleanup:
        workers = {}
        for method in methods:
            arguments = "benchmarks.checkpoints.loaders:Loader", path, _URL
            workers[method] = Worker(sys.executable, *arguments, environment=os.environ | variables)
            cleanup.callback(workers[method].close)
            workers[method].call("sample", method)  # Imports, and whatever else happens once.
        for method in alternate(methods, rounds):
            samples[method].append(workers[method].call("sample", method))
    return {
        name: Sample(*map(statistics.median, zip(*each, strict=True)))
        for name, each in samples.items()
    }


def _targets(found: dict[str, Sample]) -> Iterator[Target]:
    if rank := found.get("rank"):
        yield Target(
            "one rank: time / the whole's", rank.seconds / found["whole"].seconds, 0.4, True
        )
        yield Target(
            "one rank: speed / get_slice", found["rank_with_get_slice"].seconds / rank.seconds, 2
        )
        yield Target("one rank: peak memory / loaded", rank.peak_bytes / rank.nbytes, 1.1, True)
    if ours := found.get("s3"):
        theirs = found["s3_with_runai"]
        yield Target(
            "S3: processor time / Run:ai's", ours.cpu_seconds / theirs.cpu_seconds, 0.5, True
        )
        yield Target("S3: time / Run:ai's", ours.seconds / theirs.seconds, 1, True)
        yield Target("S3: peak memory / loaded", ours.peak_bytes / ours.nbytes, 1.1, True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("-j", "--jobs", nargs="+", choices=_JOBS, default=list(_JOBS))
    parser.add_argument("-r", "--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=4096)
    options = parser.parse_args()
    titles = {method: title for job in options.jobs for method, title in _JOBS[job].items()}
    with contextlib.ExitStack() as cleanup:
        path = os.path.join(
            cleanup.enter_context(tempfile.TemporaryDirectory()), "model.safetensors"
        )
        _write_checkpoint(path, options.layers, options.width)
        found: dict[str, Sample] = {}
        for job in options.jobs:
            variables = {}
            if job == "s3":
                if not (program := s3.find_server()) or machine.outside_interfaces():
                    sys.exit("S3 needs SeaweedFS and only loopback: run `make bench-checkpoints`")
                variables = cleanup.enter_context(s3.s3_server(program)) | _RUNAI
                os.environ.update(variables)
                ferry.save(ferry.load(path), _URL)
            try:
                found |= _measure(list(_JOBS[job]), path, variables, options.rounds)
            except WorkerError as error:
                sys.exit(str(error))
    rows = [
        [
            titles[method],
            figure(each.nbytes / 1e6),
            figure(each.seconds * 1e3),
            figure(each.cpu_seconds * 1e9 / each.nbytes),
            f"{each.peak_bytes / each.nbytes:.2f}",
        ]
        for method, each in found.items()
    ]
    header = ["", "MB", "ms", "processor, ns per byte", "peak memory / loaded"]
    print(f"{machine.describe()}\n\n{markdown_table(header, rows)}\n\n{as_table(_targets(found))}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
