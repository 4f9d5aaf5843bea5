"""A channel between every two ranks, made in the background as they turn up."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

from tensorferry import _native
from tensorferry._api import Engine
from tensorferry._engine import description
from tensorferry._engine.address import Address
from tensorferry._engine.transports import TRANSPORTS
from tensorferry._errors import (
    ClosedError,
    FerryError,
    InvalidArgumentError,
    PeerLostError,
    TransferTimeoutError,
)
from tensorferry._messaging.blocking import BlockingChannel
from tensorferry._messaging.manager import new_listener_secret
from tensorferry._messaging.tags import key_of

Messages: TypeAlias = list[tuple[int, Any]]  # Each is a peer and buffers.

# Tags below 2**32 are the user's.
GREETING, OPENING, DATA, FAREWELL = range(1 << 32, (1 << 32) + 4)
_SPACE, _ = key_of(OPENING)

_GREETING_SECONDS = 10.0
_MIN_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.1
_CHECK_SECONDS = 0.25
_MAX_NOTE_BYTES = 1024


class Directory(Protocol):
    """Where ranks find each other. It may still hold the entries of an earlier group."""

    def publish(self, rank: int, entry: str) -> None: ...

    def lookup(self, rank: int) -> str | None: ...

    def is_dead(self, rank: int) -> bool:
        """False unless that is certain."""


class Mesh:
    """Making one waits for nobody. Each rank connects to those below it."""

    def __init__(
        self, rank: int, size: int, directory: Directory, host: str, timeout: float
    ) -> None:
        if not 0 <= rank < size:
            raise InvalidArgumentError(f"there is no rank {rank} in a group of {size}")
        self.rank, self.size, self.timeout = rank, size, timeout
        self.call_timeout: float | None = None  # Replaces `timeout` for one collective call.
        self.peers = [peer for peer in range(size) if peer != rank]
        self.channels: dict[int, BlockingChannel] = {}
        self._natives: dict[int, _native.Channel] = {}
        self.rounds = _native.Rounds(rank, size, _SPACE, OPENING, DATA)
        self._directory = directory
        self._changed = threading.Condition()
        self._ended: FerryError | None = None
        self._complete = size == 1
        self._obstacles: dict[int, str] = {}
        self._series: dict[str, _native.Series] = {}
        self.engine = Engine(str(Address(host, 0)))
        try:
            secret = new_listener_secret()
            self._listener = self.engine._listen_with_secret(str(Address(host, 0)), secret)
            directory.publish(rank, f"{self._listener.address} {secret.hex()}")
        except BaseException:
            self.engine.close()
            raise
        threading.Thread(target=self._join, name="ferry-join", daemon=True).start()

    def require(self, peers: Iterable[int]) -> None:
        """Wait until these ranks have joined."""
        if self._complete and self._ended is None and not self.engine._native.inherited:
            return
        self.require_whole()
        deadline = time.monotonic() + self.timeout
        for peer in peers:
            while not self._has_joined(peer):
                if self._directory.is_dead(peer):
                    raise PeerLostError(f"rank {peer} died before it joined the group")
                if time.monotonic() > deadline:
                    obstacle = self._obstacles.get(peer, "it has not reached this one")
                    raise TransferTimeoutError(
                        f"rank {peer} did not join the group in {self.timeout:g} s: {obstacle}"
                    )

    def require_whole(self) -> None:
        self.engine._require_not_inherited()
        if self._ended is not None:
            raise type(self._ended)(str(self._ended))

    def series_of(self, verb: str) -> _native.Series:
        """The counters of a collective verb. All ranks must have joined."""
        if (series := self._series.get(verb)) is None:
            streams = "+".join(sorted({each.stream for each in self._natives.values()}))
            series = self._series[verb] = self.engine._native.metrics.series((verb, streams, ""))
        return series

    def blame(self, peer: int, verb: str, error: FerryError) -> FerryError:
        """The error of a channel, in terms of ranks."""
        cause = str(error)
        if self._ended is not None:
            return type(self._ended)(f"{verb} on rank {self.rank} failed: {self._ended}")
        if isinstance(error, PeerLostError):
            with contextlib.suppress(FerryError):
                note = _hear(self.channels[peer], FAREWELL, 0)
                cause = f"it gave up, because {note.decode(errors='replace')}"
        return type(error)(f"{verb} on rank {self.rank} failed at rank {peer}: {cause}")

    def give_up(self, error: BaseException) -> None:
        """Leave the group, so that no other rank waits for this one."""
        cause = str(error) if isinstance(error, FerryError) else repr(error)
        for channel in list(self.channels.values()):
            with contextlib.suppress(FerryError):
                channel.start_send(cause.encode(errors="replace")[:_MAX_NOTE_BYTES], FAREWELL)
        kind = type(error) if isinstance(error, FerryError) else PeerLostError
        self._end(kind(f"the group is broken, so destroy it and make a new one: {cause}"))

    def close(self) -> None:
        """Returns once the other ranks have what was sent to them."""
        broken = self._ended is not None
        if not self.engine._native.inherited:
            self._end(ClosedError("the group has been destroyed"))
        # A broken group has raised its cause already.
        try:
            self.engine.abort() if broken else self.engine.close()
        finally:
            self.rounds.free_scratch()

    def _end(self, why: FerryError) -> None:
        with self._changed:
            self._ended = self._ended or why
            self._changed.notify_all()
        self._listener.close()
        for channel in list(self.channels.values()):
            channel.abort()

    def _has_joined(self, peer: int) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: peer in self.channels or self._ended, _CHECK_SECONDS)
        self.require_whole()
        return peer in self.channels

    def _join(self) -> None:
        pause = _MIN_POLL_SECONDS
        try:
            while not self._complete and self._ended is None:
                for peer in range(self.rank):
                    if peer not in self.channels and (entry := self._directory.lookup(peer)):
                        self._connect(peer, *entry.split())
                if not self._complete:
                    self._answer(pause)
                pause = min(pause * 1.5, _MAX_POLL_SECONDS)
            # Large messages between hosts open further connections to the listener.
            on_this_host = all(TRANSPORTS[each.stream].local for each in self._natives.values())
            self._listener.close() if on_this_host else self._listener._refuse_channels()
        except Exception as error:
            self.give_up(error)

    def _connect(self, peer: int, address: str, secret: str) -> None:
        try:
            channel = self.engine._connect_with_secret(
                address, bytes.fromhex(secret), _GREETING_SECONDS
            )
            self._greet(channel)
            size = self._hear_greeting(channel, self.timeout, range(peer, peer + 1))[1]
        except (PeerLostError, TransferTimeoutError) as error:
            self._obstacles[peer] = str(error)  # The entry may be an earlier group's.
        else:
            self._add(peer, size, channel)

    def _answer(self, patience: float) -> None:
        try:
            channel = self._listener.accept(timeout=patience)
            above = range(self.rank + 1, sys.maxsize)
            peer, size = self._hear_greeting(channel, _GREETING_SECONDS, above)
            self._greet(channel)
        except ClosedError:
            raise
        except FerryError:
            return  # Nobody came, or no missing rank, whose channel closes as it is dropped.
        self._add(peer, size, channel)

    def _greet(self, channel: BlockingChannel) -> None:
        channel.send(description.encode(rank=self.rank, size=self.size), GREETING)

    def _hear_greeting(
        self, channel: BlockingChannel, timeout: float, ranks: range
    ) -> tuple[int, int]:
        """The rank at the other end, and the size that it takes the group to have."""
        with description.decoding(_hear(channel, GREETING, timeout), channel.peer) as fields:
            peer, size = fields["rank"], fields["size"]
            missing = type(peer) is type(size) is int and peer < size and peer not in self.channels
            if not (missing and peer in ranks):
                raise ValueError("it is not a missing rank of this group")
        return peer, size

    def _add(self, peer: int, size: int, channel: BlockingChannel) -> None:
        if size != self.size:
            raise InvalidArgumentError(
                f"the group has {self.size} ranks for rank {self.rank}, and {size} for rank {peer}"
            )
        with self._changed:
            if self._ended is None:
                self._natives[peer] = channel._native
                self.rounds.add_channel(peer, channel._native)
                self.channels[peer] = channel
                self._complete = len(self.channels) == len(self.peers)
                self._changed.notify_all()


def _hear(channel: BlockingChannel, tag: int, timeout: float) -> bytes:
    note = bytearray(_MAX_NOTE_BYTES)
    return bytes(note[: channel.recv(note, tag, timeout=timeout)])
