"""The original's methods, with its codes and its order of checks."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import ParamSpec

import tensorferry as ferry
from tensorferry._engine.address import Address
from tensorferry._engine.blocks import Offsets
from tensorferry.compat.yr import _arguments as check
from tensorferry.compat.yr._registrations import Registrations
from tensorferry.compat.yr._result import ErrorCode, Result

P = ParamSpec("P")


def _as_result(method: Callable[P, Result | None]) -> Callable[P, Result]:
    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        try:
            return method(*args, **kwargs) or Result()
        except ferry.FerryError as error:
            return Result._from_error(error)

    return call


class _Running:
    """All that lives from ``initialize`` to ``finalize``."""

    def __init__(self, engine: ferry.Engine) -> None:
        self.engine = engine
        self.targets: dict[Address, ferry.AddressSpace] = {}
        self.reads = 0
        self.changed = threading.Condition()
        self.stopping = False


class TransferEngine:
    """Serves the ranges registered through it to the peers that have the same key."""

    def __init__(self) -> None:
        self._registrations = Registrations()
        self._running: _Running | None = None
        self._initializing = threading.Lock()

    @_as_result
    def initialize(self, local_hostname: str, protocol: str, device_name: str) -> None:
        hostname = check.text("local_hostname", local_hostname)
        check.text("protocol", protocol)
        check.check_device(check.text("device_name", device_name))
        with self._initializing:
            if self._running is not None:
                raise ferry.InvalidArgumentError("the transfer engine is already initialized")
            engine = ferry.Engine(hostname)
            self._close_engine = weakref.finalize(self, engine.close)
            try:
                engine.start_publishing()
                self._registrations.serve_all(engine)
            except BaseException:
                self._close_engine()
                raise
            self._running = _Running(engine)

    def get_rpc_port(self) -> int:
        running = self._running
        return -1 if running is None else running.engine._address.port

    def register_memory(self, buffer_addr_regisrterch: int, length: int) -> Result:
        return self.batch_register_memory(
            [check.number("buffer_addr_regisrterch", buffer_addr_regisrterch)],
            [check.number("length", length)],
        )

    @_as_result
    def batch_register_memory(self, buffer_addrs: Offsets, lengths: Offsets) -> None:
        addresses = check.numbers("buffer_addrs", buffer_addrs)
        sizes = check.numbers("lengths", lengths)
        check.check_batch(buffer_addrs=addresses, lengths=sizes)
        with self._ready() as running, contextlib.ExitStack() as undo:
            for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
                if address == 0 or size == 0:
                    break  # The original rolls back after an overlap, but not after a zero.
                self._registrations.add(running.engine, address, size)
                undo.callback(self._registrations.remove, address)
            undo.pop_all()
        check.check_positive(buffer_addrs=addresses, lengths=sizes)

    def unregister_memory(self, buffer_addr_regisrterch: int) -> Result:
        address = check.number("buffer_addr_regisrterch", buffer_addr_regisrterch)
        return self.batch_unregister_memory([address])

    @_as_result
    def batch_unregister_memory(self, buffer_addrs: Offsets) -> Result | None:
        addresses = check.numbers("buffer_addrs", buffer_addrs)
        with self._ready():
            check.check_batch(buffer_addrs=addresses)
            for address in addresses.tolist():
                if address == 0:
                    raise ferry.InvalidArgumentError("an entry of buffer_addrs is 0")
                if not self._registrations.remove(address):
                    message = f"no registration starts at {address:#x}"
                    return Result._failure(ErrorCode.kNotFound, message)
        return None

    @_as_result
    def transfer_sync_read(
        self, target_hostname: str, buffer: int, peer_buffer_address: int, length: int
    ) -> None:
        hostname = check.text("target_hostname", target_hostname)
        entry = (
            check.number("buffer", buffer),
            check.number("peer_buffer_address", peer_buffer_address),
            check.number("length", length),
        )
        address = check.target(hostname)
        if not all(entry):
            raise ferry.InvalidArgumentError("the addresses and the length must not be 0")
        self._read(address, *entry)

    @_as_result
    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Offsets,
        peer_buffer_addresses: Offsets,
        lengths: Offsets,
    ) -> None:
        hostname = check.text("target_hostname", target_hostname)
        columns = {
            "buffers": check.numbers("buffers", buffers),
            "peer_buffer_addresses": check.numbers("peer_buffer_addresses", peer_buffer_addresses),
            "lengths": check.numbers("lengths", lengths),
        }
        check.check_batch(**columns)
        address = check.target(hostname)
        check.check_positive(**columns)
        self._read(address, *columns.values())

    def finalize(self) -> Result:
        """Wait for this engine's own reads, and free the port."""
        running = self._running
        if running is not None and running.engine._native.inherited:
            self._initializing = threading.Lock()
        elif running is not None:
            with running.changed:
                running.stopping = True
                running.changed.wait_for(lambda: running.reads == 0)
        with self._initializing:
            if running is not None and self._running is running:
                self._close_engine()
                self._running = None
        return Result()

    def _require_running(self) -> _Running:
        running = self._running
        if running is None:
            raise ferry.ClosedError("the transfer engine is not initialized")
        running.engine._require_open()
        return running

    @contextlib.contextmanager
    def _ready(self) -> Iterator[_Running]:
        running = self._require_running()
        with running.changed:
            _refuse_if_stopping(running)
            yield running

    def _read(self, address: Address, *entry: Offsets | int) -> None:
        running = self._require_running()
        with running.changed:
            _refuse_if_stopping(running)
            if address not in running.targets:
                running.targets[address] = running.engine.attach(str(address))
            running.reads += 1
        try:
            running.targets[address].read(*entry)
        finally:
            with running.changed:
                running.reads -= 1
                if running.stopping:
                    running.changed.notify_all()


def _refuse_if_stopping(running: _Running) -> None:
    if running.stopping:
        raise ferry.ClosedError("the transfer engine is being finalized")
