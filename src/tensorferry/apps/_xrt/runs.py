"""Kernels and their runs. A started run has a thread of its own, so that a wait can time out."""

import logging
import operator
import threading
from collections.abc import Callable
from typing import Any, overload

from tensorferry._errors import OutOfRangeError
from tensorferry.apps import _forks
from tensorferry.apps._errors import AppRunError, RunStopped
from tensorferry.apps._xrt import enums
from tensorferry.apps._xrt.binary import uuid
from tensorferry.apps._xrt.buffers import bo
from tensorferry.apps._xrt.devices import device, hw_context
from tensorferry.apps._xrt.enums import ert_cmd_state

_log = logging.getLogger("tensorferry.apps")
# The instruction buffer and its length come before the host buffers.
_FIRST_BUFFER = 2
_Callback = Callable[["run", ert_cmd_state, Any], object]


class kernel:
    """``kernel(context, name)`` or ``kernel(device, uuid, name[, mode])``. Call it to run it."""

    cu_access_mode = enums.cu_access_mode
    exclusive = enums.cu_access_mode.exclusive
    shared = enums.cu_access_mode.shared
    none = enums.cu_access_mode.none

    @overload
    def __init__(self, context: hw_context, name: str, /) -> None: ...
    @overload
    def __init__(self, device: device, uuid: uuid, name: str, mode: int = ..., /) -> None: ...
    def __init__(self, *arguments: Any) -> None:
        match arguments:
            case (hw_context() as context, str(name)):
                pass
            case (device() as owner, uuid() as identity, str(name), *mode) if len(mode) <= 1:
                loaded = owner._loaded if owner.get_xclbin_uuid() == identity else None
                context = loaded or hw_context(owner, identity)
            case _:
                raise TypeError("expected kernel(context, name) or kernel(device, uuid, name)")
        self._context = context
        # XRT lets a name go on to choose instances, as in "name:{instance}".
        self._entry = context._binary._file.kernel(name.partition(":")[0])

    def _check_index(self, index: int) -> None:
        count = len(self._entry.arguments)
        if not 0 <= index < count:
            raise OutOfRangeError(f"{self._entry.name} has {count} arguments, so none at {index}")

    def group_id(self, index: int) -> int:
        """The memory group of an argument, or -1 for a scalar."""
        self._check_index(index)
        return self._entry.arguments[index].group

    def __call__(self, *arguments: bo | int) -> "run":
        started = run(self)
        for index, argument in enumerate(arguments):
            started.set_arg(index, argument)
        started.start()
        return started

    def _execute(self, arguments: dict[int, bo | int], stopped: Callable[[], bool]) -> None:
        """Run on this thread, until done or until ``stopped()`` is true."""
        binary = self._context._binary._file
        if not self._entry.is_application and any(k.is_application for k in binary.kernels):
            raise AppRunError(f"{self._entry.name} is not the application in {binary.path}")
        instructions, count = arguments.get(0), arguments.get(1)
        if not isinstance(instructions, bo) or not isinstance(count, int):
            raise AppRunError("a run's first arguments are the instructions and their word count")
        if not 0 < 4 * count <= instructions.size():
            raise AppRunError(f"{instructions.size()} bytes do not hold {count} instruction words")
        words = instructions._device[: 4 * count].view("<u4").tolist()
        if not any(words):
            raise AppRunError("the instructions are all zero: were they synced to the device?")
        buffers = {
            index - _FIRST_BUFFER: value._device
            for index, value in arguments.items()
            if index >= _FIRST_BUFFER and isinstance(value, bo)
        }
        while not self._context._in_use.acquire(timeout=0.01):
            if stopped():
                raise RunStopped("the run was stopped while it waited for another")
        try:
            self._context._application.run(words, buffers, stopped)
        finally:
            self._context._in_use.release()


