"""Puts the page cache and the free memory in a known state before a sample."""

import mmap
import os

import numpy as np

HUGE_PAGES = "glibc.malloc.hugetlb=1"


def tuned(tunables: str) -> dict[str, str]:
    """The environment for a peer's process."""
    return {**os.environ, "GLIBC_TUNABLES": tunables}


def evict(path: str) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache(path: str) -> None:
    scratch = bytearray(1 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(scratch):
            pass


def refresh_memory(nbytes: int) -> None:
    """A virtual machine may hand idle memory back to its host, which slows the next first touch."""
    with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1
