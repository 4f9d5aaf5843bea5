"""What a benchmark needs to know about the machine that it runs on."""

import fcntl
import os
import platform
import socket
import struct
from pathlib import Path

_SIOCGIFFLAGS = 0x8913
_IFF_UP = 0x1
_IFF_LOOPBACK = 0x8
_IFREQ = struct.Struct("16sH22x")


def describe() -> str:
    cores = len(os.sched_getaffinity(0))
    return (
        f"{_processor()}, {cores} cores, Linux {platform.release()}, "
        f"Python {platform.python_version()}"
    )


def outside_interfaces() -> list[str]:
    """The interfaces of this network namespace that are up, other than loopback."""
    # Asked through a socket: /sys/class/net shows the namespace that mounted it, not ours.
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return [
            name
            for _, name in socket.if_nameindex()
            if _flags(probe, name) & (_IFF_UP | _IFF_LOOPBACK) == _IFF_UP
        ]


def _flags(probe: socket.socket, interface: str) -> int:
    reply = fcntl.ioctl(probe, _SIOCGIFFLAGS, _IFREQ.pack(interface.encode(), 0))
    return int(_IFREQ.unpack(reply)[1])


def _processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
