"""The torch.distributed backend "ferry", beside Gloo."""

import copy
import os
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import tensorferry as ferry
from tests.collectives.torch_ranks import SIZE, numbers, plain, torch_ranks
from tests.support import PATIENCE, eventually, npu, promptly, settle


@pytest.fixture(scope="module")
def ranks():
    """The same three for every test, since importing torch is slow. The last has an NPU."""
    with torch_ranks(npu.launcher(1)) as children:
        yield children


def everything(rank, group, async_op):
    """The outputs of each operation. The values are whole, so the order of adding is immaterial."""
    results = []

    def do(function, output, *arguments, **options):
        work = function(output, *arguments, group=group, async_op=async_op, **options)
        results.append((output, work))

    own, rows = lambda: numbers(rank, 4, 2), lambda: numbers(rank, SIZE * 4, 2)
    for op in ("SUM", "PRODUCT", "MIN", "MAX", "AVG"):
        do(dist.all_reduce, own() * SIZE, op=getattr(dist.ReduceOp, op))
    do(dist.all_reduce, own().bfloat16())
    do(dist.all_reduce, own().int(), op=dist.ReduceOp.BXOR)
    do(dist.all_reduce, torch.complex(own(), own()))
    do(dist.all_reduce, numbers(rank, 300_000))
    do(dist.broadcast, own(), src=1)
    do(dist.all_gather, [own() for _ in range(SIZE)], own())
    do(dist.all_gather_single, rows(), own())
    do(dist.reduce_scatter, own(), list(rows().chunk(SIZE)))
    do(dist.reduce_scatter_single, own(), rows())
    do(dist.all_to_all_single, rows(), rows())
    do(dist.all_to_all_single, numbers(0, SIZE * rank, 2), rows()[:3], [rank] * SIZE, [0, 1, 2])
    do(dist.scatter, own(), list(rows().chunk(SIZE)) if rank == 2 else None, src=2)
    for _, work in results:
        assert not async_op or (work.wait() and work.is_completed())

    outputs = [output for output, _ in results]
    dist.reduce(reduced := own(), 1, group=group)
    dist.gather(own(), gathered := [own() for _ in range(SIZE)] if rank == 1 else None, 1, group)
    dist.all_gather_object(objects := [None] * SIZE, {"rank": rank}, group)
    sending = dist.isend(own(), (rank + 1) % SIZE, group, tag=5)
    source = dist.recv(received := own(), (rank - 1) % SIZE, group, tag=5)
    sending.wait()
    dist.barrier(group)
    return [*outputs, rank == 1 and [reduced, gathered], objects, received, source]


def test_every_operation_gives_what_gloo_gives(ranks):
    @ranks.run
    def _(rank):
        expected = plain(everything(rank, dist.new_group(backend="gloo"), async_op=False))
        assert dist.get_backend() == dist.group.WORLD.name() == "ferry"
        for async_op in (False, True):
            found = plain(everything(rank, None, async_op))
            assert [i for i, each in enumerate(found) if each != expected[i]] == []


def trained(model, rank, group, **options):
    parallel = nn.parallel.DistributedDataParallel(
        copy.deepcopy(model), process_group=group, bucket_cap_mb=0.1, **options
    )
    for step in range(4):
        parallel(numbers(rank + 10 * step, 5, 8) / 8).square().mean().backward()
        with torch.no_grad():
            for weight in parallel.parameters():
                weight -= 0.05 * weight.grad
                weight.grad = None
    return torch.cat([tensor.flatten() for tensor in parallel.state_dict().values()])


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"find_unused_parameters": True}, marks=pytest.mark.slow)]
)
def test_ddp_trains_to_the_weights_of_gloo(ranks, options):
    def train(rank, members):
        groups = [dist.new_group(members, backend=backend) for backend in ("ferry", "gloo")]
        if rank not in members:
            return None
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(8, 200), nn.BatchNorm1d(200), nn.Linear(200, 200))
        ours, gloos = (trained(model, rank, group, **options) for group in groups)
        assert not torch.equal(ours[:1600], model[0].weight.flatten())
        # Gloo adds three values in an order of its own.
        assert (
            torch.equal(ours, gloos)
            if len(members) == 2
            else torch.allclose(ours, gloos, atol=1e-5)
        )
        return ours[:1800].tolist()

    for members in ([0, 1], [0, 1, 2]):
        weights = ranks.run(train, members)
        assert all(weights[rank] == weights[0] for rank in members)


