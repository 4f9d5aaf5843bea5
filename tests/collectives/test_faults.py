"""Ranks that disagree, die, freeze or never come."""

import os
import signal
import threading

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry._collectives import Slices
from tensorferry._collectives.mesh import DATA, OPENING
from tensorferry._collectives.rounds import header_for
from tests.collectives.ranks import Folder, Ranks, check_allreduce, join, values
from tests.support import BRIEF, idle_cpu_share, promptly, settle

LARGE = 1_000_000


def all_raised(outcomes, kind, text=""):
    __tracebackhide__ = True
    assert outcomes and all(isinstance(each, kind) and text in str(each) for each in outcomes), (
        outcomes
    )


def frozen_copy(array):
    return np.frombuffer(array.tobytes(), array.dtype)


ODD_CALLS = {
    "longer": lambda group, array: group.allreduce(np.append(array, array)),
    "much shorter": lambda group, array: group.allreduce(array[:2]),
    "shape": lambda group, array: group.allreduce(array.reshape(2, -1)),
    "dtype": lambda group, array: group.allreduce(array.view("int32")),
    "operation": lambda group, array: group.allreduce(array, "max"),
    "verb": lambda group, array: group.broadcast(array, 0),
    "barrier": lambda group, array: group.barrier(),
    "undefined operation": lambda group, array: group.allreduce(array, "bxor"),
    "no such root": lambda group, array: group.reduce(array, 7),
    "read-only": lambda group, array: group.allreduce(frozen_copy(array)),
    "overlapping": lambda group, array: group.allreduce(np.ndarray(4, "f", array, strides=0)),
    "folded": lambda group, array: group.allreduce(np.ndarray((2, 2), "f", array, strides=(4, 4))),
    "one output for all": lambda group, array: group.allgather([array] * group.size, array + 1),
    "short list": lambda group, array: group.allgather([array], array),
    "wrong split": lambda group, array: group.alltoall(Slices(array, [1, 1]), Slices(array)),
}


@pytest.mark.parametrize("size", [2, 3])
def test_an_odd_call_raises_on_every_rank_and_changes_nothing(form, size):
    def call(group, odd_call, count):
        array = values(group.rank, count)
        try:
            odd_call(group, array) if group.rank == 1 else group.allreduce(array)
        finally:
            assert np.array_equal(array, values(group.rank, count))

    ranks = form(size)
    for count in (12, 120_000):
        for odd_call in ODD_CALLS.values():
            outcomes = ranks.attempt(call, odd_call, count)
            all_raised(outcomes, ferry.InvalidArgumentError)
            all_raised(outcomes[::2], ferry.InvalidArgumentError, "and rank 1 called")
            ranks.run(check_allreduce, count)


