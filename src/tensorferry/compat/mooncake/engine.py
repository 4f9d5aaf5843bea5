"""The ``mooncake.engine`` drop-in: Mooncake's transfer engine, with its names and codes."""

import contextlib
import dataclasses
import enum
import itertools
import math
import os
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tensorferry as ferry
from tensorferry._buffers import at_address, copy
from tensorferry._engine.address import Address
from tensorferry._engine.batch_transfer import BatchTransfer
from tensorferry._engine.log import logger
from tensorferry._native import AddressBatch
from tensorferry.compat._notifications import Inbox, messages_for
from tensorferry.compat._rdma import transports_with_rdma

_FAILED = -1
_NOT_REGISTERED = -3
_OVERLAPS = -7
_UNREACHABLE = -102
_RUNNING, _COMPLETED = 0, 1

_PROBE_SECONDS = 5.0
_MAX_PEERS = 1024


class TransferOpcode(enum.IntEnum):
    Read = 0
    Write = 1


Read, Write = TransferOpcode


@dataclasses.dataclass
class TransferNotify:
    name: str = ""
    msg: str = ""


class _Batch:
    """A program takes a failure for the end, so that of a write waits until no byte can land."""

    __slots__ = ("_flush", "_peer", "transfer")

    def __init__(self, peer: ferry.AddressSpace, transfer: BatchTransfer) -> None:
        self._peer, self.transfer = peer, transfer
        self._flush: ferry.Transfer[None] | None = None

    def done(self) -> bool:
        return self.transfer.done() and self._flushing().done()

    def wait(self) -> None:
        try:
            self.transfer.wait()
        except ferry.FerryError:
            self.settle()
            raise

    def settle(self) -> None:
        """End it, and return once no byte of it can land."""
        self.transfer.cancel()
        with contextlib.suppress(ferry.FerryError):
            self._flushing().wait()

    def _flushing(self) -> ferry.Transfer[None]:
        if self._flush is None and self.transfer._pending.may_land_for():
            with contextlib.suppress(ferry.ClosedError):
                self._flush = self._peer.start_flush(self.transfer, timeout=math.inf)
        return self._flush or self.transfer


