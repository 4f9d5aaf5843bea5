"""The promises of a transfer, when the disk is slow, full or failing and the process is unruly."""

import contextlib
import errno
import functools
import os
import signal
import threading
import time

import numpy as np
import pytest

import tensorferry as ferry
from tests.storage.faults import evict, refuse
from tests.support import (
    BIG,
    BRIEF,
    MARK,
    SANITIZED,
    MiB,
    assert_marked,
    assert_same,
    eventually,
    idle_cpu_share,
    in_threads,
    marked,
    pattern,
    settle,
    usage,
)

LONG = 64 * MiB


@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_an_ended_read_never_touches_its_buffer_again(file, path, stall, ending):
    os.truncate(path, LONG)
    stuck = stall(LONG)
    transfer = file.start_read(stuck.array)
    stuck.wait_until_hit()
    with pytest.raises(ferry.TransferTimeoutError, match="still running"):
        transfer.wait(0.01)
    ender = threading.Thread(target=transfer.cancel if ending == "cancel" else file.close)
    ender.start()
    settle()
    assert ender.is_alive() and not transfer.done()  # A chunk is in flight.
    stuck.release()
    ender.join()
    stuck.array[::4096] = MARK
    with pytest.raises(ferry.TransferCancelledError, match=r"read from .*data"):
        transfer.wait()
    file.close()
    assert_marked(stuck.array[::4096])


def test_no_write_overtakes_an_earlier_one_past_a_cancelled_one(engine, path, stall):
    with engine.open_file(path, "r+", direct=False) as file:
        stuck = stall(4 * MiB)
        first = file.start_write(stuck.array)
        stuck.wait_until_hit()
        assert file.start_write(pattern(MiB, 1), MiB).cancel()
        last = file.start_write(pattern(9, 2), MiB + 1)
        settle()
        assert not last.done()
        stuck.release()
        first.wait(), last.wait()
        assert file.read(bytearray(11), MiB) == b"\0" + pattern(9, 2).tobytes() + b"\0"


def test_a_disk_that_makes_no_progress_times_out(engine, path, stall):
    with engine.open_file(path) as file:
        stuck = stall(4 * MiB)
        transfer = file.start_read(stuck.array, timeout=0.05)
        stuck.wait_until_hit()
        time.sleep(4 * BRIEF)
        stuck.release()
        with pytest.raises(ferry.TransferTimeoutError, match="no progress"):
            transfer.wait()
        assert_same(file.read(), pattern(BIG))


def test_ctrl_c_ends_a_long_write(spawn, path):
    def write(site):
        # 64 GiB of slow work, in one byte of memory.
        os.truncate(path, 0)
        with site.engine.open_file(path, "r+", direct=False) as file:
            endless = np.broadcast_to(np.zeros(1, np.uint8), (1 << 36,))
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                file.write(endless)
            except KeyboardInterrupt:
                size = file.nbytes
                settle()
                return size, file.nbytes

    size, later = spawn(fresh=True).call(write)
    assert size == later < 1 << 36


def test_a_file_that_shrinks_during_a_read_is_an_error(engine, path, stall):
    os.truncate(path, LONG)
    with engine.open_file(path, direct=False) as file:
        stuck = stall(LONG)
        transfer = file.start_read(stuck.array)
        stuck.wait_until_hit()
        shrinker = threading.Thread(target=os.truncate, args=(path, MiB))
        shrinker.start()
        shrinker.join(1)
        stuck.release()
        with pytest.raises(ferry.OutOfRangeError, match="shrank"):
            transfer.wait()


def test_a_full_disk_is_named(mounted):
    def fill(site):
        with site.engine.open_file(folder / "data", "w") as file:
            file.write(pattern(BIG))

    child, folder = mounted("tmpfs", "size=1m")
    with pytest.raises(ferry.FileError, match=r"write to .*data failed: No space") as caught:
        child.call(fill)
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize(("call", "verb"), [("preadv", "read"), ("fsync", "sync")])
def test_a_failing_disk_is_named(spawn, path, call, verb):
    def use(site):
        refuse(call, errno.EIO)
        getattr(site.engine.open_file(path, "r+", direct=False), verb)()

    with pytest.raises(ferry.FileError, match=f"{verb} .*data failed: Input/output") as caught:
        spawn(fresh=True).call(use)
    assert caught.value.errno == errno.EIO


def test_a_dropped_write_still_lands(engine, path):
    engine.open_file(path, "w").start_write(pattern(BIG, 1))
    with engine.open_file(path) as file:
        eventually(lambda: file.nbytes == BIG and np.array_equal(file.read(), pattern(BIG, 1)))


def test_a_forked_child_cannot_use_an_inherited_file_but_can_open_one(spawn, path):
    def fork(site):
        evict(path)
        file = site.engine.open_file(path)
        transfer = file.start_read()
        if SANITIZED:  # Its allocator can be forked with a lock held.
            transfer.wait()
            settle()
        if (pid := os.fork()) == 0:
            status = 1
            try:
                file.read(marked(1))
            except ferry.ClosedError:
                file.close()
                with ferry.Engine() as engine:
                    status = int(not np.array_equal(engine.open_file(path).read(), pattern(BIG)))
            finally:
                os._exit(status)
        assert_same(transfer.wait(), pattern(BIG))
        return os.waitpid(pid, 0)[1]

    assert spawn(fresh=True).call(fork) == 0


def test_the_interpreter_exits_with_transfers_pending(spawn, path):
    def leave(site):
        evict(path)
        site.file = site.engine.open_file(path, "r+")
        site.pending = [site.file.start_read() for _ in range(20)] + [site.file.start_sync()]

    child = spawn(fresh=True)
    child.call(leave)
    assert (child.exit(), child.stderr()) == (0, "")


def test_an_open_file_idles_and_a_closed_one_leaves_nothing(spawn, path):
    def use(site):
        before = usage()
        for _ in range(10):
            evict(path)
            site.engine.open_file(path).start_read().wait()
        with site.engine.open_file(path) as file:
            file.read()
            idle = idle_cpu_share(0.5)
        return before, usage(), idle

    before, after, idle = spawn(fresh=True).call(use)
    assert (after.descriptors, after.threads) == (before.descriptors, before.threads)
    assert after.shared_mappings == before.shared_mappings
    assert idle < 0.01


def test_closing_races_with_every_verb(real_disk, engine, path):
    def work(index, file):
        if index == 0:
            time.sleep(0.01)
            return file.close()
        buffer = pattern(MiB + index)  # What is written is what was there.
        with contextlib.suppress(ferry.ClosedError, ferry.TransferCancelledError):
            while True:
                file.start_write(buffer).cancel()
                file.start_read(marked(BIG)).cancel()
                file.write(buffer)
                assert_same(file.read(marked(MiB), index), pattern(MiB + index)[index:])

    for direct in [None, True] * 5:
        evict(path)
        in_threads(4, functools.partial(work, file=engine.open_file(path, "r+", direct)))
    assert_same(np.fromfile(path, np.uint8), pattern(BIG))
