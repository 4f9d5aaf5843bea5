"""Every form of a torch group's methods gives on "ferry" what it gives on Gloo."""

import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import tensorferry as ferry
from benchmarks.harness.machine import outside_interfaces
from tests.collectives.torch_ranks import SIZE, numbers, plain, torch_ranks
from tests.support import promptly, settle

pytestmark = pytest.mark.skipif(
    bool(outside_interfaces()), reason="run pytest under scripts/loopback-only"
)

MAX, LONG, BRIEF = dist.ReduceOp.MAX, timedelta(seconds=50), timedelta(seconds=0.3)


@pytest.fixture(scope="module")
def ranks():
    with torch_ranks() as children:
        yield children


def options(kind, **fields):
    made = getattr(c10d, f"{kind}Options")()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


# Each takes the group, two tensors, and a list with a tensor for each rank.
FORMS = {
    "allreduce(t)": lambda g, a, b, each: g.allreduce(a),
    "allreduce(t, op)": lambda g, a, b, each: g.allreduce(a, MAX),
    "allreduce(0-d)": lambda g, a, b, each: g.allreduce(a[0, 0]),
    "allreduce(keywords)": lambda g, a, b, each: g.allreduce(tensor=a, op=MAX, timeout=LONG),
    "allreduce([t])": lambda g, a, b, each: g.allreduce([a]),
    "allreduce((t,), op)": lambda g, a, b, each: g.allreduce((a,), op=MAX),
    "allreduce([t, t])": lambda g, a, b, each: g.allreduce([a, b]),
    "allreduce([t, t], opts)": lambda g, a, b, each: g.allreduce(
        [a, b], options("Allreduce", reduceOp=MAX)
    ),
    "allreduce_coalesced": lambda g, a, b, each: g.allreduce_coalesced([a, b[0]]),
    "broadcast(t, root)": lambda g, a, b, each: g.broadcast(a, 2),
    "broadcast([t])": lambda g, a, b, each: g.broadcast([a]),
    "broadcast([t, t], opts)": lambda g, a, b, each: g.broadcast(
        [a, b], opts=options("Broadcast", rootRank=1, rootTensor=1)
    ),
    "allgather(list, t)": lambda g, a, b, each: g.allgather(each, a),
    "allgather([list], [t])": lambda g, a, b, each: g.allgather([each], [a]),
    "allgather of two": lambda g, a, b, each: g.allgather(
        [[row for tensor in each for row in tensor[half : half + 2]] for half in (0, 2)],
        [a[0], b[0]],
    ),
    "allgather_coalesced": lambda g, a, b, each: g.allgather_coalesced(
        [[tensor[:2], tensor[2]] for tensor in each], [a[:2], b[0]]
    ),
    "all_gather_single": lambda g, a, b, each: g.all_gather_single(a, b[:2]),
    "_allgather_base": lambda g, a, b, each: g._allgather_base(a, b[:2]),
    "all_gather_single_coalesced": lambda g, a, b, each: g.all_gather_single_coalesced(
        each[:2], [a[:2], b[:2]]
    ),
    "gather(list, t, root)": lambda g, a, b, each: g.gather(each * (g.rank() == 1), a, 1),
    "scatter(t, list, root)": lambda g, a, b, each: g.scatter(a, each * (g.rank() == 1), 1),
    "reduce_scatter(t, list, op)": lambda g, a, b, each: g.reduce_scatter(
        a, [tensor.clone() for tensor in each], MAX
    ),
    "reduce_scatter_single": lambda g, a, b, each: g.reduce_scatter_single(a[:2], b),
    "reduce_scatter_single_coalesced": lambda g, a, b, each: g.reduce_scatter_single_coalesced(
        [a[:2], b[:2]], each[:2], options("ReduceScatter", reduceOp=MAX)
    ),
    "all_to_all_single": lambda g, a, b, each: g.all_to_all_single(a, b, [], [], LONG),
    "alltoall_base": lambda g, a, b, each: g.alltoall_base(a, b, [2] * SIZE, (2,) * SIZE),
    "barrier()": lambda g, a, b, each: g.barrier(),
    "barrier(timeout)": lambda g, a, b, each: g.barrier(timeout=LONG),
}