@pytest.mark.parametrize("count", [12, 120_000])
def test_a_rank_that_sends_too_little_is_never_taken_for_a_result(form, count):
    def call(group):
        array = values(group.rank, count)
        if group.rank == 0:
            return group.allreduce(array)
        group.wait_for_everyone()
        channel, header = (
            group._mesh.channels[0],
            header_for("allreduce", "float32", (count,), "sum"),
        )
        if array.nbytes <= group._mesh.rounds.inline_bytes:
            return channel.send(header + array[1:].tobytes(), OPENING)
        channel.send(header, OPENING)
        channel.send(array[: count // 2 - 1].tobytes(), DATA)
        return channel.recv(bytearray(array.nbytes), DATA)

    all_raised(form(2).attempt(call)[:1], ferry.PeerLostError, "rank 1: it broke the protocol")


def test_the_error_names_both_calls(form):
    outcomes = form(2).attempt(lambda group: group.broadcast(np.ones((2, 3), "int8"), group.rank))
    assert str(outcomes[0]) == (
        "the ranks disagree: rank 0 called broadcast(int8, (2, 3), root 0), "
        "and rank 1 called broadcast(int8, (2, 3), root 1)"
    )


def test_an_invalid_call_raises_without_waiting_for_the_others(form):
    ranks = form(2)
    for child in ranks:
        with promptly(), pytest.raises(TypeError, match="not str"):
            child.call(lambda site: site.group.allreduce("text"))
    ranks.run(check_allreduce)


def test_one_wrong_pair_in_an_alltoall_raises_on_every_rank(form):
    def call(group):
        inputs = [np.ones(2 + ((group.rank, peer) == (0, 1))) for peer in range(3)]
        group.alltoall([np.empty(2) for _ in range(3)], inputs)

    ranks = form(3)
    all_raised(ranks.attempt(call), ferry.InvalidArgumentError, "rank 0 sends 24 bytes to rank 1")
    ranks.run(check_allreduce)


@pytest.mark.parametrize(
    "sent", [np.ones(5, "f"), np.ones(6, "int32"), np.ones(24, "uint8"), np.ones(50_000, "f")]
)
def test_a_receive_of_something_else_raises_and_the_next_one_works(form, sent):
    def call(group, sent):
        array = np.zeros(6, "f")
        try:
            group.send(sent, 1) if group.rank == 0 else group.recv(array, 0)
        except ferry.InvalidArgumentError:
            assert not array.any()
            raise
        return group.rank and array.tolist()

    ranks = form(2)
    all_raised(ranks.attempt(call, sent)[1:], ferry.InvalidArgumentError, "6 elements")
    assert ranks.run(call, np.arange(6, dtype="f"))[1] == list(range(6))
    all_raised(ranks.attempt(lambda g: g.send(sent, g.rank)), ferry.InvalidArgumentError, "no peer")


@pytest.mark.parametrize("transport", [None, "tcp"])
@pytest.mark.parametrize("count", [10, LARGE])
def test_a_rank_that_is_killed_in_mid_call_raises_on_every_other(form, transport, count):
    def keep_reducing(group):
        while True:
            group.allreduce(array := np.full(count, group.rank, "f"))
            assert (array == 3).all()

    ranks = form(3, transport=transport)
    ranks.run(check_allreduce)
    ranks.begin(keep_reducing)
    settle()
    ranks[1].kill()
    with promptly():
        all_raised(ranks.without(1).outcomes(), ferry.PeerLostError, "at rank 1")
        all_raised(ranks.without(1).attempt(check_allreduce), ferry.PeerLostError, "is broken")


def test_a_death_is_noticed_while_another_rank_is_late(form):
    ranks = form(4)
    ranks.run(check_allreduce)
    Ranks(ranks[:1]).begin(check_allreduce)
    settle()
    ranks[3].kill()
    with promptly():
        all_raised(Ranks(ranks[:1]).outcomes(), ferry.PeerLostError, "at rank 3")
        all_raised(Ranks(ranks[1:3]).attempt(check_allreduce), ferry.PeerLostError, "at rank 3")


def test_a_receive_from_a_dead_rank_raises_and_the_others_still_talk(form):
    ranks = form(3)
    ranks.run(check_allreduce)
    ranks[2].kill()
    with promptly():
        outcomes = ranks.without(2).attempt(lambda group: group.recv(np.empty(1), 2))
    all_raised(outcomes, ferry.PeerLostError, "at rank 2")

    @ranks.without(2).run
    def _(group):
        group.send(np.array([group.rank]), 1 - group.rank)
        group.recv(array := np.array([9]), 1 - group.rank)
        assert array == 1 - group.rank


def test_a_frozen_rank_raises_at_the_timeout_and_nothing_lands_later(form):
    def call(group):
        group.array = values(group.rank, LARGE)
        try:
            group.allreduce(group.array)
        finally:
            group.array[:] = 7

    ranks = form(3)
    ranks.run(lambda group: (group.barrier(), setattr(group._mesh, "timeout", BRIEF)))
    with ranks[2].frozen(), promptly():
        outcomes = ranks.without(2).attempt(call)
    all_raised(outcomes, ferry.FerryError, "timed out")
    all_raised(Ranks(ranks[2:]).attempt(call), ferry.FerryError)
    assert all(ranks.run(lambda group: (group.array == 7).all()))


def test_a_receive_that_times_out_consumes_nothing(form):
    ranks = form(2)
    with pytest.raises(ferry.TransferTimeoutError, match="at rank 0"):
        ranks[1].call(lambda site: site.group.start_recv(np.empty(1), 0).wait(BRIEF))
    ranks[0].call(lambda site: site.group.send(np.ones(1), 1))
    assert ranks[1].call(lambda site: (site.group.recv(got := np.empty(1), 0), got)[1]) == 1


def test_ctrl_c_ends_a_call_and_tells_the_others(form):
    ranks = form(2)
    ranks.run(check_allreduce)
    # With no data to make first, so that the signal finds it inside the call.
    Ranks(ranks[:1]).begin(lambda group: group.barrier())
    settle()
    os.kill(ranks[0].pid, signal.SIGINT)
    with promptly():
        all_raised(Ranks(ranks[:1]).outcomes(), AssertionError, "KeyboardInterrupt")
        outcomes = Ranks(ranks[1:]).attempt(check_allreduce, LARGE)
    all_raised(outcomes, ferry.PeerLostError)


def test_waiting_for_a_rank_costs_no_processor_time(form):
    def wait(group):
        if group.rank == 0:
            (thread := threading.Thread(target=group.barrier)).start()
            share = idle_cpu_share(0.5)
            group.send(b"", 1)
            thread.join()
            return share
        if group.rank == 1:
            group.recv(bytearray(), 0)
        group.barrier()

    ranks = form(3)
    ranks.run(check_allreduce)
    assert ranks.run(wait)[0] < 0.05


def test_a_rank_that_exits_at_once_has_still_delivered(form):
    ranks = form(2)
    ranks[1].begin(lambda site: site.group.broadcast(values(1, 1000), 1))
    assert ranks[0].call(lambda site: site.group.broadcast(np.empty(1000, "f"), 1)) is None
    ranks[1].result()
    ranks[1].call(lambda site: site.group.send(values(1, 1000), 0))
    assert ranks[1].exit() == 0
    got = ranks[0].call(lambda site: (site.group.recv(got := np.empty(1000, "f"), 1), got)[1])
    assert np.array_equal(got, values(1, 1000))


def test_a_rank_that_never_joins_is_named(spawn, form, tmp_path):
    ranks = form(3, [spawn(engine=False)], timeout=BRIEF)
    all_raised(ranks.attempt(check_allreduce), ferry.TransferTimeoutError, "rank 1 did not join")
    (tmp_path / "1.dead").touch()
    all_raised(ranks.attempt(check_allreduce), ferry.PeerLostError, "rank 1 died before")


def test_ranks_that_count_differently_both_raise(spawn, form, tmp_path):
    ranks = Ranks([*form(2, [spawn(engine=False)]), spawn(fresh=True, engine=False)])
    ranks[1].call(join, 1, 3, tmp_path)
    with promptly():
        all_raised(ranks.attempt(check_allreduce), ferry.InvalidArgumentError, "ranks for rank")


def test_a_new_group_gets_past_the_entries_of_a_dead_one(spawn, form, tmp_path):
    old = form(2)
    old.run(check_allreduce)
    old[0].kill()
    old[1].call(lambda site: site.group.close())
    all_raised(old.without(0).attempt(check_allreduce), ferry.ClosedError, "destroyed")
    old[1].call(join, 1, 2, tmp_path)
    Ranks([*form(2, [spawn(engine=False)]), old[1]]).run(check_allreduce)


def test_a_stranger_cannot_join_or_keep_a_rank_out(spawn, form, engine, tmp_path):
    first = form(2, [spawn(engine=False)])
    address, secret = Folder(tmp_path).lookup(0).split()
    secret = bytes.fromhex(secret)
    with pytest.raises(ferry.AccessDeniedError, match="only the members of its group"):
        engine.connect_blocking(address)
    with pytest.raises(ferry.AccessDeniedError, match="secret is wrong"):
        engine._connect_with_secret(address, secret[:8] + bytes(16))
    for greeting in (b'{"rank": 0, "size": 2}', b"[" * 1024, b"\xff", b"3"):
        with engine._connect_with_secret(address, secret) as channel:
            channel.send(greeting, 1 << 32)
            with pytest.raises(ferry.PeerLostError):
                channel.recv(bytearray(9), 1 << 32)
    second = spawn(fresh=True, engine=False)
    second.call(join, 1, 2, tmp_path)
    Ranks([*first, second]).run(check_allreduce)


def test_a_forked_child_cannot_use_the_group_or_harm_it(form):
    ranks = form(2)
    ranks.run(check_allreduce)

    @ranks.run
    def _(group):
        if (pid := os.fork()) == 0:
            try:
                group.barrier()
            except ferry.ClosedError:
                group.close()
                os._exit(7)
            os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
        check_allreduce(group)
