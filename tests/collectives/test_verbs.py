"""Every verb, between real processes. Ranks may outnumber the cores."""

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry._collectives import Slices
from tests.collectives.ranks import FOLDS, Ranks, check_allreduce, folded, join, values
from tests.support import SANITIZED, eventually, listening_ports, usage
from tests.support.hosts import IPV4, IPV6

# Nothing, in the opening, on both sides of its limits, and several uneven pieces for each rank.
COUNTS = [0, 1, 1000, 9831, 16320, 16321, 700_001]
GROUPS = [(1, None), (2, None), (2, "tcp"), (3, "ring"), (3, "tcp"), (5, None)]


def check_reducing(group, count):
    rank, size, root = group.rank, group.size, group.size - 1
    everyone = [values(each, count) for each in range(size)]
    check_allreduce(group, count)

    array = everyone[rank].copy()
    group.reduce(array, root, "max")
    assert np.array_equal(array, folded(everyone, "max") if rank == root else everyone[rank])

    group.reducescatter(array, [everyone[rank] + part for part in range(size)])
    assert np.array_equal(array, folded([each + rank for each in everyone]))


def check_moving(group, count):
    rank, size, root = group.rank, group.size, group.size // 2
    everyone = np.array([values(each, count) for each in range(size)])

    array = everyone[rank].copy()
    group.broadcast(array, root)
    assert np.array_equal(array, everyone[root])

    rows = np.zeros_like(everyone)
    group.allgather(list(rows), everyone[rank])
    assert np.array_equal(rows, everyone)

    group.alltoall(Slices(rows), list(everyone + rank))
    assert np.array_equal(rows, [everyone[rank] + sender for sender in range(size)])

    group.gather(list(rows) if rank == root else [], everyone[rank], root)
    assert rank != root or np.array_equal(rows, everyone)

    group.scatter(array, list(everyone) if rank == root else [], root)
    assert np.array_equal(array, everyone[rank])

    if size > 1:
        sending = group.start_send(everyone[rank], (rank + 1) % size)
        group.recv(array, (rank - 1) % size)
        sending.wait()
        assert np.array_equal(array, everyone[rank - 1])


@pytest.mark.parametrize(("size", "transport"), GROUPS)
def test_every_verb_gives_the_exact_values(form, size, transport):
    ranks = form(size, transport=transport)
    for count in COUNTS:
        ranks.run(check_reducing, count)
        ranks.run(check_moving, count)
    ranks.run(check_allreduce, 3_000_001)
    used = ranks.run(lambda group: {each.transport for each in group._mesh.channels.values()})
    assert transport is None or used == [{transport}] * size


def test_every_type_and_operation_works_in_both_algorithms(form):
    @form(3).run
    def _(group):
        import ml_dtypes

        for dtype in ("int8", "uint16", "int64", "float64", "float16", ml_dtypes.bfloat16):
            wide = "float32" if dtype in ("float16", ml_dtypes.bfloat16) else dtype
            for count in (7, 70_001):
                everyone = [(abs(values(rank, count)) / 4).astype(dtype) for rank in range(3)]
                for op in FOLDS:
                    group.allreduce(array := everyone[group.rank].copy(), op)
                    expected = folded([each.astype(wide) for each in everyone], op).astype(dtype)
                    assert array.tobytes() == expected.tobytes(), (dtype, count, op)


@pytest.mark.parametrize("rows", [6, 6000])
def test_strided_tensors_get_their_values_and_keep_their_gaps(form, rows):
    @form(2).run
    def _(group):
        everyone = [values(rank, rows * 8).reshape(rows, 8) for rank in range(2)]
        array, expected = everyone[group.rank].copy(), everyone[group.rank].copy()
        group.allreduce(array[::-1, ::2].T)
        expected[:, ::2] = folded(everyone)[:, ::2]
        assert np.array_equal(array, expected)

        # The layouts differ between the ranks.
        array = everyone[0] if group.rank == 0 else np.zeros((8, rows), "f").T
        group.broadcast(array, 0)
        assert np.array_equal(array, everyone[0])

        columns = np.zeros((rows, 2), "f")
        group.allgather(list(columns.T), np.broadcast_to(np.float32(group.rank + 1), rows))
        assert (columns == [1, 2]).all()

        group.allreduce(scalar := np.array(group.rank + 1))
        assert scalar == 3


@pytest.mark.parametrize("count", [3, 300_000])
def test_outputs_may_be_inputs(form, count):
    @form(3).run
    def _(group):
        rank = group.rank
        everyone = [values(each, 3 * count).reshape(3, count) for each in range(3)]
        group.alltoall(Slices(rows := everyone[rank].copy()), Slices(rows))
        assert np.array_equal(rows, [each[rank] for each in everyone])

        rows = everyone[rank].copy()
        group.reducescatter(rows[rank], Slices(rows))
        group.allgather(Slices(rows), rows[rank])
        assert np.array_equal(rows, folded(everyone))

        same = everyone[rank][0].copy()
        group.reducescatter(same, [same] * 3)
        assert np.array_equal(same, folded(everyone)[0])


