"""NIXL's metadata listener and its clients, on channels, which admit only peers with the key."""

import contextlib
import functools
import math
import os
import threading
import weakref
from collections.abc import Iterator

import tensorferry as ferry
from tensorferry import _native
from tensorferry._engine.address import Address
from tensorferry._engine.backlog import Backlog
from tensorferry._engine.log import logger
from tensorferry.compat.nixl._agent import Agent
from tensorferry.compat.nixl._errors import (
    nixlBackendError,
    nixlInvalidParamError,
    nixlMismatchError,
)
from tensorferry.compat.nixl._registry import Metadata

# A request is one of these and then its body. Each has a reply, which keeps them in order.
_ADD, _FETCH, _REMOVE = b"A", b"F", b"R"
_MAX_BYTES = 256 << 20
_FAILURES = (ferry.FerryError, nixlBackendError, nixlInvalidParamError, nixlMismatchError)


class MetadataExchange:
    """No method waits for a peer. As in NIXL, a failure is only logged."""

    def __init__(self, agent: Agent, engine: ferry.Engine, listen_port: int | None) -> None:
        self._agent = weakref.proxy(agent)  # The threads must not keep it open.
        self._engine = engine
        self._lock = threading.Lock()
        self._backlogs: dict[Address, Backlog] = {}
        if listen_port is None:
            return
        host = Address.parse(os.environ.get("TENSORFERRY_HOST") or "0.0.0.0", default_port=0).host
        try:
            listener = engine.listen_blocking(
                str(Address(host, listen_port)), max_message_bytes=_MAX_BYTES
            )
        except ferry.FerryError as error:
            raise RuntimeError(f"the metadata listener cannot start: {error}") from None
        threading.Thread(
            target=self._listen, args=(listener,), name="ferry-metadata", daemon=True
        ).start()

    def send(self, host: str, port: int, metadata: bytes) -> None:
        self._ask_later(host, port, _ADD + metadata)

    def fetch(self, host: str, port: int) -> None:
        self._ask_later(host, port, _FETCH)

    def invalidate(self, host: str, port: int) -> None:
        self._ask_later(host, port, _REMOVE + self._agent.name.encode())

    def _ask_later(self, host: str, port: int, request: bytes) -> None:
        try:
            self._engine._require_open()  # First, since a fork may leave the lock held.
            address = Address.parse(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        except ferry.FerryError as error:
            raise nixlInvalidParamError(str(error)) from None
        ask = functools.partial(self._ask, address, request)
        with self._lock:
            # Each peer has its own, so that one that is frozen holds up no other.
            self._backlogs = {each: kept for each, kept in self._backlogs.items() if kept.busy}
            backlog = self._backlogs.setdefault(address, Backlog(self._engine._native))
            with backlog.lock:
                operation = _native.CompoundOp("read", str(address))
                backlog.add(operation, False, lambda _: ask(), math.inf)

    def _ask(self, address: Address, request: bytes) -> None:
        with (
            _logging_failure(str(address)),
            self._engine.connect_blocking(str(address), max_message_bytes=_MAX_BYTES) as channel,
        ):
            channel.send_many([request])
            reply = _receive(channel, self._engine)
            if request == _FETCH:
                self._agent.add_peer(Metadata.decode(reply))

    def _listen(self, listener: ferry.BlockingListener) -> None:
        with contextlib.suppress(ferry.ClosedError):
            while True:
                threading.Thread(
                    target=self._answer,
                    args=(listener.accept(),),
                    name="ferry-metadata",
                    daemon=True,
                ).start()

    def _answer(self, channel: ferry.BlockingChannel) -> None:
        with _logging_failure(channel.peer), channel:
            request, reply = _receive(channel, self._engine), b""
            kind, body = request[:1], request[1:]
            if kind == _ADD:
                self._agent.add_peer(Metadata.decode(body))
            elif kind == _FETCH:
                reply = self._agent.metadata().encode()
            elif kind == _REMOVE:
                self._agent.remove_peer(body.decode(errors="replace"))
            else:
                raise nixlMismatchError("its request is not one of this drop-in")
            channel.send_many([reply])


def _receive(channel: ferry.BlockingChannel, engine: ferry.Engine) -> bytes:
    return b"".join(map(bytes, channel.recv_many(timeout=engine._timeout)))


@contextlib.contextmanager
def _logging_failure(peer: str) -> Iterator[None]:
    try:
        yield
    except (ReferenceError, ferry.ClosedError):
        pass  # The agent is gone.
    except _FAILURES as error:
        logger.error("nixl: exchanging metadata with %s failed: %s", peer, str(error))
