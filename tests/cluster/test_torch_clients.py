"""torch's own parallelism, checkpoints and tools give on "ferry" what they give on Gloo."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.harness.machine import outside_interfaces
from tests.collectives.torch_ranks import SIZE, numbers, plain, torch_ranks

pytestmark = pytest.mark.skipif(
    bool(outside_interfaces()), reason="run pytest under scripts/loopback-only"
)


@pytest.fixture(scope="module")
def ranks():
    with torch_ranks(imports=[__name__]) as children:
        yield children


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, seed, steps=2):
    for step in range(steps):
        model(numbers(seed + 10 * step, 4, 6) / 8).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                if weight.grad is not None:
                    weight -= 0.1 * weight.grad
                    weight.grad = None


def weights(model):
    return torch.cat([whole(weight).detach().flatten() for weight in model.parameters()])


def fsdp2(rank, group):
    train(model := fully_shard(network(), mesh=DeviceMesh.from_group(group, "cpu")), rank)
    return weights(model)


def tensor_parallel(rank, group):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    train(model := parallelize_module(network(), DeviceMesh.from_group(group, "cpu"), plan), 0)
    return weights(model)


def pipeline(rank, group):
    layer = network()[rank % 2 * 2]
    stage = pipelining.PipelineStage(layer, rank, SIZE, torch.device("cpu"), group=group)
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    batch = numbers(0, 8, 6)
    schedule.step(*[batch] * (rank == 0), target=batch if rank == SIZE - 1 else None)
    return layer.weight.grad


def ddp_join(rank, group):
    model = nn.parallel.DistributedDataParallel(
        network(), process_group=group, find_unused_parameters=True
    )
    with model.join():
        train(model, rank, steps=1 + rank)
    return weights(model)


def ddp_with_sparse_gradients(rank, group):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(
        nn.Embedding(9, 2, sparse=True), process_group=group
    )
    model(numbers(rank, 4).long()).square().sum().backward()
    return model.module.weight.grad.to_dense()


@pytest.mark.parametrize(
    "client", [fsdp2, tensor_parallel, pipeline, ddp_join, ddp_with_sparse_gradients]
)
def test_training_gives_the_numbers_of_gloo(ranks, client):
    @ranks.run
    def _(rank):
        ours, gloos = (client(rank, dist.new_group(backend=name)) for name in ("ferry", "gloo"))
        assert ours.any()
        # Gloo adds three values in an order of its own.
        assert torch.allclose(ours, gloos, atol=1e-5)


def sharded():
    return fully_shard(network(), mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))


@pytest.mark.parametrize("save", [dcp.save, dcp.async_save])
def test_a_distributed_checkpoint_restores_a_sharded_model(ranks, save, tmp_path):
    def restore(rank, name):
        train(model := sharded(), rank)
        saving = getattr(dcp, name)(model.state_dict(), checkpoint_id=tmp_path)
        if name == "async_save":
            saving.result()
        other = sharded()
        assert not torch.equal(weights(other), weights(model))
        dcp.load(other.state_dict(), checkpoint_id=tmp_path)
        assert torch.equal(weights(other), weights(model))

    ranks.run(restore, save.__name__)


def test_a_full_state_dict_is_broadcast_from_rank_0(ranks):
    @ranks.run
    def _(rank):
        train(full := network(), 0)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model := sharded(), {} if rank else full.state_dict(), options=options)
        assert torch.equal(weights(model), weights(full))


def with_async_tensors(rank, group):
    def pending():
        tensor = functional.all_reduce(numbers(rank, SIZE), "sum", group)
        assert isinstance(tensor, functional.AsyncCollectiveTensor)
        return tensor

    dist.all_reduce(total := pending(), group=group)
    dist.all_gather_single(gathered := torch.zeros(SIZE * SIZE), pending(), group)
    sending = dist.isend(pending() if rank else pending().view(SIZE), (rank + 1) % SIZE, group)
    dist.recv(received := torch.zeros(SIZE), (rank - 1) % SIZE, group)
    sending.wait()
    return plain([total, gathered, received])


def test_the_result_of_a_functional_collective_can_be_passed_on(ranks):
    @ranks.run
    def _(rank):
        gloo = dist.new_group(backend="gloo")
        assert with_async_tensors(rank, dist.group.WORLD) == with_async_tensors(rank, gloo)


def some_calls(rank, group):
    dist.all_reduce(total := numbers(rank, 5), group=group)
    dist.broadcast(total, 1, group, async_op=True).wait()
    dist.all_gather(parts := list(torch.zeros(SIZE, 5)), total, group)
    twice = functional.all_reduce(total, "sum", group).wait()
    sending = dist.isend(total, (rank + 1) % SIZE, group)
    dist.recv(received := torch.zeros(5), (rank - 1) % SIZE, group)
    sending.wait()
    dist.barrier(group)
    return plain([parts, twice, received])


def counted(rank, group):
    with CommDebugMode() as mode:
        results = some_calls(rank, group)
    return results, {str(op): count for op, count in mode.get_comm_counts().items()}


def test_comm_debug_mode_counts_what_it_counts_for_gloo(ranks):
    @ranks.run
    def _(rank):
        ours = counted(rank, dist.group.WORLD)
        assert ours == counted(rank, dist.new_group(backend="gloo"))
        assert sum(ours[1].values()) == 4


def profiled(rank, group):
    with torch.profiler.profile(record_shapes=True) as profile:
        results = some_calls(rank, group)
    events = [(each.key.replace(group.name(), "backend"), each) for each in profile.events()]
    calls = {(name, str(each.input_shapes)) for name, each in events if name.startswith("c10d::")}
    return results, calls, sorted(name for name, _ in events if name.startswith("backend:"))


def test_the_profiler_shows_what_it_shows_for_gloo(ranks):
    @ranks.run
    def _(rank):
        ours = profiled(rank, dist.group.WORLD)
        assert ours == profiled(rank, dist.new_group(backend="gloo"))
        assert ours[2].count("backend:all_reduce") == 2