@pytest.mark.parametrize("count", [4, 300_000])
def test_a_tensor_may_lie_anywhere_among_the_parts(form, count):
    @form(3).run
    def _(group):
        rank = group.rank
        everyone = [values(each, 3 * count) for each in range(3)]
        astride = slice(count // 2, count // 2 + count)

        flat = everyone[rank].copy()
        group.allgather(Slices(flat), flat[astride])
        assert np.array_equal(flat, np.concatenate([each[astride] for each in everyone]))

        flat = everyone[rank].copy()
        group.reducescatter(flat[astride], Slices(flat))
        assert np.array_equal(flat[astride], folded(everyone).reshape(3, -1)[rank])

        flat = everyone[rank].copy()
        group.scatter(flat[astride], Slices(flat), 0)
        assert np.array_equal(flat[astride], everyone[0].reshape(3, -1)[rank])

        flat = everyone[rank].copy()
        group.gather(Slices(flat), flat[astride], 0)
        assert rank or np.array_equal(flat, np.concatenate([each[astride] for each in everyone]))


@pytest.mark.slow
def test_a_tensor_above_two_gib(form):
    @form(2).run
    def _(group):
        array = np.zeros((1 << 31) + 4097, np.uint8)
        marks = np.arange(len(array) - 1, 0, -(1 << 24) - 1)
        array[marks] = numbers = np.arange(len(marks)) % 100 + 1
        group.allreduce(array)
        assert np.array_equal(array[marks], 2 * numbers)
        array[marks] += group.rank
        group.broadcast(array, 1)
        assert np.array_equal(array[marks], 2 * numbers + 1)
        assert np.count_nonzero(array) == len(marks)


def test_parts_may_differ_in_size(form):
    @form(3).run
    def _(group):
        rank, counts = group.rank, [0, 5, 400_000]
        outputs = [np.zeros(count, "f") for count in counts]
        group.allgather(outputs, values(rank, counts[rank]))
        assert all(np.array_equal(outputs[r], values(r, counts[r])) for r in range(3))

        group.reducescatter(outputs[rank], [values(rank, count) for count in counts])
        assert np.array_equal(outputs[rank], folded([values(r, counts[rank]) for r in range(3)]))

        sent, received = np.full((3 + 6 * rank, 2), rank), np.empty((6 + 3 * rank, 2), int)
        out_rows = [2 * sender + rank for sender in range(3)]
        in_rows = [2 * rank + receiver for receiver in range(3)]
        group.alltoall(Slices(received, out_rows), Slices(sent, in_rows))
        assert received[:, 1].tolist() == np.repeat(range(3), out_rows).tolist()


def test_a_barrier_holds_every_rank_until_the_last(form, tmp_path):
    @form(3).run
    def _(group):
        import time

        time.sleep(0.1 * group.rank)
        (tmp_path / f"here{group.rank}").touch()
        group.barrier()
        assert len(list(tmp_path.glob("here*"))) == 3


def test_sends_match_by_tag_and_pass_collectives_by(form):
    @form(2).run
    def _(group):
        arrays = [values(tag, 100_000) * (1 - group.rank) for tag in range(2)]
        if group.rank == 0:
            deliveries = [group.start_send(arrays[tag], 1, tag) for tag in (0, 1)]
        check_allreduce(group, 100_000)
        if group.rank == 1:
            deliveries = [group.start_recv(arrays[tag], 0, tag) for tag in (1, 0)]
        for delivery in deliveries:
            delivery.wait()
        assert np.array_equal(arrays, [values(tag, 100_000) for tag in range(2)])


def test_two_ranks_can_talk_while_the_others_are_absent(spawn, form):
    @form(4, [spawn(engine=False), spawn(engine=False)]).run
    def _(group):
        array = values(group.rank, 9)
        group.send(array, 1) if group.rank == 0 else group.recv(array, 0)
        assert np.array_equal(array, values(0, 9))


@pytest.mark.parametrize("addresses", [IPV4, IPV6], ids=["IPv4", "IPv6"])
def test_ranks_on_two_hosts(hosts, spawn, tmp_path, addresses):
    places = [0, 0, 1]
    ranks = Ranks(spawn(launcher=["ip", "netns", "exec", hosts[p]], engine=False) for p in places)
    for rank, child in enumerate(ranks):
        child.call(join, rank, 3, tmp_path, host=addresses[places[rank]])
    ranks.run(check_reducing, 700_001)
    ranks.run(check_moving, 700_001)
    used = ranks.run(lambda group: {p: c.transport for p, c in group._mesh.channels.items()})
    assert used[0][1] != "tcp" and used[2] == {0: "tcp", 1: "tcp"}


def test_a_whole_group_keeps_no_port_open_for_joining(form):
    @form(3).run
    def _(group):
        group.barrier()
        eventually(lambda: group._mesh._listener.port not in listening_ports())


def test_memory_is_flat_and_closing_leaves_nothing(spawn, form):
    children = [spawn(fresh=True, engine=False) for _ in range(2)]
    before = children[0].call(lambda site: usage())
    ranks = form(2, children)

    def churn(group, calls):
        small, large = np.ones(100, "f"), np.ones(100_000, "f")
        for call in range(calls):
            group.allreduce(large if call % 20 == 0 else small, "max")
        return usage()

    warm, later = ranks.run(churn, 1000)[0], ranks.run(churn, 10_000)[0]
    assert later.descriptors == warm.descriptors
    assert SANITIZED or later.private_bytes - warm.private_bytes < 4 << 20
    after = ranks.run(lambda group: (group.close(), usage())[1])[0]
    assert (after.threads, after.shared_mappings) == (before.threads, before.shared_mappings)


def test_each_rank_counts_its_collectives(spawn, tmp_path):
    ranks = Ranks(spawn(engine=False) for _ in range(2))
    for rank, child in enumerate(ranks):
        child.call(join, rank, 2, tmp_path)

    @ranks.run
    def _(group):
        group.allreduce(np.ones(1 << 20, np.uint8))
        with pytest.raises(ferry.InvalidArgumentError):
            group.allreduce(np.ones(1 + group.rank))
        rows = group._mesh.engine.stats()["operations"]
        (row,) = [row for row in rows if row["operation"] == "allreduce"]
        assert (row["transport"], row["count"], row["errors"]) == ("ring", 1, {"invalid": 1})
        assert row["bytes"] == 1 << 20
        assert row["latency"]["count"] == 1
