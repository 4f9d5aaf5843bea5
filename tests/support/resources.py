"""What the calling process holds, as the kernel and malloc count it."""

import contextlib
import ctypes
import gc
import os
import time
from dataclasses import dataclass
from pathlib import Path

# A sanitizer's allocator holds freed memory back, so memory cannot be flat under one.
SANITIZED = os.environ.get("TENSORFERRY_SANITIZED") == "1"


@dataclass(frozen=True)
class Usage:
    descriptors: int
    threads: int
    shared_mappings: int
    private_bytes: int


def descriptors():
    """What each open descriptor refers to."""
    targets = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/self/fd/{name}"))
    # The doubles of device drivers keep their memory in files.
    return [target for target in targets if not target.startswith("/memfd:double")]


def shared_mappings():
    """The lines of the memory map that describe shared memory."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if line.split()[1].endswith("s")]


def threads_of_devices():
    """Those that still give back device memory, which may outlast an engine for a moment."""
    names = []
    for comm in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(comm.read_text().strip())
    return [name for name in names if name in ("ferry-device", "ferry-exports", "ferry-staging")]


def lasting_segments():
    """The System V segments that this process has made and not marked for removal."""
    marked = 0o1000
    rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    return [row for row in rows if int(row[4]) == os.getpid() and not int(row[2], 8) & marked]


def status_bytes(field):
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith(f"{field}:"):
            return int(line.split()[1]) * 1024
    raise KeyError(field)


class HeapCounts(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_bytes():
    """What malloc has handed out, which is far steadier than what it keeps."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapCounts
    counts = mallinfo().counts
    return counts[4] + counts[7]  # In mappings of its own, and in arenas.


def usage():
    gc.collect()
    return Usage(
        descriptors=len(descriptors()),
        threads=len(os.listdir("/proc/self/task")),
        shared_mappings=len(shared_mappings()),
        private_bytes=status_bytes("RssAnon"),
    )


def listening_ports():
    ours = set(descriptors())
    ports = []
    for table in Path("/proc/self/net").glob("tcp*"):
        for row in table.read_text().splitlines()[1:]:
            fields = row.split()
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in ours:
                ports.append(int(fields[1].rpartition(":")[2], 16))
    return ports


def cpu_share(wait):
    """The share of one core that all threads together use while `wait()` runs."""
    cpu, wall = time.process_time(), time.monotonic()
    wait()
    return (time.process_time() - cpu) / (time.monotonic() - wall)


def idle_cpu_share(seconds):
    """The least of up to three tries, since polling shows in all and a stray burst in one."""
    shares = []
    while len(shares) < 3 and min(shares, default=1) >= 0.005:
        shares.append(cpu_share(lambda: time.sleep(seconds)))
    return min(shares)
