"""This host's address on one of its network interfaces."""

import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

_SIOCGIFADDR = 0x8915
_PREFERRED = ("ib", "eth", "en")


def get_address(ifname: str | None = None, use_ipv6: bool = False) -> str:
    """The address on ``ifname``, which defaults to ``UCXPY_IFNAME``.

    With neither, it is that of the first InfiniBand or Ethernet interface, or else of any other,
    with loopback last.
    """
    ifname = ifname or os.environ.get("UCXPY_IFNAME")
    names = [ifname] if ifname else sorted((name for _, name in socket.if_nameindex()), key=_rank)
    for name in names:
        if address := _ipv6_of(name) if use_ipv6 else _ipv4_of(name):
            return address
    raise OSError(f"no IPv{6 if use_ipv6 else 4} address was found on {', '.join(names)}")


def _rank(name: str) -> tuple[bool, int, str]:
    ranks = [rank for rank, prefix in enumerate(_PREFERRED) if name.startswith(prefix)]
    return name == "lo", min(ranks, default=len(_PREFERRED)), name


def _ipv4_of(name: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()[:15]))
        except OSError:
            return None
    return socket.inet_ntoa(reply[20:24])


def _ipv6_of(name: str) -> str | None:
    table = Path("/proc/net/if_inet6")
    rows = [line.split() for line in table.read_text().splitlines()] if table.exists() else []
    found = [ipaddress.IPv6Address(int(row[0], 16)) for row in rows if row[-1] == name]
    if not found:
        return None
    best = min(found, key=lambda address: address.is_link_local)
    return f"{best}%{name}" if best.is_link_local else str(best)
