"""Tags, trees and bad arguments, and channels in a process that forks or is interrupted."""

import enum
import os
import subprocess
import sys

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, BRIEF, PROMPT, MiB, assert_same, pattern, promptly
from tests.support.channels import connected, connected_to
from tests.support.process import in_fork, interrupted


@pytest.fixture
def ends(here):
    return connected(here, here)


class Stage(enum.StrEnum):
    FIRST = "first"


def test_equal_tags_match_across_processes_and_others_do_not(here, spawn):
    tags = [
        0,
        1,
        -1,
        2**64 - 1,
        2**64,
        "1",
        b"1",
        "",
        (),
        (1,),
        ("a", (2, b"b")),
        "first",
        "\udc80é",
    ]

    def send(site):
        for index, tag in enumerate(tags):
            site.channel.send(bytes([index]), tag)
        site.channel.send(b"ab", (np.int8(1), Stage.FIRST))
        site.channel.send(b"abc", True)

    peer = spawn(fresh=True)
    channel = connected_to(here, peer)
    peer.call(send)
    for index, tag in reversed(list(enumerate(tags))):
        channel.recv(got := bytearray(1), tag)
        assert got[0] == index
    assert channel.recv(bytearray(9), (1, "first")) == 2
    assert channel.recv(bytearray(9), np.uint64(1)) == 3


def test_bad_arguments_are_refused_and_lose_no_message(ends):
    ours, theirs = ends
    ours.send(b"kept")
    for error, words, call in [
        (TypeError, "a tag is", lambda: ours.send(b"", 1.5)),
        (TypeError, "a tag is", lambda: theirs.recv(bytearray(4), None)),
        (TypeError, "not str", lambda: ours.send("text")),
        (TypeError, "list or tuple", lambda: ours.send_many(np.zeros((2, 2)))),
        (TypeError, "not list", lambda: ours.send_many([[b"nested"]])),
        (TypeError, "is a set", lambda: ours.send_tree({"a": {1}})),
        (ValueError, "pointers", lambda: ours.send_many([np.array([None])])),
        (ValueError, "read-only", lambda: theirs.recv(b"four")),
        (ValueError, "overlap", lambda: theirs.recv([twice := bytearray(2), twice])),
        (ValueError, "timeout", lambda: theirs.recv(bytearray(4), timeout=-1)),
        (ValueError, "8 MiB", lambda: ours.send_tree("x" * 8 * MiB)),
        (ValueError, "for recv, not for recv_many", theirs.recv_many),
        (ValueError, "for recv, not for recv_tree", theirs.recv_tree),
    ]:
        with pytest.raises(error, match=words):
            call()
    theirs.recv(got := bytearray(4))
    assert (got, theirs.probe()) == (b"kept", None)


def test_a_tree_waits_for_an_into_that_fits(ends):
    ours, theirs = ends
    weight = np.arange(12.0).reshape(3, 4)
    ours.send_tree({"weight": weight, "row": weight[1], "step": 3})
    with pytest.raises(ferry.InvalidArgumentError, match="tree"):
        theirs.recv(bytearray(1000))
    into = {"weight": np.zeros((4, 3)), "row": np.zeros(4), "step": 0}
    with pytest.raises(ferry.InvalidArgumentError, match="weight"):
        theirs.recv_tree(into=into)
    into["weight"] = into["weight"].T
    assert theirs.recv_tree(into=into) is into
    assert_same(into["weight"], weight)
    assert (into["row"].tolist(), into["step"]) == ([4, 5, 6, 7], 3)


def test_a_tensor_arrives_as_a_tensor(ends):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(12).reshape(3, 4).to(torch.bfloat16).T
    ends[0].send_tree(tensor)
    got = ends[1].recv_tree()
    assert got.dtype == torch.bfloat16
    assert torch.equal(got, tensor)


