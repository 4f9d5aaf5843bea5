"""The backends of ray.util.collective, over three actors on two nodes."""

import os
import signal
import uuid
from unittest import mock

import numpy as np
import pytest
import ray
import torch
from ray.util import collective
from ray.util.collective.types import ReduceOp
from ray.util.collective.util import Info

import tensorferry as ferry
from tests.support import PATIENCE, eventually, promptly
from tests.support.outside import PROGRAMS
from tests.support.ray_programs import run_program, run_vendor_program


def register(_=None):
    import tensorferry.compat.ray_ascend as ray_ascend
    import tensorferry.integrations.ray as ferry_ray

    for _ in range(2):
        ferry_ray.register()
        ray_ascend.register_hccl_collective_backend()


def on_all(peers, function, *arguments):
    """What `function(rank, *arguments)` returned or raised in each."""
    calls = [
        peer.actor.run.remote(lambda _, rank=rank: function(rank, *arguments))
        for rank, peer in enumerate(peers)
    ]
    outcomes = []
    for call in calls:
        try:
            outcomes.append(ray.get(call, timeout=PATIENCE))
        except ray.exceptions.RayTaskError as error:
            outcomes.append(error.cause)
    return outcomes


@pytest.fixture
def peers(producer, near, far):
    register()
    peers = [producer, near, far]
    assert on_all(peers, register) == [None] * 3
    return peers


@pytest.fixture
def name(peers):
    yield (name := uuid.uuid4().hex)
    on_all(peers, lambda _: collective.destroy_collective_group(name))


def declare(actors, name):
    # Ray keeps the declaration in an actor, and this cluster has no CPU to give it.
    with mock.patch.dict(Info._default_options, num_cpus=0):
        collective.create_collective_group(actors, 3, [0, 1, 2], "FERRY", name)


def form(peers, name, backend="FERRY"):
    outcomes = on_all(peers, lambda rank: collective.init_collective_group(3, rank, backend, name))
    assert outcomes == [None] * len(peers)


def total(rank, name, count=4):
    collective.allreduce(tensor := torch.full((count,), rank + 1.0), name)
    return tensor.unique().tolist()


@pytest.mark.parametrize("backend", ["FERRY", "hccl"])
def test_every_operation(peers, name, backend):
    def everything(rank, count):
        def own(added=0):
            return torch.arange(count) % 5 + rank + added

        base = torch.arange(count) % 5
        collective.allreduce(tensor := own(), name, ReduceOp.PRODUCT)
        assert torch.equal(tensor, base * (base + 1) * (base + 2))
        collective.allreduce(array := own().numpy(), name, ReduceOp.MIN)
        assert np.array_equal(array, base.numpy())
        collective.reduce(tensor := own(), 1, name, ReduceOp.MAX)
        assert torch.equal(tensor, base + (2 if rank == 1 else rank))
        collective.broadcast(tensor := own(), 2, name)
        assert torch.equal(tensor, base + 2)
        collective.allgather(outputs := [own() for _ in range(3)], own(), name)
        assert all(torch.equal(outputs[peer], base + peer) for peer in range(3))
        collective.reducescatter(tensor, [own(part) for part in range(3)], name)
        assert torch.equal(tensor, 3 * (base + rank + 1))
        collective.get_group_handle(name).alltoall(outputs, [own(10 * part) for part in range(3)])
        assert all(torch.equal(outputs[peer], base + peer + 10 * rank) for peer in range(3))
        collective.barrier(name)

    form(peers, name, backend)
    assert on_all(peers, everything, 7) == on_all(peers, everything, 200_001) == [None] * 3


@pytest.mark.parametrize("backend", ["FERRY", "HCCL"])
def test_two_ranks_talk_without_the_third(peers, name, backend):
    def talk(rank):
        tensor = torch.full((100_000,), rank + 5)
        (collective.send if rank == 0 else collective.recv)(tensor, 1 - rank, name)
        return tensor.unique().tolist()

    form(peers[:2], name, backend)
    assert on_all(peers[:2], talk) == [[5], [5]]


def test_the_hccl_class_takes_bare_tensors_on_the_emulated_npu(peers):
    def direct(rank, name):
        from ray_ascend.collective.hccl_collective_group import HCCLGroup

        group = HCCLGroup(3, rank, name)
        outputs = [torch.zeros(1, device="npu") for _ in range(3)]
        group.allgather(outputs, torch.tensor([rank + 1.0]).npu())
        group.allreduce(outputs[2])
        group.destroy_group()
        return [output.item() for output in outputs]

    assert on_all(peers, direct, uuid.uuid4().hex) == [[1, 2, 9]] * 3


def test_a_disagreement_raises_on_every_rank(peers, name):
    form(peers, name)
    outcomes = on_all(peers, lambda rank: total(rank, name, 4 + (rank == 2)))
    assert all(isinstance(each, ferry.InvalidArgumentError) for each in outcomes)
    assert on_all(peers, total, name) == [[6]] * 3


def test_an_actor_that_died_before_its_first_call_is_not_waited_for(peers, name, start_actor):
    @ray.remote
    class Doomed:
        pass

    declare([peers[0].actor, peers[1].actor, doomed := start_actor(0, Doomed)], name)
    ray.kill(doomed)
    with promptly(20):
        outcomes = on_all(peers[:2], total, name)
    assert all("rank 2 died before it joined" in str(each) for each in outcomes), outcomes


def test_a_killed_actor_raises_on_the_others_and_works_again_once_restarted(peers, name):
    def join(rank):
        collective.init_collective_group(3, rank, "FERRY", name)
        return total(rank, name)

    def has_restarted():
        try:
            return peers[2].pid != pid
        except ray.exceptions.RayActorError:
            return False

    assert on_all(peers, join) == [[6]] * 3
    os.kill(pid := peers[2].pid, signal.SIGKILL)
    with promptly():
        outcomes = on_all(peers[:2], total, name)
    assert all(isinstance(each, ferry.PeerLostError) for each in outcomes), outcomes

    eventually(has_restarted, PATIENCE)
    on_all(peers[:2], lambda _: collective.destroy_collective_group(name))
    assert on_all(peers, join) == [[6]] * 3


def test_a_timeout_that_is_no_number_names_its_variable(peers, name):
    def join(rank):
        with mock.patch.dict(os.environ, TENSORFERRY_COLLECTIVE_TIMEOUT="soon"):
            collective.init_collective_group(1, 0, "FERRY", name)

    assert "TENSORFERRY_COLLECTIVE_TIMEOUT must be" in str(on_all(peers[:1], join)[0])


def test_a_program_for_ray_ascend_runs():
    printed = run_program(PROGRAMS / "ray_ascend_ranks.py")
    assert "allreduce: npu [10.0, 12.0, 14.0] npu [10.0, 12.0, 14.0]\n" in printed
    assert "HCCL: npu [0.0, 1.0, 2.0]\n" in printed
    assert "YR: npu [10.0, 11.0, 12.0]\n" in printed
    assert "YR: cpu [10.0, 11.0, 12.0]\n" in printed


@pytest.mark.slow
def test_the_example_of_ray_ascend_runs_unchanged():
    assert run_vendor_program("ray_hccl_collective.py").count("tensor([4.])") == 4
