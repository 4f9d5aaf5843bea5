"""Hosts on one switch, played by network namespaces, each behind a link of its own."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness.hosts import limit


def _run(*command: str) -> None:
    subprocess.run(command, check=True, capture_output=True, text=True)


class Host(NamedTuple):
    namespace: str
    ip: str
    switch: str
    port: str  # The switch's end of the link.

    @property
    def launcher(self) -> list[str]:
        return ["ip", "netns", "exec", self.namespace]

    def limit(self, sending: str, receiving: str) -> None:
        """Set the speeds of its link, as ``tc`` writes them: "200mbit"."""
        limit(self.namespace, "wire", sending)
        limit(self.switch, self.port, receiving)


@contextlib.contextmanager
def switched_hosts(count: int, rate: str | None = None) -> Iterator[list[Host]]:
    """Needs root. The addresses are reserved for documentation, and exist only in here."""
    switch = f"tensorferry-{os.getpid()}-switch"
    hosts = [
        Host(f"tensorferry-{os.getpid()}-{n}", f"192.0.2.{n + 1}", switch, f"port{n}")
        for n in range(count)
    ]
    with contextlib.ExitStack() as cleanup:
        for namespace in [switch, *(host.namespace for host in hosts)]:
            _run("ip", "netns", "add", namespace)
            cleanup.callback(_run, "ip", "netns", "delete", namespace)
        _run("ip", "-n", switch, "link", "add", "name", "switch", "up", "type", "bridge")
        for host in hosts:
            peer = ["peer", "name", "wire", "netns", host.namespace]
            _run("ip", "-n", switch, "link", "add", "name", host.port, "type", "veth", *peer)
            _run("ip", "-n", switch, "link", "set", host.port, "master", "switch", "up")
            _run("ip", "-n", host.namespace, "address", "add", f"{host.ip}/24", "dev", "wire")
            for link in "lo", "wire":
                _run("ip", "-n", host.namespace, "link", "set", link, "up")
            if rate:
                host.limit(rate, rate)
        yield hosts
