"""Device memory, and libhccl. All of it runs against the doubles of the vendors' libraries."""

import ctypes
import os

import ml_dtypes
import numpy as np
import pytest

import tensorferry as ferry
from tensorferry._collectives import HcclGroup
from tests.collectives.ranks import FOLDS, Ranks, folded, values
from tests.support import doubles, promptly, settle
from tests.support.device_arrays import Array
from tests.support.drivers import DRIVERS, REAL_GPU, driver_of


def check_verbs(group, kind, count):
    """`Array.of` fills its array on a stream that runs late."""
    rank, size = group.rank, group.size
    everyone = [values(each, count) for each in range(size)]

    def own(added=0):
        return Array.of(kind, everyone[rank] + added, 0 if REAL_GPU else rank % 2)

    for op in FOLDS:
        group.allreduce(array := own(), op)
        assert np.array_equal(array.to_numpy(), folded(everyone, op))
    group.reduce(array := own(), 1)
    assert np.array_equal(array.to_numpy(), folded(everyone) if rank == 1 else everyone[rank])
    group.broadcast(array := own(), 1)
    assert np.array_equal(array.to_numpy(), everyone[1])
    group.allgather(outputs := [own() for _ in range(size)], own())
    assert np.array_equal([each.to_numpy() for each in outputs], everyone)
    group.reducescatter(array := own(), [own(part) for part in range(size)])
    assert np.array_equal(array.to_numpy(), folded([each + rank for each in everyone]))
    group.alltoall(outputs, [own(part) for part in range(size)])
    assert np.array_equal([each.to_numpy() for each in outputs], [v + rank for v in everyone])
    if rank == size - 1:
        group.send(own(), 0)
    elif rank == 0:
        group.recv(array := own(), size - 1)
        assert np.array_equal(array.to_numpy(), everyone[-1])


@pytest.mark.parametrize("kind", DRIVERS)
def test_device_memory_is_staged(spawn, form, kind):
    if reason := DRIVERS[kind].missing():
        pytest.skip(reason)
    ranks = form(2, [spawn(fresh=True, engine=False) for _ in range(2)])
    for count in (10, 300_001):
        ranks.run(check_verbs, kind, count)


def hccl():
    driver_of("npu")
    ascend = doubles.built("ascend.cpp", "libascendcl.so")
    return doubles.loaded("hccl.cpp", "libhccl.so", str(ascend))


def calls(group, *names):
    return [hccl().hccl_double_count(f"Hccl{name}".encode()) for name in names]


@pytest.fixture
def on_hccl(spawn, form, tmp_path):
    if reason := DRIVERS["npu"].missing():
        pytest.skip(reason)

    def on_hccl(size, load=hccl):
        ranks = form(size, [spawn(fresh=True, engine=False) for _ in range(size)], kind=HcclGroup)
        ranks.run(lambda group: (os.environ.update(TMPDIR=str(tmp_path)), load())[0])
        return ranks

    return on_hccl


def allreduce(group):
    group.allreduce(Array.of("npu", values(group.rank, 5)))


def test_tensors_on_an_npu_go_through_the_library(on_hccl):
    ranks = on_hccl(3)
    ranks.run(check_verbs, "npu", 1001)
    collectives = ["AllReduce", "Reduce", "Broadcast", "AllGather", "ReduceScatter"]
    assert ranks.run(calls, *collectives) == [[4, 1, 1, 1, 1]] * 3
    assert ranks.run(calls, "Recv", "Send", "CommInitRootInfo") == [[1, 0, 2], [0, 0, 1], [0, 1, 2]]
    ranks.run(lambda group: group.close())
    assert ranks.run(calls, "CommDestroy") == [[2], [1], [2]]
    assert ranks.run(lambda group: driver_of("npu").current()) == [0] * 3


@pytest.mark.parametrize(
    ("op", "expected", "library_calls"),
    [("sum", 7, 1), ("max", 4, 1), ("min", 3, 1), ("product", 12, 0)],
)
def test_the_library_reduces_bfloat16_except_to_a_product(on_hccl, op, expected, library_calls):
    def reduce(group):
        array = Array.of("npu", np.full(6, 3 + group.rank, ml_dtypes.bfloat16))
        group.allreduce(array, op)
        return array.to_numpy().astype(int).tolist()

    ranks = on_hccl(2)
    assert ranks.run(reduce) == [[expected] * 6] * 2
    assert ranks.run(calls, "AllReduce") == [[library_calls]] * 2


def test_what_the_library_cannot_take_goes_through_ours(on_hccl):
    ranks = on_hccl(2)

    @ranks.run
    def _(group):
        rank, everyone = group.rank, [values(each, 6) for each in range(2)]
        group.allreduce(wide := Array.of("npu", everyone[rank].astype("d")))
        assert np.array_equal(wide.to_numpy(), folded([each.astype("d") for each in everyone]))
        group.allreduce(stepped := Array.of("npu", everyone[rank])[::2])
        assert np.array_equal(stepped.to_numpy(), folded(everyone)[::2])

        def mixed():
            return Array.of("npu", everyone[1]) if rank else everyone[0].copy()

        group.allreduce(array := mixed())
        assert array.tobytes() == folded(everyone).tobytes()
        for sender in range(2):
            (group.send if rank == sender else group.recv)(array := mixed(), 1 - rank)
            assert array.tobytes() == everyone[sender].tobytes()

    outcomes = ranks.attempt(lambda g: g.allreduce(Array.of("npu", values(0, 5 + g.rank))))
    assert all(isinstance(each, ferry.InvalidArgumentError) for each in outcomes)
    assert ranks.run(calls, "CommInitRootInfo") == [[0], [0]]


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("HcclGetRootInfo", "HcclGetRootInfo"),
        ("HcclAllReduce", "HcclAllReduce"),
        ("async", "HcclAllReduce"),
    ],
)
def test_an_error_code_on_one_rank_raises_on_all(on_hccl, fault, named):
    ranks = on_hccl(2)
    ranks[0].call(lambda site: hccl().hccl_double_fail(fault.encode(), 19) and None)
    with promptly():
        outcomes = ranks.attempt(allreduce)
    assert isinstance(outcomes[0], ferry.UnavailableError)
    assert all(f"{named} of libhccl.so returned 19" in str(each) for each in outcomes), outcomes


def test_a_rank_that_dies_ends_the_wait_for_the_device(on_hccl):
    ranks = on_hccl(2)
    ranks.run(allreduce)
    ranks.run(lambda group: hccl().hccl_double_fail(b"stall", 1) and None)
    ranks.begin(allreduce)
    settle()
    ranks[1].kill()
    with promptly():
        (outcome,) = Ranks(ranks[:1]).outcomes()
    assert isinstance(outcome, ferry.PeerLostError) and "rank 1" in str(outcome)


def test_a_missing_library_is_named(on_hccl):
    with pytest.raises(OSError):
        ctypes.CDLL("libhccl.so")
    outcomes = on_hccl(2, load=lambda: None).attempt(allreduce)
    assert all("libhccl.so cannot be loaded" in str(each) for each in outcomes), outcomes
