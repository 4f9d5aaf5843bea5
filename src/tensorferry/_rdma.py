"""Finding RDMA devices through libibverbs, which is optional and loaded on first use."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from tensorferry import _native
from tensorferry._errors import InvalidArgumentError, UnavailableError


class Port(NamedTuple):
    name: str  # Such as "mlx5_0:1".
    kind: str
    gid: str
    gid_index: int
    active: bool


def ports(wanted: str = "") -> tuple[list[Port], dict[str, str]]:
    """Those that a connection would use, and why it would not use each of the others."""
    usable, unusable = _native.rdma_ports(wanted)
    return [Port(*row) for row in usable], unusable


def devices() -> list[str]:
    """The active ports that an engine would use by default. There are none without libibverbs."""
    try:
        return [port.name for port in ports(choose_devices(None))[0] if port.active]
    except UnavailableError:
        return []


def choose_devices(names: Iterable[str] | None) -> str:
    """Return them with commas between, which is empty for all."""
    origin = "rdma_devices"
    if names is None:
        origin = "TENSORFERRY_RDMA_DEVICES"
        names = os.environ.get(origin, "")
    wanted = names.replace(",", " ").split() if isinstance(names, str) else list(names)
    if not wanted and origin == "rdma_devices":
        raise InvalidArgumentError("rdma_devices is empty: name one or more, or pass None for all")
    for name in wanted:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+(:\d+)?", name):
            raise InvalidArgumentError(
                f"{origin} has {name!r}, which is not a name such as 'mlx5_0' or 'mlx5_0:1'"
            )
    return ",".join(wanted)


def choose_traffic_class() -> int:
    text = os.environ.get("TENSORFERRY_RDMA_TRAFFIC_CLASS", "").strip() or "0"
    if not text.isdecimal() or int(text) > 255:
        raise InvalidArgumentError(
            f"TENSORFERRY_RDMA_TRAFFIC_CLASS is {text!r}, but must be a number from 0 to 255"
        )
    return int(text)


def prepare_for(transports: tuple[str, ...], wanted: str) -> None:
    if transports == ("rdma",):  # An engine with other transports can fall back on them.
        _native.require_rdma_port(wanted)