def test_lists_futures_batches_and_functional_collectives(ranks):
    @ranks.run
    def _(rank):
        outputs = list(torch.zeros(SIZE, 1))
        dist.all_to_all(outputs, [torch.tensor([10.0 * rank + peer]) for peer in range(SIZE)])
        assert torch.cat(outputs).tolist() == [10 * peer + rank for peer in range(SIZE)]

        future = dist.all_reduce(torch.ones(2), async_op=True).get_future()
        assert future.then(lambda done: done.value()[0] * 2).wait().tolist() == [6, 6]

        received = torch.zeros(100_000)
        send = dist.P2POp(dist.isend, torch.full((100_000,), rank + 0.0), (rank + 1) % SIZE)
        receive = dist.P2POp(dist.irecv, received, (rank - 1) % SIZE)
        for work in dist.batch_isend_irecv([send, receive]):
            work.get_future().wait()
        assert (received == (rank - 1) % SIZE).all()

        # cloudpickle would try to ship the module `torch.ops` if this function named it.
        functional, name = vars(torch)["ops"]._c10d_functional, dist.group.WORLD.group_name
        gathered = functional.all_gather_into_tensor(torch.tensor([rank]), SIZE, name)
        assert functional.wait_tensor(gathered).tolist() == list(range(SIZE))


def test_a_callback_may_make_a_call_and_wait_for_it(ranks):
    """As the hooks of DDP do, PowerSGD among them."""

    @ranks.run
    def _(rank):
        def twice(done):
            dist.all_reduce(total := done.value()[0])
            return dist.all_reduce(total, async_op=True).get_future().wait()[0]

        if rank == 2:
            settle()  # The others have attached their callbacks by the time a call ends.
        future = dist.all_reduce(torch.ones(2), async_op=True).get_future()
        assert future.then(twice).wait().tolist() == [27, 27]


def test_a_tensor_keeps_its_device_and_a_storage_stays_resizable(ranks):
    @ranks.run
    def _(rank):
        tensor = torch.ones(3, 2, device="npu" if rank == 2 else "cpu").T
        dist.all_reduce(tensor)
        assert tensor.tolist() == [[3] * 3] * 2
        dist.all_reduce(tensor := torch.ones(100_000), async_op=True).wait()
        tensor.untyped_storage().resize_(0)


def test_allreduce_takes_every_kind_of_host_tensor_beside_any_other(ranks, tmp_path):
    """Rank 1's tensors are dense and plain, and take the native path."""

    @ranks.run
    def _(rank):
        (path := tmp_path / str(rank)).write_bytes(torch.ones(6).numpy().tobytes())
        original = torch.ones(6)
        for tensor in (
            torch.ones(9)[3:],
            torch.ones(12)[::2],
            torch.from_numpy(np.ones(6, "f")),
            torch.from_numpy(torch.ones(6).numpy()),
            torch.from_file(str(path), shared=True, size=6),
            torch.ones(6).share_memory_(),
            torch._lazy_clone(original),
            nn.Parameter(torch.ones(6)),
        ):
            tensor = torch.ones(6) if rank == 1 else tensor
            version = tensor._version
            dist.all_reduce(tensor)
            assert (tensor.tolist(), tensor._version > version) == ([SIZE] * 6, True)
        assert original.tolist() == [1] * 6


def test_allreduce_refuses_a_tensor_that_is_not_its_bytes_and_the_group_goes_on(ranks):
    @ranks.run
    def _(rank):
        freed, awaited = torch.ones(6), torch.ones(6)
        freed.untyped_storage().resize_(0)
        receiving = dist.irecv(awaited, (rank - 1) % SIZE)
        for tensor, cause in (
            (freed, "has been freed"),
            (torch._neg_view(torch.ones(6)), "resolve_neg"),
            (torch.ones(6).to(torch.float8_e5m2), "no reduction"),
            (awaited, "overlaps that of a pending receive"),
        ):
            with pytest.raises(ferry.InvalidArgumentError, match=cause):
                dist.all_reduce(tensor if rank == 1 else torch.ones(6))
        dist.send(torch.zeros(6), (rank + 1) % SIZE)
        receiving.wait()
        dist.all_reduce(awaited)
        assert not awaited.any()


