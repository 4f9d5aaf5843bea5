"""A transfer starts after the work that produced its tensor."""

import ctypes
import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry._buffers import arrays
from tests.support import (
    BIG,
    BRIEF,
    PATIENCE,
    PROMPT,
    SMALL,
    assert_same,
    eventually,
    marked,
    pattern,
)
from tests.support.device_arrays import Array
from tests.support.drivers import driver_of


@pytest.fixture
def stream(driver):
    with driver.on(0):
        return driver.new_stream()


@pytest.fixture
def remote(here, owner):
    return here.engine.open(owner.serve(BIG))


@pytest.fixture
def produced(kind, stream):
    """Makes an array whose values are still queued on `stream`."""
    return lambda seed, nbytes=BIG: Array.of(kind, pattern(nbytes, seed), stream=stream)


FORMS = {
    "number": lambda handle: handle,
    "torch": lambda handle: types.SimpleNamespace(cuda_stream=handle),
    "torch_npu": lambda handle: types.SimpleNamespace(npu_stream=handle),
    "cupy": lambda handle: types.SimpleNamespace(ptr=handle),
    "protocol": lambda handle: types.SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_write_waits_for_the_stream_it_is_given(remote, owner, produced, stream, form):
    remote.write(produced(1), stream=FORMS[form](stream))
    owner.expect_pattern(seed=1)


def test_the_double_shows_a_missed_wait(remote, owner, produced, double):
    remote.write(produced(1))
    assert not owner.contents().any()


@pytest.mark.parametrize("kind", ["cuda"])
def test_an_array_names_its_own_stream(remote, owner, produced, stream):
    src = produced(1)
    src.stream = stream
    remote.write(src)
    owner.expect_pattern(seed=1)


@pytest.mark.parametrize("nbytes", [SMALL, BIG])
def test_earlier_work_cannot_overwrite_what_a_read_brings(remote, produced, stream, driver, nbytes):
    dst = remote.read(produced(1, nbytes), stream=stream)
    with driver.on(0):
        driver.synchronize(stream)
    assert_same(dst, pattern(nbytes))


def test_register_share_update_and_fetch_wait(here, new_site, produced, stream, driver):
    reader = new_site().engine
    region = here.engine.register(produced(1), stream=stream)
    assert_same(reader.open(region.ticket).read(), pattern(BIG, 1))

    weight = produced(2)
    shared = here.engine.share([weight], stream=stream)
    assert_same(reader.fetch(shared.ticket)[0], pattern(BIG, 2))
    with shared.update(stream=stream):
        weight.store_later(pattern(BIG, 3), stream)
    into = reader.fetch(shared.ticket, into=[produced(4)], stream=stream)
    with driver.on(0):
        driver.synchronize(stream)
    assert_same(into[0], pattern(BIG, 3))


def test_files_and_channels_wait(here, produced, stream, tmp_path):
    with here.engine.open_file(tmp_path / "data", "w") as file:
        file.write(produced(1), stream=stream)
        assert_same(file.read(), pattern(BIG, 1))
    listener = here.engine.listen_blocking()
    with here.engine.connect_blocking(listener.address) as channel, listener.accept() as other:
        sending = channel.start_send(produced(2), stream=stream)
        other.recv(dst := marked(BIG))
        sending.wait()
    assert_same(dst, pattern(BIG, 2))


def test_starting_does_not_wait_and_writes_keep_their_order(
    remote, owner, produced, stream, double
):
    with double.holding(stream):
        first = remote.start_write(produced(1), stream=stream)
        second = remote.start_write(pattern(SMALL, 2))
        notice = remote.start_notify(b"both have landed")
        assert_same(remote.read(marked(BIG)), pattern(BIG))
        assert not (first.done() or second.done() or notice.done())
    notice.wait()
    expected = pattern(BIG, 1)
    expected[:SMALL] = pattern(SMALL, 2)
    assert_same(owner.contents(), expected)


def test_a_transfer_behind_a_stuck_stream_can_be_given_up(
    here, remote, owner, produced, stream, double
):
    src, events = produced(1), double.count("live events")
    with double.holding(stream):
        with pytest.raises(ferry.TransferTimeoutError, match="on its stream"):
            remote.write(src, stream=stream, timeout=BRIEF)
        cancelled = remote.start_write(src, stream=stream)
        behind = remote.start_write(pattern(BIG, 2))
        assert cancelled.cancel()
        behind.wait()
        closed = remote.start_read(src, stream=stream)
        here.engine.close()
        with pytest.raises(ferry.TransferCancelledError):
            closed.wait(0)
    assert double.count("live events") == events
    owner.expect_pattern(seed=2)


def test_ctrl_c_ends_the_wait_for_a_stream(owner, double):
    def interrupted(site):
        array = site.filled(SMALL)
        main = threading.get_ident()
        with driver_of(site.case.name).holding():
            array.store_later(0)
            threading.Timer(BRIEF, signal.pthread_kill, (main, signal.SIGINT)).start()
            try:
                site.engine.register(array)
            except KeyboardInterrupt:
                return True
        return False

    assert owner.call(interrupted)


@pytest.mark.parametrize("kind", ["cuda"])
def test_no_call_of_ours_could_spoil_the_capture_of_a_graph(here, remote, double):
    array, before = here.blank(BIG), double.count("calls that spoil a capture")
    remote.start_write(array).wait()
    remote.read([here.engine.empty(SMALL, "u1", device="cuda"), marked(SMALL)])
    assert double.count("calls that spoil a capture") == before
    with double.on(0):
        double.synchronize()  # The thread has its own mode back.
    assert double.count("calls that spoil a capture") == before + 1


def test_a_stream_is_checked_for_device_memory_only(here, remote, double):
    with pytest.raises(TypeError, match="stream"):
        remote.read(here.blank(SMALL), stream="default")
    with pytest.raises(
        ferry.UnavailableError, match=f"{double.soname}'s .*(Record|Stream).* failed"
    ):
        remote.read(here.blank(SMALL), stream=0xBAD0)
    assert_same(remote.read(marked(SMALL), stream="default"), pattern(SMALL))


@pytest.fixture
def channels(here):
    listener = here.engine.listen_blocking()
    with here.engine.connect_blocking(listener.address) as channel, listener.accept() as other:
        yield channel, other


@pytest.mark.parametrize("nbytes", [SMALL, BIG])
def test_sends_wait_in_the_background_and_keep_their_order(
    channels, produced, stream, double, nbytes
):
    channel, other = channels
    with double.holding(stream):
        first = channel.start_send(produced(1, nbytes), stream=stream)
        second = channel.start_send(pattern(nbytes, 2))
        with pytest.raises(ferry.TransferTimeoutError):
            other.recv(marked(nbytes), timeout=BRIEF)
        assert not (first.done() or second.done())
    for seed in (1, 2):
        other.recv(dst := marked(nbytes))
        assert_same(dst, pattern(nbytes, seed))
    first.wait()
    second.wait()


def test_a_send_that_waits_for_its_stream_holds_up_no_other_tag(channels, produced, stream, double):
    channel, other = channels
    with double.holding(stream):
        waiting = channel.start_send(produced(1, SMALL), tag="data", stream=stream)
        channel.send(pattern(SMALL, 2), tag="control")
        other.recv(dst := marked(SMALL), tag="control")
        assert_same(dst, pattern(SMALL, 2))
        assert not waiting.done()
    other.recv(dst, tag="data")
    assert_same(dst, pattern(SMALL, 1))
    waiting.wait()


def test_a_write_behind_one_that_waits_for_its_stream_says_so(remote, produced, stream, double):
    with double.holding(stream):
        first = remote.start_write(produced(1), stream=stream)
        with pytest.raises(ferry.TransferTimeoutError, match=r"an earlier write .* its stream"):
            remote.write(pattern(SMALL, 2), timeout=BRIEF)
    first.wait()


@pytest.mark.parametrize("nbytes", [SMALL, BIG])
def test_receives_wait_in_the_background_and_keep_their_order(
    channels, produced, stream, double, nbytes
):
    channel, other = channels
    with double.holding(stream):
        first = other.start_recv(dst := produced(9, nbytes), stream=stream)
        sends = [channel.start_send(pattern(nbytes, seed)) for seed in (1, 2)]
        other.recv(second := marked(nbytes))
        assert not first.done()
    for pending in (first, *sends):
        pending.wait()
    assert_same(dst, pattern(nbytes, 1))
    assert_same(second, pattern(nbytes, 2))


@pytest.mark.parametrize("nbytes", [SMALL, BIG])
def test_a_message_behind_a_stuck_stream_can_be_given_up(
    channels, produced, stream, double, nbytes
):
    channel, other = channels
    array, events = produced(9, nbytes), double.count("live events")
    with double.holding(stream):
        with pytest.raises(ferry.TransferTimeoutError, match="on its stream"):
            channel.send(array, stream=stream, timeout=BRIEF)
        cancelled = channel.start_send(array, stream=stream)
        behind = channel.start_send(pattern(nbytes, 1))
        assert cancelled.cancel()
        with pytest.raises(ferry.TransferTimeoutError, match="on its stream"):
            other.recv(array, stream=stream, timeout=BRIEF)
        other.recv(dst := marked(nbytes))
        behind.wait()
        assert_same(dst, pattern(nbytes, 1))

        closed = other.start_recv(array, stream=stream)
        channel.send(b"it is matched")
        channel.send(b"before this", tag=1)
        other.recv(bytearray(16), tag=1)
        other.close()
        with pytest.raises(ferry.TransferCancelledError):
            closed.wait(PATIENCE)
        eventually(lambda: double.count("live events") == events)


def test_files_wait_in_the_background_and_keep_their_order(
    here, produced, stream, double, tmp_path
):
    with here.engine.open_file(tmp_path / "data", "w") as file:
        file.write(pattern(2 * BIG))
        with double.holding(stream):
            first = file.start_write(produced(1), stream=stream)
            second = file.start_write(pattern(SMALL, 2))
            reading = file.start_read(dst := produced(9), BIG, stream=stream)
            cancelled = file.start_write(produced(3), BIG, stream=stream)
            assert cancelled.cancel()
            with pytest.raises(ferry.TransferTimeoutError, match="on its stream"):
                file.read(produced(9), stream=stream, timeout=BRIEF)
            assert not (first.done() or second.done() or reading.done())
        second.wait()
        reading.wait()
        expected = np.concatenate([pattern(SMALL, 2), pattern(BIG, 1)[SMALL:]])
        assert_same(file.read(marked(BIG)), expected)
        assert_same(dst, pattern(2 * BIG)[BIG:])


@pytest.mark.parametrize("kind", ["cuda"])
@pytest.mark.parametrize("verb", ["read", "fetch", "recv_tree", "recv_many"])
def test_a_new_array_also_waits_for_the_stream_that_allocated_it(
    here, remote, channels, produced, stream, double, monkeypatch, verb
):
    """torch hands out a freed block while work on the current stream may still write to it."""
    channel, other = channels
    with double.on(0):
        side = double.new_stream()
    recycled = produced(9)
    recycled.stream = stream
    monkeypatch.setattr(arrays, "_wrap", lambda spec, array: recycled)
    if verb == "read":
        remote.read(stream=side)
    elif verb == "fetch":
        shared = here.engine.share([here.filled(BIG)])
        here.engine.fetch(shared.ticket, stream=side)
    else:
        send = channel.send_tree if verb == "recv_tree" else channel.send_many
        sender = threading.Thread(target=send, args=([here.filled(BIG)],))
        sender.start()
        getattr(other, verb)(stream=side)
        sender.join()
    with double.on(0):
        double.synchronize(stream)
    assert_same(recycled, pattern(BIG))


@pytest.mark.parametrize("kind", ["cuda"])
def test_a_queued_collective_waits_for_earlier_kernels_only(spawn, double):
    def reduce(site):
        import torch.distributed as dist

        from tensorferry.integrations.torch._backend import Backend
        from tensorferry.integrations.torch._options import Options

        store, driver, values = dist.HashStore(), driver_of("cuda"), np.arange(9.0)
        with ThreadPoolExecutor(2) as threads:
            ranks = list(threads.map(lambda rank: Backend(store, rank, 2, PATIENCE), range(2)))
        with driver.on(0):
            stream = driver.new_stream()
        gradient, later = Array.of("cuda", values, stream=stream), site.blank(SMALL)
        gradient.stream = stream
        for backend, own in zip(ranks, [gradient, values.copy()], strict=True):
            # Rank 0's first call cannot end before rank 1 comes, so its second stays queued.
            backend.allreduce_coalesced(Options(), [np.ones(1)])
            work = backend.allreduce_coalesced(Options(), [own])
            if own is gradient:
                first = work
                with driver.on(0):
                    driver.synchronize(stream)
                driver.hold(stream)
                later.store_later(0, stream)
        first.wait(timedelta(seconds=PROMPT))
        driver.hold(stream, False)
        assert_same(gradient, 2 * values)

    spawn(fresh=True).call(reduce)


@pytest.mark.parametrize("kind", ["cuda"])
def test_a_transfer_on_a_capturing_stream_is_refused_and_spares_the_capture(here, remote, double):
    dst = here.blank(SMALL)
    with double.on(0):
        double.synchronize()
        stream = double.new_stream()
        double.call("cuStreamBeginCapture_v2", ctypes.c_void_p(stream), 0)
        with pytest.raises(ferry.InvalidArgumentError, match="captured in a CUDA graph"):
            remote.read(dst, stream=stream)
        double.call("cuStreamEndCapture", ctypes.c_void_p(stream), ctypes.byref(ctypes.c_void_p()))
    here.expect(remote.read(dst, stream=stream), pattern(SMALL))
