"""SmolLM2-135M from float32 `Shard(0)` on two ranks to bfloat16 tensor parallel on two others."""

import asyncio
import contextlib
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import tensorferry as ferry
from benchmarks.harness.timing import alternate
from benchmarks.harness.workers import Worker

_TRAINERS, _REPLICAS = [0, 1], [2, 3]
_WARM_UP = 4


def _layout(layers: int) -> dict[str, tuple[tuple[int, ...], Any]]:
    """Each tensor's shape, and its placement on the replicas."""
    width, inner, keys = 576, 1536, 192
    layer = {
        "q_proj": ((width, width), Shard(0)),
        "k_proj": ((keys, width), Shard(0)),
        "v_proj": ((keys, width), Shard(0)),
        "o_proj": ((width, width), Shard(1)),
        "gate_proj": ((inner, width), Shard(0)),
        "up_proj": ((inner, width), Shard(0)),
        "down_proj": ((width, inner), Shard(1)),
        "input_layernorm": ((width,), Replicate()),
        "post_attention_layernorm": ((width,), Replicate()),
    }
    ends = {"embed_tokens": ((49152, width), Shard(0)), "norm": ((width,), Replicate())}
    return ends | {
        f"layers.{n}.{name}": each for n in range(layers) for name, each in layer.items()
    }


class Rank:
    """Each contestant's method moves the trainers' weights to the replicas."""

    def __init__(self, rank: int, layers: int, folder: str) -> None:
        self._rank, self._layout, self._folder = rank, _layout(layers), folder
        self._trains = rank in _TRAINERS

    def join(self, contestants: Sequence[str]) -> None:
        # torchstore takes the port that the environment names.
        dist.init_process_group(
            "gloo", f"file://{self._folder}/store", rank=self._rank, world_size=4
        )
        meshes = [DeviceMesh("cpu", ranks) for ranks in (_TRAINERS, _REPLICAS)]
        self._mesh = meshes[not self._trains]
        self._group = self._mesh.get_group()
        self._broadcasting = dist.new_group([_TRAINERS[0], *_REPLICAS])
        torch.manual_seed(0)
        self._weights = {
            name: self._part_of(torch.randn(shape), Shard(0) if self._trains else placement)
            for name, (shape, placement) in self._layout.items()
        }
        if not self._trains:
            self._expected = {name: each.to_local() for name, each in self._weights.items()}
            self._weights = {name: each.bfloat16() for name, each in self._weights.items()}

        engine, tickets = ferry.Engine(), [""]
        if self._trains:
            self._share = engine.share(self._weights, group=self._group, dtype=torch.bfloat16)
            tickets = [str(self._share.ticket)]
        dist.broadcast_object_list(tickets, _TRAINERS[0])
        if not self._trains:
            self._subscription = engine.subscribe(tickets[0], into=self._weights, group=self._group)
        self._version = 0
        if "torchstore" in contestants:
            import torchstore

            self._store, self._run = torchstore, asyncio.new_event_loop().run_until_complete
            self._run(torchstore.initialize_spmd(strategy=torchstore.LocalRankStrategy()))

    def step(self, contestant: str) -> tuple[float, float]:
        """When this rank began and ended, on the clock that all processes share."""
        changing = self._weights if self._trains else self._expected
        for tensor in changing.values():
            (tensor.to_local() if self._trains else tensor).add_(0.25)
        move: Callable[[], None] = getattr(self, f"_with_{contestant.lower()}")
        dist.barrier()
        start = time.monotonic()
        move()
        end = time.monotonic()
        dist.barrier()
        for name, expected in {} if self._trains else self._expected.items():
            if not torch.equal(self._weights[name].to_local(), expected.bfloat16()):
                raise AssertionError(f"{contestant} gave wrong bytes for {name}")
        return start, end

    def _part_of(self, whole: Any, placement: Any) -> Any:
        return distribute_tensor(whole, self._mesh, [placement], src_data_rank=None)

    def _with_tensorferry(self) -> None:
        self._version += 1
        self._share.publish() if self._trains else self._subscription.sync(self._version)

    def _with_gloo(self) -> None:
        """As verl does it: cast, gather, broadcast, and copy the rank's part."""
        for name, tensor in self._weights.items():
            shape, placement = self._layout[name]
            if self._trains:
                whole = tensor.bfloat16().full_tensor()
            else:
                whole = torch.empty(shape, dtype=torch.bfloat16)
            if self._rank != _TRAINERS[1]:
                dist.broadcast(whole, _TRAINERS[0], self._broadcasting)
            if not self._trains:
                part = (
                    whole.chunk(2, placement.dim)[self._rank % 2] if placement.is_shard() else whole
                )
                tensor.to_local().copy_(part)

    def _with_dcp(self) -> None:
        if self._trains:
            writer = dcp.FileSystemWriter(self._folder, sync_files=False)
            dcp.save(self._as_bfloat16(), storage_writer=writer, process_group=self._group)
        dist.barrier()
        if not self._trains:
            dcp.load(self._weights, checkpoint_id=self._folder, process_group=self._group)

    def _with_torchstore(self) -> None:
        if self._trains:
            self._run(self._store.put_state_dict(self._as_bfloat16(), "weights"))
        dist.barrier()
        if not self._trains:
            self._run(self._store.get_state_dict("weights", self._weights))

    def _as_bfloat16(self) -> dict[str, Any]:
        return {name: tensor.bfloat16() for name, tensor in self._weights.items()}

    def leave(self) -> None:
        if hasattr(self, "_store"):
            self._run(self._store.shutdown())


def measure(contestants: Sequence[str], layers: int, rounds: int) -> dict[str, float]:
    """The median seconds from the trainers' last change until both replicas have it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    # One thread a rank is what torchrun sets.
    common = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        workers = []
        for rank in range(4):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
            arguments = f"{__name__}:Rank", rank, layers, folder
            workers.append(
                Worker(sys.executable, *arguments, environment=os.environ | master | common | own)
            )
            cleanup.callback(workers[-1].close)

        def everywhere(method: str, *arguments: object) -> list[Any]:
            for worker in workers:
                worker.submit(method, *arguments)
            return [worker.result() for worker in workers]

        everywhere("join", contestants)
        samples: dict[str, list[float]] = {name: [] for name in contestants}
        for name in alternate(contestants, min(_WARM_UP, rounds) + rounds):
            starts, ends = zip(*everywhere("step", name), strict=True)
            samples[name].append(max(ends) - min(starts))
        everywhere("leave")
    return {name: statistics.median(seconds[-rounds:]) for name, seconds in samples.items()}
