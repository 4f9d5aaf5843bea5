"""A UCX worker, and the thread that keeps it going whatever the event loops are doing."""

import collections
import ctypes
import heapq
import itertools
import os
import re
import select
import threading
import time
from collections.abc import Callable, Mapping
from ctypes import byref
from typing import Any

from tensorferry._errors import ClosedError, InvalidArgumentError
from tensorferry._ucxx_wire import libucp
from tensorferry._ucxx_wire.libucp import RequestParams
from tensorferry._ucxx_wire.request import Request

_DEFAULTS = {
    # As in ucxx, where programs can count on smaller sends ending before their receives begin.
    "RNDV_THRESH": "8192",
    "CM_REUSEADDR": "y",
}
_TURNS = 64
_MAX_NAP = 0.05


class Worker:
    """Enter it to call UCX."""

    def __init__(self, options: Mapping[str, str]) -> None:
        ucp = self.ucp = libucp.Library()
        self._context = self._make_context(options)
        try:
            params = libucp.WorkerParams(1, libucp.WorkerParams.SERIALIZED)
            self.handle = ucp.make("starting UCX", ucp.worker_create, self._context, byref(params))
        except BaseException:
            ucp.cleanup(self._context)
            raise
        # Called after each use of UCX, since any may have brought messages.
        self.on_leaving: Callable[[], None] = lambda: None
        self._lock = threading.RLock()
        self._depth = 0
        self._stopping = False
        self._requests: dict[int, Request] = {}
        self._starting: list[Request] = []
        self._deferred: collections.deque[Callable[[], object]] = collections.deque()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        # A built-in runs no bytecode, so Ctrl-C cannot be raised, and lost, inside the callback.
        self._completed: dict[int, int] = {}
        on_complete = libucp.OnComplete(self._completed.__setitem__)
        self.plain, self.flagged, self.measured = (
            byref(RequestParams(RequestParams.PLAIN | mask, 1, None, on_complete))
            for mask in (0, RequestParams.HAS_FLAGS, RequestParams.ALWAYS_REQUEST)
        )
        self._thread = threading.Thread(target=self._run, name="ferry-ucxx-wire", daemon=True)
        self._thread.start()

    def _make_context(self, options: Mapping[str, str]) -> int:
        ucp = self.ucp
        config = ucp.make("reading UCX's settings", ucp.config_read, None, None)
        try:
            unset = {
                name: value for name, value in _DEFAULTS.items() if f"UCX_{name}" not in os.environ
            }
            for name, value in (unset | dict(options)).items():
                if (
                    ucp.config_modify(config, name.encode(), str(value).encode())
                    and name in options
                ):
                    raise InvalidArgumentError(f"UCX does not take the option {name}={value}")
            params = libucp.ContextParams(1, libucp.ContextParams.FEATURES)
            return ucp.make("starting UCX", ucp.init_version, 1, 10, byref(params), config)
        finally:
            ucp.config_release(config)

    def __enter__(self) -> libucp.Library:
        self.ucp.hold.enter()
        self._lock.acquire()
        if not self.handle:
            self._lock.release()
            raise ClosedError("UCX has been shut down")
        self._depth += 1
        return self.ucp

    def __exit__(self, *exception: object) -> None:
        try:
            if self._depth == 1 and self.handle:
                self.on_leaving()
                self._settle()
        finally:
            self._depth -= 1
            self._lock.release()

    def soon(self, work: Callable[[], object]) -> None:
        """Run it once this thread is out of UCX, which a callback or a finalizer may not be."""
        if self.handle and not self.ucp.hold.inherited:
            with self:
                self._deferred.append(work)

    def later(self, seconds: float, work: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), work))
        self.ucp.worker_signal(self.handle)

    def start(self, request: Request, function: Any, *arguments: Any) -> Request:
        """Call a function that starts work, from inside the worker."""
        # Ctrl-C may come as the call returns, and then this alone keeps the memory alive.
        self._starting.append(request)
        started = function(*arguments)
        if started > 0:
            self._requests[started] = request
            if started not in self._completed:
                self.ucp.worker_signal(self.handle)
        else:
            request.finish(self.ucp.error(request.action, started) if started else None)
        self._starting.pop()
        return request

    def address(self) -> bytes:
        start, length = ctypes.c_void_p(), ctypes.c_size_t()
        with self as ucp:
            if status := ucp.worker_get_address(self.handle, byref(start), byref(length)):
                raise ucp.error("reading the worker's address", status)
            address = ctypes.string_at(start, length.value)
            ucp.worker_release_address(self.handle, start)
        return address

    def transports(self) -> set[str]:
        text = ctypes.create_string_buffer(1 << 16)
        with self as ucp:
            stream = ucp.fmemopen(text, len(text) - 1, b"w")
            ucp.context_print_info(self._context, stream)
            ucp.fclose(stream)
        return set(re.findall(r"resource .* (\w+)/\S+$", text.value.decode(), re.MULTILINE))

    def close(self, last_work: Callable[[], object]) -> None:
        """Its listeners and endpoints must have been closed. No message comes after the work."""
        with self as ucp:
            self._stopping = True
            ucp.worker_signal(self.handle)
        self._thread.join()
        with self as ucp:
            last_work()
            for request in list(self._requests.values()):
                request.finish(ClosedError(f"{request.action} failed: UCX has been shut down"))
            self._settle()
            while self._requests:
                ucp.request_free(self._requests.popitem()[0])
            handle, self.handle = self.handle, 0
            ucp.worker_destroy(handle)
            ucp.cleanup(self._context)
            ucp.hold.release()

    def _settle(self) -> None:
        while self._completed or self._deferred:
            completed = list(self._completed.items())
            self._completed.clear()
            for handle, status in completed:
                if request := self._requests.pop(handle, None):
                    self.ucp.request_free(handle)
                    request.finish(self.ucp.error(request.action, status) if status else None)
            if self._deferred:
                self._deferred.popleft()()

    def _run(self) -> None:
        descriptor, events = ctypes.c_int(), select.poll()
        with self as ucp:
            ucp.worker_get_efd(self.handle, byref(descriptor))
        events.register(descriptor.value, select.POLLIN)
        last_work = time.monotonic()
        while not self._stopping:
            with self as ucp:
                turns = 0
                while turns < _TURNS and ucp.worker_progress(self.handle):
                    turns += 1
                armed = turns < _TURNS and ucp.worker_arm(self.handle) == libucp.OK
                now = time.monotonic()
                while self._timers and self._timers[0][0] <= now:
                    self._deferred.append(heapq.heappop(self._timers)[2])
                wait = self._timers[0][0] - now if self._timers else None
            last_work = now if turns or armed else last_work
            if not armed:
                # UCX may ask to be polled for as long as a peer is frozen.
                time.sleep(min((now - last_work) / 2, _MAX_NAP))
            elif not self._stopping:
                events.poll(None if wait is None else 1000 * wait)
