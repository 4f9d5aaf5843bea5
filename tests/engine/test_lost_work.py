"""Background work that fails unseen is raised by the call that would vouch for it."""

import asyncio
import errno
import multiprocessing
import resource
import signal
import threading
import time

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    BRIEF,
    HUGE,
    PATIENCE,
    SMALL,
    KiB,
    MiB,
    assert_marked,
    assert_same,
    eventually,
    marked,
    pattern,
    promptly,
)
from tests.support.channels import connected, connected_to

either_link = pytest.mark.parametrize("transports", [None, ["tcp"]], ids=["local", "tcp"])


@pytest.fixture
def lose_a_write(owner):
    """Makes a write on the remote time out, with nobody waiting for it."""

    def lose(remote, **options):
        with owner.frozen():
            writing = remote.start_write(pattern(BIG, seed=1), timeout=BRIEF / 4, **options)
            eventually(writing.done)
        return writing

    return lose


VOUCHING = {
    "notify": lambda remote: remote.notify(b"ready"),
    "start_notify": lambda remote: remote.start_notify(b"ready").wait(),
    "write with notify": lambda remote: remote.write(b"x", notify=b"ready"),
    "close": lambda remote: remote.close(),
    "closing the engine": lambda remote: remote._engine.close(),
}


@pytest.mark.parametrize("call", VOUCHING)
def test_an_unseen_failure_is_raised_once(engine, owner, lose_a_write, call):
    lose_a_write(remote := engine.open(owner.serve(BIG)))
    with pytest.raises(ferry.TransferTimeoutError, match="unnoticed"):
        VOUCHING[call](remote)
    assert not owner.call(lambda site: site.engine.notifications())
    VOUCHING[call](remote)


@pytest.mark.parametrize("see", ["wait", "cancel"])
def test_a_failure_that_was_seen_is_not_raised_again(engine, owner, lose_a_write, see):
    writing = lose_a_write(remote := engine.open(owner.serve(BIG)))
    if see == "wait":
        with pytest.raises(ferry.TransferTimeoutError):
            writing.wait()
    else:
        assert not writing.cancel()
    remote.notify(b"ready")
    engine.close()


def test_writes_with_notifications_of_their_own_fail_apart(engine, owner, lose_a_write):
    lose_a_write(remote := engine.open(owner.serve(BIG)), notify=b"first")
    remote.write(b"x", notify=b"second")
    assert owner.call(lambda site: [n.payload for n in site.engine.notifications()]) == [b"second"]


def test_an_unseen_failure_outlasts_a_new_connection(new_site, owner, lose_a_write):
    lose_a_write(remote := new_site(transports=["tcp"]).engine.open(owner.serve(BIG)))
    remote._reconnect("read", None)
    with pytest.raises(ferry.TransferTimeoutError, match="unnoticed"):
        remote.notify(b"ready")


@either_link
@pytest.mark.parametrize("block", ["remote", "engine"])
def test_leaving_a_block_finishes_its_writes(owner, transports, block):
    engine = ferry.Engine(transports=transports)
    remote = engine.open(owner.serve(HUGE))
    with {"remote": remote, "engine": engine}[block]:
        remote.start_write(pattern(HUGE, seed=1))
    owner.expect_pattern(seed=1)
    engine.close()


def test_a_write_keeps_its_engine_alive(owner):
    remote = ferry.Engine().open(owner.serve(BIG))
    with owner.frozen():
        remote.start_write(pattern(BIG, seed=1), notify=b"written")
        del remote
    assert owner.call(lambda site: len(site.engine.notifications(PATIENCE))) == 1
    owner.expect_pattern(seed=1)


def test_closing_raises_for_a_write_that_it_cancels_unless_its_handle_can(engine, owner):
    ticket = owner.serve(BIG)
    kept, dropped, aborted, broken = (engine.open(ticket) for _ in range(4))
    with owner.frozen(), promptly():
        handle = kept.start_write(pattern(BIG))
        for remote in (dropped, aborted, broken):
            remote.start_write(pattern(BIG))
        kept.close()
        with pytest.raises(ferry.TransferCancelledError, match="unnoticed"):
            dropped.close()
        aborted.abort()
        with pytest.raises(KeyError), broken:
            raise KeyError
    with pytest.raises(ferry.TransferCancelledError):
        handle.wait()
    engine.close()