def test_many_buffers_of_mixed_kinds_arrive_aligned_and_apart(ends):
    ends[0].send_many((b"abc", bytearray(b"def"), memoryview(b"g"), np.array([[1, 2]], "<u2").T))
    arrays = ends[1].recv_many()
    assert [array.tobytes() for array in arrays] == [b"abc", b"def", b"g", b"\1\0\2\0"]
    assert all(array.flags.c_contiguous and array.flags.writeable for array in arrays)
    assert all(array.ctypes.data % 16 == 0 for array in arrays)


def test_more_large_sends_than_may_be_offered_queue_in_order(ends):
    ours, theirs = ends
    numbers = np.arange(80_000)
    sends = [ours.start_send(numbers[index : index + 1]) for index in range(len(numbers))]
    got = np.empty_like(numbers)
    for receive in [theirs.start_recv(got[index : index + 1]) for index in range(len(got))]:
        receive.wait()
    assert_same(got, numbers)
    assert sends[-1].wait() == 8


def test_a_failed_half_of_an_exchange_cancels_the_other(ends):
    ours, theirs = ends
    theirs.send(b"too long")
    with promptly(), pytest.raises(ferry.OutOfRangeError, match="receive from"):
        ours.exchange(pattern(BIG), bytearray(1))
    ours.send(b"next")
    assert theirs.recv(np.empty(BIG, np.uint8)) == 4


def test_an_exchange_whose_send_fails_consumes_no_message(ends):
    ours, theirs = ends
    theirs.send(b"kept")
    with pytest.raises(ferry.TransferTimeoutError):
        ours.exchange(pattern(BIG), bytearray(4), timeout=BRIEF)
    ours.recv(got := bytearray(4), timeout=PROMPT)
    assert got == b"kept"


def test_an_exchange_with_a_bad_destination_sends_nothing_and_delays_no_close(ends):
    ours, theirs = ends
    with pytest.raises(ValueError, match="read-only"):
        ours.exchange(b"sent", b"four")
    with promptly():
        ours.close()
        with pytest.raises(ferry.PeerLostError):
            theirs.recv(bytearray(4))


def test_every_wait_yields_to_ctrl_c(spawn):
    def wait(site):
        (ours, theirs), large = connected(site, site), np.zeros(BIG, np.uint8)
        for call in (
            lambda: ours.recv(large),
            lambda: ours.send(large),
            lambda: ours.exchange(large, large.copy()),
            ours.recv_tree,
            ours.start_recv(large.copy(), 1).wait,
            site.engine.listen_blocking().accept,
        ):
            assert interrupted(call)
        ours.send(b"after")
        return theirs.recv(large)

    with promptly():
        assert spawn().call(wait) == 5


def test_a_forked_child_cannot_use_or_end_an_inherited_channel(spawn):
    def fork(site):
        ours, theirs = connected(site, site)
        listener = site.engine.listen_blocking()

        def in_child():
            for call in (lambda: ours.send(b""), listener.accept, site.engine.listen_blocking):
                with pytest.raises(ferry.ClosedError, match="fork"):
                    call()
            ours.close()
            listener.close()
            site.engine.close()
            with ferry.Engine() as engine:
                engine.connect_blocking(listener.address).send(b"child")

        assert in_fork(in_child) == 0
        ours.send(b"parent")
        return listener.accept().recv(bytearray(9)), theirs.recv(bytearray(9))

    assert spawn(fresh=True).call(fork) == (5, 6)


def test_the_interpreter_exits_with_everything_pending():
    program = """
import sys, threading, tensorferry as ferry
engine = ferry.Engine()
listener = engine.listen_blocking()
ours, theirs = engine.connect_blocking(listener.address), listener.accept()
for wait in (listener.accept, lambda: theirs.recv(bytearray(1), 1)):
    def quietly(wait=wait):
        try:
            wait()
        except ferry.FerryError:
            pass
    threading.Thread(target=quietly, daemon=True).start()
theirs.start_recv(bytearray(1 << 26)), ours.start_send(bytes(1 << 26))
assert "asyncio" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=20)
    assert done.returncode == os.EX_OK
    assert all(b"data was lost at exit" in line for line in done.stderr.splitlines())