class run:
    """One execution of a kernel, which can be repeated. ``error`` says why it failed."""

    def __init__(self, kernel: kernel | None = None) -> None:
        self.error: BaseException | None = None
        self._kernel = kernel
        self._arguments: dict[int, bo | int] = {}
        self._callbacks: list[tuple[_Callback, Any]] = []
        self._state = ert_cmd_state.ERT_CMD_STATE_NEW
        self._finished = threading.Event()
        self._abort = threading.Event()
        _forks.watch(self)

    def _after_fork(self) -> None:
        if self._state == ert_cmd_state.ERT_CMD_STATE_SUBMITTED:
            self._fail(AppRunError("this run was started before a fork, and goes on in the parent"))
        elif self._state != ert_cmd_state.ERT_CMD_STATE_NEW:
            self._end_here()  # Its thread may not have got as far as to say so.

    def _fail(self, error: BaseException) -> None:
        self._state, self.error = ert_cmd_state.ERT_CMD_STATE_ERROR, error
        self._end_here()

    def _end_here(self) -> None:
        self._finished = threading.Event()
        self._finished.set()

    def _bound_kernel(self) -> kernel:
        if self._kernel is None:
            raise AppRunError("this run has no kernel: make it with run(kernel)")
        return self._kernel

    def set_arg(self, index: int, value: bo | int) -> None:
        self._bound_kernel()._check_index(index)
        try:
            self._arguments[index] = value if isinstance(value, bo) else operator.index(value)
        except TypeError:
            kind = type(value).__name__
            raise TypeError(f"argument {index} must be a bo or an int, not {kind}") from None

    def add_callback(self, state: ert_cmd_state, callback: _Callback, data: Any = None) -> None:
        """Have ``callback(run, state, data)`` called on the run's thread whenever it ends."""
        if state != ert_cmd_state.ERT_CMD_STATE_COMPLETED:
            raise AppRunError(f"callbacks wait for ERT_CMD_STATE_COMPLETED, not for {state}")
        self._callbacks.append((callback, data))

    def start(self) -> None:
        context = self._bound_kernel()._context
        with context._queue_lock:
            if self._state == ert_cmd_state.ERT_CMD_STATE_SUBMITTED:
                raise AppRunError("this run is already running")
            self._finished, self._abort, self.error = threading.Event(), threading.Event(), None
            thread = threading.Thread(
                target=self._work,
                args=(context._last_end, dict(self._arguments), self._finished),
                name="tensorferry-app",
                daemon=True,
            )
            self._state = ert_cmd_state.ERT_CMD_STATE_SUBMITTED
            try:
                thread.start()
            except RuntimeError as error:
                self._fail(error)
                raise AppRunError(f"the run has no thread: {error}") from error
            context._last_end = self._finished

    def state(self) -> ert_cmd_state:
        return self._state

    def wait(self, timeout_ms: int = 0) -> ert_cmd_state:
        """The final state, or TIMEOUT, which leaves the run going. 0 sets no limit."""
        if self._state == ert_cmd_state.ERT_CMD_STATE_NEW:
            raise AppRunError("this run has not been started")
        if not self._finished.wait(timeout_ms / 1000 if timeout_ms else None):
            return ert_cmd_state.ERT_CMD_STATE_TIMEOUT
        return self._state

    def abort(self) -> None:
        """Stop the run as soon as the kernel call in progress returns, without waiting."""
        self._abort.set()

    def _work(
        self,
        previous: threading.Event | None,
        arguments: dict[int, bo | int],
        finished: threading.Event,
    ) -> None:
        if previous is not None:
            previous.wait()
        state = ert_cmd_state.ERT_CMD_STATE_COMPLETED
        try:
            self._bound_kernel()._execute(arguments, self._abort.is_set)
        except RunStopped:
            state = ert_cmd_state.ERT_CMD_STATE_ABORT
        except BaseException as error:  # A kernel's SystemExit must not leave a waiter hanging.
            state, self.error = ert_cmd_state.ERT_CMD_STATE_ERROR, error
        self._state = state
        finished.set()
        for callback, data in self._callbacks:
            try:
                callback(self, state, data)
            except Exception:
                _log.exception("a run's callback failed")