@pytest.mark.parametrize("end", ["with", "close", "engine", "drop"])
def test_every_orderly_end_of_a_file_finishes_its_writes(engine, tmp_path, end):
    file = engine.open_file(path := tmp_path / "file", "w")
    for seed in range(4):
        file.start_write(pattern(HUGE, seed))
    if end == "with":
        with file:
            pass
    elif end == "drop":
        del file
        eventually(lambda: np.array_equal(np.fromfile(path, np.uint8), pattern(HUGE, 3)))
    else:
        (file if end == "close" else engine).close()
    assert_same(np.fromfile(path, np.uint8), pattern(HUGE, 3))


@pytest.mark.parametrize("call", ["sync", "start_sync", "close", "engine"])
def test_a_file_raises_a_write_that_failed_unseen(spawn, tmp_path, call):
    def run(site, path):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MiB, MiB))
        file = site.engine.open_file(path, "w")
        eventually(file.start_write(pattern(BIG)).done)
        calls = {"start_sync": lambda: file.start_sync().wait(), "engine": site.engine.close}
        vouch = calls.get(call) or getattr(file, call)
        with pytest.raises(ferry.FileError, match=r"unnoticed|a write before it failed") as caught:
            vouch()
        vouch()
        return caught.value.errno

    assert spawn(fresh=True).call(run, tmp_path / "file") == errno.EFBIG


def test_a_failure_that_passes_through_a_background_sync_is_introduced_once(spawn, tmp_path):
    def run(site, path):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MiB, MiB))
        file = site.engine.open_file(path, "w")
        eventually(file.start_write(pattern(BIG)).done)
        eventually(file.start_sync().done)
        with pytest.raises(ferry.FileError) as caught:
            file.close()
        return str(caught.value)

    assert spawn(fresh=True).call(run, tmp_path / "file").count("unnoticed") == 1


@either_link
@pytest.mark.parametrize("closed", ["channel", "engine"])
@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_a_close_that_drops_completed_sends_raises(new_site, spawn, transports, closed, fault):
    here, peer = new_site(transports=transports, timeout=2 * BRIEF), spawn(fresh=True)
    channel = connected_to(here, peer)
    peer.freeze()
    for _ in range(60):
        channel.send(pattern(64 * KiB))
    if fault == "kill":
        peer.kill()
        eventually(lambda: channel.closed)
    expected = ferry.PeerLostError if fault == "kill" else ferry.TransferTimeoutError
    with pytest.raises(expected, match="completed sends did not reach"):
        (channel if closed == "channel" else here.engine).close()
    here.engine.close()


def test_closing_a_channel_raises_for_a_send_whose_handle_is_gone(here):
    ours, _theirs = connected(here, here)
    ours.start_send(pattern(BIG))
    with pytest.raises(ferry.TransferCancelledError, match="unnoticed"):
        ours.close()


@either_link
@pytest.mark.parametrize("block", ["channel", "engine"])
def test_leaving_a_block_raises_for_a_pending_send_even_with_its_handle(
    new_site, transports, block
):
    here = new_site(transports=transports)
    ours, _theirs = connected(here, new_site())
    with (
        pytest.raises(ferry.TransferCancelledError, match="unnoticed"),
        ours if block == "channel" else here.engine,
    ):
        _sending = ours.start_send(pattern(BIG))


@pytest.mark.parametrize("awaited", [False, True])
def test_leaving_the_block_of_an_asyncio_channel_raises_for_a_pending_send(engine, awaited):
    async def run(address):
        channel = await engine.connect(address)
        if awaited:
            async with channel:
                return channel.start_send(pattern(BIG))
        with channel:
            return channel.start_send(pattern(BIG))

    with engine.listen_blocking() as listener, pytest.raises(ferry.TransferCancelledError):
        asyncio.run(run(listener.address))


