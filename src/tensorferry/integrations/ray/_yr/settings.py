"""The environment variables of the "YR" transport."""

import logging
import os
import re
import warnings
from dataclasses import dataclass, field
from typing import Self

from tensorferry._directory import Login, Tls
from tensorferry._engine.address import Address
from tensorferry._errors import InvalidArgumentError, UnavailableError

MODE = "YR_DS_INIT_MODE"
WORKER_PORT = "YR_DS_WORKER_PORT"
METASTORE_PORT = "YR_DS_METASTORE_PORT"
ETCD_ADDRESS = "YR_DS_ETCD_ADDRESS"
WORKER_ARGS = "YR_DS_WORKER_ARGS"
LOGGING_LEVEL = "RAY_ASCEND_LOGGING_LEVEL"
ETCD_CACERT = "TENSORFERRY_ETCD_CACERT"
ETCD_CERT = "TENSORFERRY_ETCD_CERT"
ETCD_KEY = "TENSORFERRY_ETCD_KEY"
ETCD_USER = "TENSORFERRY_ETCD_USER"
ETCD_PASSWORD = "TENSORFERRY_ETCD_PASSWORD"

_POOL_FLAG = re.compile(r"--?shared_memory_size_mb[= ]+(\d+)", re.ASCII)

logger = logging.getLogger("ray_ascend")


@dataclass(frozen=True, slots=True)
class Settings:
    """Raises a ``RuntimeError`` that names the variable, as the original does for the mode."""

    mode: str
    worker_port: int
    metastore_port: int
    etcd: list[Address]
    etcd_tls: Tls | None
    etcd_login: Login | None
    pool_bytes: int | None
    logging_level: int
    given: frozenset[str] = field(compare=False)

    @classmethod
    def from_environment(cls) -> Self:
        names = (MODE, WORKER_PORT, METASTORE_PORT, ETCD_ADDRESS, WORKER_ARGS, LOGGING_LEVEL)
        given = {name: value for name in names if (value := os.environ.get(name, "").strip())}
        mode = given.get(MODE, "metastore").lower()
        if mode not in ("metastore", "etcd"):
            raise UnavailableError(f"{MODE} is {given[MODE]!r}: set it to 'metastore' or 'etcd'")
        if given.pop(idle := METASTORE_PORT if mode == "etcd" else ETCD_ADDRESS, None):
            message = f"{idle} is set, but has no use while {MODE} is {mode!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return cls(
            mode,
            _port(WORKER_PORT, given.get(WORKER_PORT, "31501")),
            _port(METASTORE_PORT, given.get(METASTORE_PORT, "2379")),
            _members(given.get(ETCD_ADDRESS)) if mode == "etcd" else [],
            _tls(given[ETCD_ADDRESS]) if mode == "etcd" else None,
            _login() if mode == "etcd" else None,
            _pool_bytes(given.get(WORKER_ARGS)),
            _level(given.get(LOGGING_LEVEL, "WARNING")),
            frozenset(given),
        )

    @property
    def directory_variable(self) -> str:
        return ETCD_ADDRESS if self.etcd else METASTORE_PORT

    def conflicts_with(self, running: Self) -> list[str]:
        """The variables that are set here to something else than the cluster runs with."""
        differs = {
            MODE: self.mode != running.mode,
            WORKER_PORT: self.worker_port != running.worker_port,
            METASTORE_PORT: self.metastore_port != running.metastore_port or bool(running.etcd),
            ETCD_ADDRESS: set(self.etcd) != set(running.etcd),
            WORKER_ARGS: self.pool_bytes != running.pool_bytes,
        }
        return sorted(name for name in self.given if differs.get(name))


def _port(name: str, text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 1 << 16):
        raise UnavailableError(f"{name} is {text!r}: set it to a port from 1 to 65535")
    return int(text)


def _members(text: str | None) -> list[Address]:
    if text is None:
        raise UnavailableError(f"{MODE} is 'etcd': set {ETCD_ADDRESS} to etcd's host:port")
    try:
        members = [
            re.sub("^https?://", "", member.strip()).rstrip("/") for member in text.split(",")
        ]
        return [Address.parse(member) for member in members]
    except InvalidArgumentError:
        raise UnavailableError(
            f"{ETCD_ADDRESS} is {text!r}: set it to host:port or https://host:port, "
            "or to several with commas between them"
        ) from None


def _tls(members: str) -> Tls | None:
    """Any sign of TLS asks for it at every member, so that none gets the login in the clear."""
    paths = [os.environ.get(name) for name in (ETCD_CACERT, ETCD_CERT, ETCD_KEY)]
    # The workers have other working folders.
    tls = Tls(*(os.path.abspath(path) if path else None for path in paths))
    if tls.key and not tls.certificate:
        raise UnavailableError(f"{ETCD_KEY} is set: set {ETCD_CERT} to its certificate")
    if not any(tls) and "https://" not in members:
        return None
    if "http://" in members:
        raise UnavailableError(
            f"{ETCD_ADDRESS} is {members!r}, but TLS is asked for too: write https:// throughout"
        )
    return tls


def _login() -> Login | None:
    user, password = os.environ.get(ETCD_USER), os.environ.get(ETCD_PASSWORD)
    if user and password:
        return Login(user, password)
    if user or password:
        raise UnavailableError(f"a login to etcd takes both {ETCD_USER} and {ETCD_PASSWORD}")
    return None


def _pool_bytes(arguments: str | None) -> int | None:
    if arguments is None:
        return None
    if not (match := _POOL_FLAG.fullmatch(arguments)):
        raise UnavailableError(
            f"{WORKER_ARGS} is {arguments!r}, and these workers take only "
            "'--shared_memory_size_mb N': remove the rest"
        )
    return int(match[1]) << 20


def _level(text: str) -> int:
    level = int(text) if text.isdecimal() else logging.getLevelNamesMapping().get(text.upper())
    if level is None:
        raise UnavailableError(f"{LOGGING_LEVEL} is {text!r}: set it to a level such as INFO")
    return level
