"""Which way a request takes, and what it says where the fastest is closed."""

import errno
import fcntl
import os

import pytest

import tensorferry as ferry
from tests.storage.faults import evict, refuse
from tests.support import BIG, MiB, assert_same, marked, pattern


def read_evicted(site, path, direct=None):
    evict(path)
    with site.engine.open_file(path, direct=direct) as file:
        assert_same(file.read(), pattern(BIG))
        return file.transport, file.passed_over


def test_a_large_read_uses_the_cache_only_if_the_data_is_there(real_disk, here, path):
    with here.engine.open_file(path) as file:
        assert file.transport is None
        transfer = file.start_read()
        assert_same(transfer.wait(), pattern(BIG))
        assert transfer.passed_over == {}
        assert transfer.transport == file.transport == "cached+threads"
    assert read_evicted(here, path) == ("direct+io_uring", {})


def test_small_requests_are_made_by_the_caller(engine, path):
    with engine.open_file(path, "r+") as file:
        file.write(b"abc")
        assert file.transport == "cached+inline"
        assert file.read(bytearray(3)) == b"abc"
        assert file.transport == "cached+inline"


def test_a_large_write_bypasses_the_cache(real_disk, engine, path):
    with engine.open_file(path, "w") as file:
        file.write(pattern(32 * MiB + 1), 1)
        assert (file.transport, file.nbytes) == ("direct+io_uring", 32 * MiB + 2)
        assert_same(file.read(offset=1), pattern(32 * MiB + 1))


def test_a_descriptor_with_o_direct_bypasses_the_cache(real_disk, path):
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb") as plain:
        file = ferry.File(plain.fileno(), str(path))
    with file:
        assert_same(file.read(), pattern(BIG))
        assert file.transport == "direct+io_uring"


def test_the_choice_can_be_fixed(real_disk, here, path):
    transport, passed_over = read_evicted(here, path, direct=False)
    assert transport.startswith("cached+") and "direct=False" in passed_over["direct"]
    with here.engine.open_file(path, direct=True) as file:
        file.read(marked(10), 1)
        assert file.transport == "direct+inline"


@pytest.mark.parametrize("call", ["io_uring_setup", "io_uring_enter"])
def test_threads_take_over_where_io_uring_is_forbidden(real_disk, spawn, path, call):
    child = spawn(fresh=True)
    child.call(lambda site: refuse(call, errno.EPERM))
    transport, passed_over = child.call(read_evicted, path)
    assert transport == "direct+threads"
    assert call in passed_over["io_uring"] and "seccomp" in passed_over["io_uring"]


def test_a_file_system_that_refuses_the_flag(mounted):
    child, folder = mounted("ramfs")
    path = folder / "data"
    child.call(lambda site: pattern(BIG).tofile(path))
    with pytest.raises(ferry.UnavailableError, match="refuses O_DIRECT"):
        child.call(lambda site: site.engine.open_file(path, "w", direct=True))
    transport, passed_over = child.call(read_evicted, path)
    assert transport.startswith("cached+") and "direct" in passed_over


def test_a_file_system_that_takes_the_flag_and_refuses_the_read(real_disk, spawn, path):
    def read(site, direct):
        refuse("io_uring_setup", errno.EPERM)
        with site.engine.open_file(path, direct=direct) as file:
            assert "direct" not in file.passed_over
            for fd in range(3, 64):
                is_ours = os.path.realpath(f"/proc/self/fd/{fd}") == str(path)
                if is_ours and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
                    refuse("preadv", errno.EINVAL, fd)
            evict(path)
            assert_same(file.read(offset=1), pattern(BIG)[1:])
            return file.transport, file.passed_over["direct"]

    transport, reason = spawn(fresh=True).call(read, None)
    assert transport == "cached+threads" and "refused direct I/O" in reason
    with pytest.raises(ferry.UnavailableError, match="refused direct I/O"):
        spawn(fresh=True).call(read, True)


def test_an_unprivileged_user_gets_the_same_choice(real_disk, spawn, path, become_nobody):
    def read_twice(site):
        cold, _ = read_evicted(site, path.name)
        with open(path.name, "rb") as plain, site.engine.open_file(path.name) as file:
            plain.read()
            file.read()
            return cold, file.transport

    path.parent.chmod(0o755)
    child = spawn(fresh=True)
    child.call(read_evicted, path)  # Another user may be unable to import what this needs.
    child.call(lambda site: os.chdir(path.parent))
    child.call(become_nobody)
    # Often, because this user's look at the cache races with the disk.
    for _ in range(50):
        cold, warm = child.call(read_twice)
        assert cold == "direct+io_uring" and warm.startswith("cached+")
    with pytest.raises(ferry.AccessDeniedError, match="data failed: Permission denied"):
        child.call(lambda site: site.engine.open_file(path.name, "w"))
