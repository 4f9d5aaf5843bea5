"""Reading, printing and resolving ``host:port``."""

import ipaddress
import os
import queue
import re
import socket
import threading
from pathlib import Path
from typing import NamedTuple, Self

from tensorferry._errors import InvalidArgumentError, PeerLostError, TransferTimeoutError

MAX_ADDRESSES = 16

_FORM = re.compile(
    r"(?:\[(?P<v6>[0-9A-Fa-f:.]{2,45}(?:%[\w.-]{1,15})?)\]|(?P<host>[\w.-]{1,253}))"
    r"(?::(?P<port>\d{1,5}))?",
    re.ASCII,
)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int | None = None) -> Self:
        if not isinstance(text, str):
            raise TypeError(f"an address is text such as '127.0.0.1:0', not {type(text).__name__}")
        bare_v6 = default_port is not None and ":" in text and _is_ip(text)
        match = _FORM.fullmatch(f"[{text}]" if bare_v6 else text)
        port = int(match["port"]) if match and match["port"] else default_port
        if not match or port is None or port > 65535 or (match["v6"] and not _is_ip(match["v6"])):
            raise InvalidArgumentError(
                f"{text!r} is not an address: write host:port or [IPv6]:port, up to port 65535"
            )
        return cls(match["v6"] or match["host"], port)

    @property
    def is_ip(self) -> bool:
        return _is_ip(self.host)

    @property
    def is_loopback(self) -> bool:
        return (
            ipaddress.ip_address(self.host).is_loopback if self.is_ip else self.host == "localhost"
        )

    @property
    def is_wildcard(self) -> bool:
        return _is_ip(self.host) and ipaddress.ip_address(self.host).is_unspecified

    def resolve(self, timeout: float) -> list[str]:
        """The host's numeric addresses, IPv4 first so that both ends agree on a name with both."""
        if _is_ip(self.host):
            return [self.host]
        answers: queue.SimpleQueue[list[str] | Exception] = queue.SimpleQueue()
        # The resolver heeds neither timeouts nor Ctrl-C, so it gets a thread of its own.
        threading.Thread(target=_look_up, args=(self.host, answers), daemon=True).start()
        try:
            answer = answers.get(timeout=min(timeout, threading.TIMEOUT_MAX))
        except queue.Empty:
            raise TransferTimeoutError(f"looking up {self.host!r} timed out") from None
        if isinstance(answer, Exception):
            raise PeerLostError(f"looking up {self.host!r} failed: {answer}")
        return answer

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _look_up(host: str, answers: queue.SimpleQueue[list[str] | Exception]) -> None:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        answers.put(error)
    else:
        found.sort(key=lambda entry: entry[0] != socket.AF_INET)
        answers.put(list(dict.fromkeys(str(entry[4][0]) for entry in found)))


def network_id() -> str:
    """Return an id that is the same for processes that share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname().encode().hex() or "unnamed"


def address_towards(ip: str) -> str:
    """This host's address on the route to another."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 9))  # Connecting chooses a route, and sends nothing.
        return str(probe.getsockname()[0])