def after(form, group):
    a, b, *each = numbers(group.rank(), 2 + SIZE, 2 * SIZE, 2)
    form(group, a, b, each).wait()
    return plain([a, b, each])


def test_every_overload_gives_what_gloo_gives(ranks):
    @ranks.run
    def _(rank):
        gloo, ours = dist.new_group(backend="gloo"), dist.group.WORLD
        assert [name for name, f in FORMS.items() if after(f, ours) != after(f, gloo)] == []
        # Gloo leaves partial results on the other ranks.
        reduced = [after(lambda g, a, *_: g.reduce(a, 1, MAX), g) for g in (ours, gloo)]
        assert rank != 1 or reduced[0] == reduced[1]
        assert ours.allreduce(torch.ones(3, 2)).get_future().wait()[0].shape == (3, 2)


def test_a_call_that_fits_no_overload_raises(ranks):
    @ranks.run
    def _(rank):
        group, one = dist.group.WORLD, torch.ones(2)
        for arguments in ([[one], options("Broadcast")], [one, options("Allreduce")], [["text"]]):
            with pytest.raises(TypeError, match="incompatible function arguments"):
                group.allreduce(*arguments)
        with pytest.raises(ferry.InvalidArgumentError, match="one shape"):
            group.allreduce([one, torch.ones(3)])
        with pytest.raises(ferry.InvalidArgumentError, match="no tensor 1"):
            group.broadcast([one], options("Broadcast", rootTensor=1))
        assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize("async_ops", [False, True])
def test_the_coalescing_manager(ranks, async_ops):
    def coalesced(rank, group):
        sums, gathered, scattered = (list(numbers(rank, 2, SIZE)) for _ in range(3))
        calls = [
            (sums, lambda tensor: dist.all_reduce(tensor, group=group)),
            (gathered, lambda tensor: dist.all_gather_single(tensor, tensor[:1] + 1, group)),
            (
                scattered,
                lambda tensor: dist.reduce_scatter_single(tensor[:1], tensor * 2, group=group),
            ),
        ]
        for tensors, call in calls:
            with dist._coalescing_manager(group, async_ops=async_ops) as manager:
                for tensor in tensors:
                    call(tensor)
            manager.wait()
        return plain([sums, gathered, scattered])

    @ranks.run
    def _(rank):
        assert coalesced(rank, None) == coalesced(rank, dist.new_group(backend="gloo"))


