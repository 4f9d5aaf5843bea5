"""Real obstacles for file I/O, put up with the kernel's own means. Children import this."""

import ctypes
import fcntl
import mmap
import os
import platform
import select
import struct
import subprocess

import numpy as np

from tests.support import PATIENCE

_libc = ctypes.CDLL(None, use_errno=True)
_CALLS = {
    "x86_64": {"ioctl": 16, "preadv": 295, "pwritev": 296, "fsync": 74, "userfaultfd": 323},
    "aarch64": {"ioctl": 29, "preadv": 69, "pwritev": 70, "fsync": 82, "userfaultfd": 282},
}.get(platform.machine(), {}) | {"io_uring_setup": 425, "io_uring_enter": 426}
_CALLS["renameat"] = {"x86_64": 264, "aarch64": 38}.get(platform.machine())


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def refuse(call, number, fd=None):
    """Make a system call fail with that errno, in this thread and those that it starts.

    This is a seccomp filter, as Docker's is, and lasts for the life of the process.
    """
    load, skip_unless_equal, give = 0x20, 0x15, 0x06
    on_fd = [] if fd is None else [(load, 0, 0, 16), (skip_unless_equal, 0, 1, fd)]
    steps = [
        (load, 0, 0, 0),
        (skip_unless_equal, 0, len(on_fd) + 1, _CALLS[call]),
        *on_fd,
        (give, 0, 0, 0x0005_0000 | number),
        (give, 0, 0, 0x7FFF_0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    no_new_privileges, set_seccomp, as_filter = 38, 22, 2
    if _libc.prctl(no_new_privileges, 1, 0, 0, 0) or _libc.prctl(set_seccomp, as_filter, program):
        raise OSError(ctypes.get_errno(), "seccomp")


def mount(kind, folder, options="defaults"):
    """Only for a child in a mount namespace of its own."""
    subprocess.run(["mount", "-t", kind, "-o", options, kind, folder], check=True)


class Stall:
    """An array whose first touch blocks until `release`, so I/O on it hangs as on a stuck disk."""

    def __init__(self, nbytes):
        self._fd = _libc.syscall(_CALLS["userfaultfd"], os.O_CLOEXEC | os.O_NONBLOCK)
        if self._fd < 0:
            raise PermissionError(os.strerror(ctypes.get_errno()))
        self.array = np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), np.uint8)
        self.address = self.array.ctypes.data
        handshake, register, missing_pages = 0xC018AA3F, 0xC020AA00, 1
        fcntl.ioctl(self._fd, handshake, struct.pack("3Q", 0xAA, 0, 0))
        fcntl.ioctl(self._fd, register, struct.pack("4Q", self.address, nbytes, missing_pages, 0))

    def wait_until_hit(self):
        assert select.select([self._fd], [], [], PATIENCE)[0], "nothing touched the memory"

    def release(self):
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)