def test_a_disagreement_reaches_every_kind_of_waiter(ranks):
    def call(rank, wait):
        wait(dist.all_reduce(torch.ones(2 + (rank == 1)), async_op=True))

    waits = {
        ferry.InvalidArgumentError: lambda work: work.wait(),
        RuntimeError: lambda work: work.get_future().wait(),
    }
    for kind, wait in waits.items():
        outcomes = ranks.attempt(call, wait)
        assert all(isinstance(each, kind) and "disagree" in str(each) for each in outcomes)


def test_a_send_and_a_receive_in_place_are_refused(ranks):
    @ranks.run
    def _(rank):
        tensor, target, source = torch.full((100_000,), rank), (rank + 1) % SIZE, (rank - 1) % SIZE
        sending = dist.isend(tensor, target)
        with pytest.raises(ferry.InvalidArgumentError, match="overlaps that of a pending send"):
            dist.irecv(tensor, source)
        dist.barrier()
        dist.recv(received := torch.empty_like(tensor), source)
        sending.wait()
        assert received.unique().tolist() == [source]


@pytest.mark.parametrize("call", ["barrier", "destroy_process_group"])
@pytest.mark.parametrize("failing", ["collective", "receive"])
def test_a_failure_that_nobody_waited_for_is_raised_once(ranks, call, failing):
    @ranks.run
    def _(rank):
        group, tensor = dist.new_group(), torch.ones(2 + rank)
        if failing == "collective":
            dist.all_reduce(tensor, group=group, async_op=True)
        else:
            dist.send(tensor, (rank + 1) % SIZE, group)
            work = dist.irecv(tensor, (rank - 1) % SIZE, group)
            eventually(work.is_completed)
        with pytest.raises(ferry.InvalidArgumentError, match=r"unnoticed: .* disagree"):
            getattr(dist, call)(group)
        dist.destroy_process_group(group)


def test_destroying_a_group_finishes_its_sends_or_raises(ranks):
    @ranks.run
    def _(rank):
        group = dist.new_group()
        if rank == 0:
            dist.isend(torch.ones(100_000), 1, group)
        elif rank == 1:
            settle()
            dist.recv(received := torch.zeros(100_000), 0, group)
            assert received.all()
        dist.destroy_process_group(group)

        group = dist.new_group()
        if rank == 0:
            dist.isend(torch.ones(100_000), 1, group)
        dist.barrier()
        if rank == 0:
            with pytest.raises(ferry.FerryError, match="unnoticed"):
                dist.destroy_process_group(group)
        dist.destroy_process_group(group)


def test_a_group_has_its_timeout_and_destroying_it_leaves_no_thread(ranks):
    @ranks.run
    def _(rank):
        from tests.support import usage

        dist.barrier()
        before = usage().threads
        group = dist.new_group(timeout=timedelta(seconds=2))
        if rank == 0:
            work = dist.barrier(group, async_op=True)
            try:
                work.wait(timedelta(milliseconds=10))
            except ferry.TransferTimeoutError:
                assert not work.is_completed()
            eventually(work.is_completed, PATIENCE)
            assert isinstance(work.exception(), ferry.TransferTimeoutError)
        dist.barrier()
        dist.destroy_process_group(group)
        eventually(lambda: usage().threads <= before)


@pytest.mark.slow
def test_ddp_raises_when_a_rank_dies_and_the_others_exit_cleanly(ranks):
    """It has to come last."""

    def train(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        if rank == 1:
            os._exit(1)
        loss.backward()

    # The first one takes seconds to import what it needs.
    ranks.run(lambda rank: nn.parallel.DistributedDataParallel(nn.Linear(2, 2)) and None)
    with promptly():
        outcomes = ranks.attempt(train)
    assert all("rank 1" in str(outcomes[rank]) for rank in (0, 2)), outcomes
    assert [child.exit() for child in ranks.without(1)] == [0, 0]