def send_and_return(address, from_a_thread):
    def send():
        time.sleep(0.1 * from_a_thread)
        for seed in range(60):
            channel.send(pattern(64 * KiB, seed))

    engine = ferry.Engine()
    engine.register(b"keeps the engine alive")
    channel = engine.connect_blocking(address)
    threading.Thread(target=send).start() if from_a_thread else send()


@either_link
@pytest.mark.parametrize("from_a_thread", [False, True])
def test_a_forked_child_that_returns_delivers_its_sends(spawn, transports, from_a_thread):
    def run(site):
        listener = site.engine.listen_blocking()
        for _ in range(3):
            arguments = listener.address, from_a_thread
            child = multiprocessing.get_context("fork").Process(None, send, args=arguments)
            child.start()
            channel = listener.accept(PATIENCE)
            child.join()
            for seed in range(60):
                channel.recv(buffer := np.empty(64 * KiB, np.uint8))
                assert_same(buffer, pattern(64 * KiB, seed))
            with pytest.raises(ferry.PeerClosedError):
                channel.recv(buffer)
            assert child.exitcode == 0

    send = send_and_return
    spawn(fresh=True, transports=transports).call(run)


@either_link
def test_a_channel_that_is_closed_as_it_is_accepted_ends_in_good_order(new_site, transports):
    async def run(engine):
        async def greet(channel):
            await channel.send(b"hello")
            await channel.close()

        with await engine.listen(greet) as listener:
            for _ in range(200):
                channel = await engine.connect(listener.address)
                assert await channel.recv(bytearray(5)) == 5
                with pytest.raises(ferry.PeerClosedError):
                    await channel.recv(bytearray(5))

    asyncio.run(run(new_site(transports=transports).engine))


@pytest.mark.parametrize("transports", [["ring"], ["tcp"]], ids=["ring", "tcp"])
def test_a_peer_that_was_frozen_in_mid_message_still_sees_an_orderly_close(
    new_site, spawn, transports
):
    def receive(site):
        site.receiving = site.channel.start_recv(site.blank(4 * HUGE))

    peer = spawn()
    channel = connected_to(new_site(transports=transports), peer)
    sending = channel.start_send(pattern(4 * HUGE))
    peer.call(lambda site: eventually(site.channel.probe))
    peer.call(receive)
    with peer.frozen(), promptly():
        time.sleep(0.05)
        channel.close()
    with pytest.raises(ferry.PeerClosedError):
        peer.call(lambda site: site.receiving.wait())
    assert sending.done()


async def cancelled_before_its_first_step(handle):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(handle, timeout=0)


async def cancelled_with_its_group(handle):
    with pytest.raises(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(handle)
            raise KeyError


@pytest.mark.parametrize("cancel", [cancelled_before_its_first_step, cancelled_with_its_group])
@pytest.mark.parametrize("arrived", [False, True])
@pytest.mark.parametrize("nbytes", [SMALL, BIG])
def test_the_receive_of_a_cancelled_task_consumes_nothing(here, cancel, arrived, nbytes):
    ours, theirs = connected(here, here)
    receiving = ours.start_recv(abandoned := marked(nbytes))
    if arrived:
        theirs.send(pattern(nbytes, seed=1))
    asyncio.run(cancel(receiving))
    with pytest.raises(ferry.TransferCancelledError):
        receiving.wait()
    abandoned[:] = marked(nbytes)
    sends = [theirs.start_send(pattern(nbytes, seed)) for seed in (1, 2)[arrived:]]
    for seed in (1, 2):
        ours.recv(buffer := marked(nbytes))
        assert_same(buffer, pattern(nbytes, seed))
    assert_marked(abandoned)
    assert [send.wait() for send in sends] == [nbytes] * len(sends)


def test_a_transfer_is_cancelled_with_a_task_that_never_ran(engine, owner):
    remote = engine.open(owner.serve(BIG))
    with owner.frozen():
        asyncio.run(cancelled_before_its_first_step(writing := remote.start_write(marked(BIG))))
        with pytest.raises(ferry.TransferCancelledError):
            writing.wait(0)