class TransferEngine:
    """Serves the ranges registered through it to the peers that have the same key.

    A call that fails returns a code, and logs the cause.
    """

    def __init__(self) -> None:
        self._engine: ferry.Engine | None = None
        self._lock = threading.RLock()
        self._regions: dict[int, ferry.Region] = {}
        self._managed: dict[int, Any] = {}
        self._peers: dict[str, ferry.AddressSpace] = {}
        self._batches: dict[int, _Batch] = {}
        self._blocking: set[BatchTransfer] = set()
        self._batch_ids = itertools.count(1)

    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str
    ) -> int:
        def start() -> None:
            if metadata_server != "P2PHANDSHAKE":
                raise ferry.InvalidArgumentError('the only metadata server is "P2PHANDSHAKE"')
            if self._engine is not None:
                raise ferry.InvalidArgumentError("the transfer engine is already initialized")
            # As in the original, a port in the name is ignored, and so is Ascend's device after it.
            host = Address.parse(re.sub(r":npu_\d+$", "", local_hostname), default_port=0).host
            rdma = protocol == "rdma" and "MC_FORCE_TCP" not in os.environ
            devices = device_name.replace(",", " ").split() if rdma else []
            engine = ferry.Engine(
                str(Address(host, 0)),
                transports=transports_with_rdma() if rdma else None,
                timeout=_timeout(),
                rdma_devices=devices or None,
            )
            weakref.finalize(self, engine.abort)
            engine.start_publishing()
            self._engine, self._inbox = engine, Inbox(engine)

        with self._lock:
            return _code_of(start)

    def initialize_ext(
        self, local_hostname: str, metadata_server: str, protocol: str, device: str, kind: str
    ) -> int:
        return self.initialize(local_hostname, metadata_server, protocol, device)

    def get_rpc_port(self) -> int:
        return _FAILED if self._engine is None else Address.parse(self._engine.address).port

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        return self.batch_register_memory([buffer_addr], [capacity])

    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        """A failure undoes the batch."""
        if len(buffer_addresses) != len(capacities) or not all(capacities):
            return _failure("registering needs a capacity above 0 for each address")
        with self._lock, contextlib.ExitStack() as undo:
            for address, nbytes in zip(buffer_addresses, capacities, strict=True):
                try:
                    buffer = at_address(address, nbytes)
                    self._regions[address] = self._running().publish(buffer, writable=True)
                except ferry.FerryError as error:
                    return _failure(error, _OVERLAPS if "overlaps" in str(error) else _FAILED)
                undo.callback(self.unregister_memory, address)
            undo.pop_all()
        return 0

    def unregister_memory(self, buffer_addr: int) -> int:
        """Cancels the transfers that use the memory, which may be freed next."""
        with self._lock:
            if (region := self._regions.pop(buffer_addr, None)) is None:
                return _failure(f"no registration starts at {buffer_addr:#x}", _NOT_REGISTERED)
            end = buffer_addr + region.nbytes
            region.close()
            background = [batch.transfer for batch in list(self._batches.values())]
            for transfer in background + list(self._blocking):
                if not transfer.done() and transfer._uses(buffer_addr, end):
                    _failure(f"unregistering {buffer_addr:#x} cancels a transfer that uses it")
                    transfer.cancel()
        return 0

    def batch_unregister_memory(self, buffer_addresses: Sequence[int]) -> int:
        return min([0, *map(self.unregister_memory, buffer_addresses)])

    def allocate_managed_buffer(self, length: int) -> int:
        """The address of new registered memory, or 0."""
        try:
            array = self._running().empty(length, np.uint8)
            address = int(array.ctypes.data)
            self._regions[address] = self._running().publish(array, writable=True)
        except ferry.FerryError as error:
            return _failure(error, 0)
        self._managed[address] = array
        return address

    def free_managed_buffer(self, buffer_addr: int, length: int) -> int:
        if buffer_addr not in self._managed:
            return _failure(f"no managed buffer starts at {buffer_addr:#x}")
        self.unregister_memory(buffer_addr)
        del self._managed[buffer_addr]
        return 0

    def write_bytes_to_buffer(self, buffer_addr: int, data: bytes | str, length: int) -> int:
        source = (data.encode() if isinstance(data, str) else data)[:length]
        return _code_of(copy, at_address(buffer_addr, length), source)

    def read_bytes_from_buffer(self, buffer_addr: int, length: int) -> bytes:
        copy(data := bytearray(length), at_address(buffer_addr, length))
        return bytes(data)

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        return self._move(target_hostname, buffer, peer_buffer_address, length, opcode, notify)

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        return self._move(target_hostname, buffer, peer_buffer_address, length, Read)

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        return self._move(target_hostname, buffer, peer_buffer_address, length, Write)

    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        opcode: TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        return self._move(target_hostname, buffers, peer_buffer_addresses, lengths, opcode, notify)

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self._move(target_hostname, buffers, peer_buffer_addresses, lengths, Read)

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self._move(target_hostname, buffers, peer_buffer_addresses, lengths, Write)

    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        opcode: TransferOpcode,
        transport_hint: str = "",
    ) -> int:
        """The batch's id, or 0 if it could not start."""
        try:
            peer = self._peer(target_hostname)
            blocks = AddressBatch(opcode == Write, buffers, peer_buffer_addresses, lengths)
            with self._lock:
                batch = _Batch(peer, peer._start(blocks, None, None))
                self._batches[batch_id := next(self._batch_ids)] = batch
        except ferry.FerryError as error:
            return _failure(error, 0)
        return batch_id

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(
            target_hostname, buffers, peer_buffer_addresses, lengths, Read
        )

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(
            target_hostname, buffers, peer_buffer_addresses, lengths, Write
        )

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_async_write(
            target_hostname, [buffer], [peer_buffer_address], [length]
        )

    def transfer_check_status(self, batch_id: int) -> int:
        """0 while it runs, and then once 1 for a success or -1 for a failure."""
        if (batch := self._batches.get(batch_id)) and not batch.done():
            return _RUNNING
        return self._wait(batch_id) or _COMPLETED

    def get_batch_transfer_status(self, batch_ids: Sequence[int]) -> int:
        """Wait for them all, and return 0 if all have succeeded."""
        return min([0, *map(self._wait, batch_ids)])

    def send_probe(self, peer_server_name: str) -> int:
        try:
            self._peer(peer_server_name).ping(timeout=_PROBE_SECONDS)
        except ferry.FerryError as error:
            return _failure(error, _UNREACHABLE)
        return 0

    def get_notifies(self) -> list[TransferNotify]:
        taken = [] if self._engine is None else self._inbox.take()
        return [TransferNotify(name, text.decode(errors="replace")) for name, text in taken]

    def _running(self) -> ferry.Engine:
        if self._engine is None:
            raise ferry.ClosedError("the transfer engine is not initialized")
        return self._engine

    def _peer(self, name: str) -> ferry.AddressSpace:
        if (peer := self._peers.get(name)) is None:
            # Clients join an IPv6 host and its port without brackets.
            host, _, port = name.rpartition(":")
            bare = ":" in host and not host.startswith("[")
            peer = self._running().attach(f"[{host}]:{port}" if bare else name)
            if len(self._peers) >= _MAX_PEERS:
                self._peers.clear()
            self._peers[name] = peer
        return peer

    def _move(
        self,
        name: str,
        local: Any,
        remote: Any,
        lengths: Any,
        opcode: TransferOpcode,
        notify: TransferNotify | None = None,
    ) -> int:
        try:
            peer = self._peer(name)
            transfer = peer._prepare(AddressBatch(opcode == Write, local, remote, lengths))
            try:
                self._blocking.add(transfer)
                peer._run(transfer, None, None)
            except ferry.FerryError:
                _Batch(peer, transfer).settle()
                raise
            finally:
                self._blocking.discard(transfer)
            for message in messages_for(notify.name, notify.msg.encode()) if notify else ():
                peer.notify(message)
        except ferry.FerryError as error:
            return _failure(error)
        return 0

    def _wait(self, batch_id: int) -> int:
        if (batch := self._batches.get(batch_id)) is None:
            return _failure(f"no batch with the id {batch_id} is pending")
        code = _code_of(batch.wait)
        self._batches.pop(batch_id, None)
        return code


TransferEngine.TransferOpcode = TransferOpcode  # type: ignore[attr-defined]


def _timeout() -> float:
    text = os.environ.get("MC_TRANSFER_TIMEOUT", "30")
    if not text.isdecimal():
        raise ferry.InvalidArgumentError(f"MC_TRANSFER_TIMEOUT is whole seconds, not {text!r}")
    return max(int(text), 5)


def _code_of(call: Callable[..., object], *arguments: object) -> int:
    try:
        call(*arguments)
    except ferry.FerryError as error:
        return _failure(error)
    return 0


def _failure(cause: object, code: int = _FAILED) -> int:
    # The text is made now, since a log record must not keep an error's frames.
    logger.warning("mooncake.engine: %s", str(cause))
    return code