def test_sparse_tensors_are_summed(ranks):
    def summed(rank, group):
        indices = torch.tensor([[4, 1, 4][: 3 * rank // 2]], dtype=torch.int64)
        tensor = torch.sparse_coo_tensor(indices, numbers(rank, indices.shape[1], 2), (5, 2))
        dist.all_reduce(tensor, group=group)
        return plain([tensor.indices(), tensor.values()])

    @ranks.run
    def _(rank):
        assert summed(rank, None) == summed(rank, dist.new_group(backend="gloo"))
        with pytest.raises(ferry.InvalidArgumentError, match="disagree"):
            dist.all_reduce(torch.ones(2 + rank).to_sparse())
        with pytest.raises(ferry.InvalidArgumentError, match="no reduction max of sparse"):
            dist.all_reduce(torch.ones(2).to_sparse(), MAX)


@pytest.mark.parametrize("count", [3, 100_000])
def test_receives_from_any_source_get_each_message_once_and_in_order(ranks, count):
    @ranks.run
    def _(rank):
        if rank:
            for step in range(20):
                dist.send(torch.full((count,), 100 * rank + step), 0, tag=3)
            return
        seen = {1: [], 2: []}
        tensors = list(torch.zeros(40, count, dtype=torch.int64))
        # A receive that names its source waits its turn behind one that does not.
        sources = [None, 1, None, 2, *[None] * 26]
        works = [dist.irecv(t, source, tag=3) for t, source in zip(tensors, sources, strict=False)]
        senders = [work.wait() and work._source_rank() for work in works]
        senders += [dist.recv(tensor, tag=3) for tensor in tensors[30:]]
        for sender, tensor in zip(senders, tensors, strict=True):
            seen[sender] += tensor.unique().tolist()
        assert seen == {peer: list(range(100 * peer, 100 * peer + 20)) for peer in seen}


def test_a_receive_from_any_source_goes_on_while_its_rank_is_busy(ranks):
    @ranks.run
    def _(rank):
        work = dist.irecv(received := torch.zeros(100_000))
        dist.send(torch.full((100_000,), rank + 1.0), (rank + 1) % SIZE)
        work.wait()
        assert received.unique().tolist() == [work._source_rank() + 1] == [(rank - 1) % SIZE + 1]


def test_a_receive_from_any_source_times_out_and_outlasts_a_rank_that_leaves(ranks):
    @ranks.run
    def _(rank):
        group, late = dist.new_group(), torch.zeros(2)
        if rank == 0:
            with pytest.raises(ferry.TransferTimeoutError, match="no message matched"):
                dist.irecv(late, group=group).wait(BRIEF)
        dist.barrier()
        if rank == 0:
            received = torch.zeros(2)
            assert dist.recv(received, group=group) == 2
            assert (received.tolist(), late.tolist()) == ([1, 1], [0, 0])
            with pytest.raises(ferry.InvalidArgumentError, match="disagree"):
                dist.recv(received, group=group)
            with pytest.raises(ferry.PeerClosedError):
                dist.recv(received, group=group)
        elif rank == 2:
            settle()
            dist.send(torch.ones(2), 0, group)
            dist.send(torch.ones(3), 0, group)
        dist.destroy_process_group(group)


@pytest.mark.parametrize(
    "wait_briefly",
    [
        lambda group: (group.set_timeout(BRIEF), dist.all_reduce(torch.ones(1), group=group)),
        lambda group: (c10d._set_pg_timeout(BRIEF, group), dist.recv(torch.ones(1), 1, group)),
        lambda group: dist.barrier(group, timeout=BRIEF),
        lambda group: group.allreduce([torch.ones(1)], options("Allreduce", timeout=BRIEF)).wait(),
        lambda group: group.broadcast(torch.ones(1), 1, BRIEF).wait(),
        lambda group: group.monitored_barrier(BRIEF),
    ],
    ids=["set_timeout", "_set_pg_timeout", "barrier", "options", "overload", "monitored"],
)
def test_a_timeout_can_be_changed_later_or_for_one_call(ranks, wait_briefly):
    @ranks.run
    def _(rank):
        group = dist.new_group()
        if rank == 0:
            with promptly(), pytest.raises(ferry.TransferTimeoutError, match=r"at rank [12]"):
                wait_briefly(group)
        dist.barrier()
        dist.destroy_process_group(group)


def test_a_longer_timeout_replaces_that_of_one_call_and_that_of_the_group(ranks):
    @ranks.run
    def _(rank):
        import time

        group = dist.new_group()
        group.set_timeout(BRIEF)
        time.sleep(rank * 2 * BRIEF.total_seconds())
        dist.barrier(group, timeout=LONG)
        with warnings.catch_warnings(action="error"):
            c10d._set_pg_timeout(LONG, group)
        time.sleep(rank * 2 * BRIEF.total_seconds())
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total == SIZE


def test_a_group_can_be_split_and_merged(ranks):
    @ranks.run
    def _(rank):
        world = dist.group.WORLD
        pair = world.split_group([2, 0])
        assert (pair and pair.rank()) == [1, None, 0][rank]
        store = dist.PrefixStore("merge", world.get_group_store())
        merged = (pair or world).merge_remote_group(store, SIZE)
        for group, expected in ((pair, 2), (merged, 3)):
            if group:
                group.allreduce(total := torch.tensor([rank])).wait()
                assert total == expected
                group.shutdown()


@pytest.mark.parametrize(
    ("backends", "cpu"),
    [
        ("cpu:ferry,cuda:gloo", "ferry"),
        ("cuda:gloo,cpu:ferry", "ferry"),
        ("cpu:gloo,cuda:ferry", "gloo"),
        ("cuda:ferry,cpu:gloo", "gloo"),
    ],
)
def test_each_device_of_a_mixed_group_has_its_backend(ranks, backends, cpu):
    @ranks.run
    def _(rank):
        group = dist.new_group(backend=backends)
        names = [group._get_backend(torch.device(each)).name() for each in ("cpu", "cuda")]
        assert (names[0], sorted(names)) == (cpu, ["ferry", "gloo"])
        with torch.profiler.profile() as profile:
            dist.all_reduce(total := torch.ones(2), group=group)
        assert total.tolist() == [SIZE] * 2
        assert [e.key for e in profile.events() if e.key.endswith(":all_reduce")] == [
            f"{cpu}:all_reduce"
        ]
        assert [
            name for name, f in FORMS.items() if after(f, group) != after(f, dist.group.WORLD)
        ] == []
        dist.destroy_process_group(group)


def test_a_mixed_group_makes_nccl_with_the_groups_options(ranks):
    """Gloo stands in for NCCL, which needs GPUs."""

    @ranks.run
    def _(rank):
        if not dist.is_nccl_available():
            with pytest.raises(ferry.UnavailableError, match="no NCCL"):
                dist.new_group(backend="cpu:ferry,cuda:nccl")
        nccl = mock.Mock(side_effect=lambda *args: dist.ProcessGroupGloo(*args[:3], LONG))
        with (
            mock.patch.object(dist, "ProcessGroupNCCL", nccl, create=True),
            mock.patch.object(dist, "is_nccl_available", lambda: True),
        ):
            group = dist.new_group(backend="cpu:ferry,cuda:nccl", timeout=LONG)
        _, *place, given = nccl.call_args.args
        assert (place, given._timeout, given.group_name) == ([rank, SIZE], LONG, group.group_name)
        assert group._get_backend(torch.device("cuda")).name() == "gloo"
        dist.all_gather_object(objects := [None] * SIZE, rank, group)
        assert objects == list(range(SIZE))
        dist.destroy_process_group(group)


def test_a_batch_reaches_a_backend_that_coalesces_as_one_group(ranks):
    """A mock stands in for NCCL, which needs GPUs."""

    @ranks.run
    def _(rank):
        group, nccl = dist.new_group(), mock.Mock()
        tensor, peer = torch.ones(1), (rank + 1) % SIZE
        with mock.patch.multiple(group, _plain=nccl, _others={"cpu": nccl}):
            batch = [dist.P2POp(op, tensor, peer, group) for op in (dist.isend, dist.irecv)]
            assert dist.batch_isend_irecv(batch) == [nccl._end_coalescing.return_value]
            assert dist.isend(tensor, peer, group) is nccl.send.return_value
        calls = [name for name, *_ in nccl.method_calls]
        assert calls == ["_start_coalescing", "send", "recv", "_end_coalescing", "send"]
        dist.destroy_process_group(group)


@pytest.mark.slow
def test_a_receive_from_any_source_raises_when_a_rank_dies(ranks):
    """It has to come last."""
    ranks[0].begin(lambda site: dist.recv(torch.ones(1)))
    ranks[1].kill()
    with promptly(), pytest.raises(ferry.PeerLostError, match="at rank 1"):
        ranks[0].result()
