"""Two hosts, played by two network namespaces joined by a veth pair."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence

# Ranges reserved for documentation; they exist only inside these namespaces.
IPV4 = ("192.0.2.1", "192.0.2.2")
SECOND_IPV4 = ("198.51.100.1", "198.51.100.2")
IPV6 = ("2001:db8::1", "2001:db8::2")


class NoNamespacesError(Exception):
    pass


def ip(*args: str) -> None:
    subprocess.run(["ip", *args], check=True, capture_output=True, text=True)


def launcher(host: str) -> list[str]:
    return ["ip", "netns", "exec", host]


def limit(host: str, link: str, rate: str) -> None:
    """Set the speed at which a host sends on a link, as ``tc`` writes it: "200mbit"."""
    shaper = ["tbf", "rate", rate, "burst", "128kb", "latency", "20ms"]
    command = ["tc", "-n", host, "qdisc", "replace", "dev", link, "root", *shaper]
    subprocess.run(command, check=True, capture_output=True, text=True)


def add_second_link(names: Sequence[str]) -> None:
    """Each of the two hosts calls it "wire2"."""
    peer = ("peer", "name", "wire2", "netns", names[1])
    ip("-n", names[0], "link", "add", "name", "wire2", "type", "veth", *peer)
    for name, address in zip(names, SECOND_IPV4, strict=True):
        ip("-n", name, "address", "add", f"{address}/24", "dev", "wire2")
        ip("-n", name, "link", "set", "wire2", "up")


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    """Gives their names. Each calls its end of the pair "wire"."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        raise NoNamespacesError("network namespaces need root and iproute2")
    names = [f"tensorferry-{os.getpid()}-{side}" for side in ("owner", "reader")]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
            peer = ("peer", "name", "wire", "netns", names[1])
            ip("-n", names[0], "link", "add", "name", "wire", "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            cause = error.stderr.strip()
            raise NoNamespacesError(f"cannot make network namespaces here: {cause}") from None
        for name, v4, v6 in zip(names, IPV4, IPV6, strict=True):
            ip("-n", name, "address", "add", f"{v4}/24", "dev", "wire")
            ip("-n", name, "address", "add", f"{v6}/64", "dev", "wire", "nodad")
            ip("-n", name, "link", "set", "lo", "up")
            ip("-n", name, "link", "set", "wire", "up")
        yield names
