"""An application's hold on a device, through whichever pyxrt is in use."""

import ctypes
import math
import re
import time
import warnings
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry._errors import InvalidArgumentError
from tensorferry.apps import _backend, _forks, _xrt, pyxrt
from tensorferry.apps._errors import AppRunError, AppTimeoutError, IPUAppAlreadyLoaded, RunStopped
from tensorferry.apps._formats.sequence import Sequence
from tensorferry.apps._formats.xclbin import KernelEntry

_COMPLETED, _TIMEOUT = 4, 8
# The vendor's wait does not notice Ctrl-C, so it is called for this long at a time.
_WAIT_SLICE_MS = 200
_NO_ROOM = re.compile(r"busy|no space", re.IGNORECASE)

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
_loading = _forks.Lock()


class Session:
    device: "pyxrt.device"
    kernel: "pyxrt.kernel"

    def __init__(self, path: str, entry: KernelEntry) -> None:
        self._path = path
        with _loading:
            self._load(entry.name)
            _sessions.add(self)
        self._groups = [self.kernel.group_id(index) for index in range(len(entry.arguments))]
        if len(self._groups) < 3:
            raise AppRunError(f"{path}: {entry.name} takes no instructions and buffers")
        if len(set(self._groups[2:])) > 1:
            message = (
                f"{path}: its buffers lie in different memory groups; allocate() uses the last"
            )
            warnings.warn(message, UserWarning, stacklevel=3)
        self._instructions: pyxrt.bo | None = None
        self._unfinished: _NpuRun | None = None
        self._calling = _forks.Lock()

    def _load(self, kernel_name: str) -> None:
        others = list(_sessions)
        binary = pyxrt.xclbin(self._path)
        self.device = others[0].device if others else pyxrt.device(0)
        try:
            self.device.register_xclbin(binary)
            self._context = pyxrt.hw_context(self.device, binary.get_uuid())
            self.kernel = pyxrt.kernel(self._context, kernel_name)
        except RuntimeError as error:
            if _backend.pyxrt() is _xrt:
                raise
            if _NO_ROOM.search(str(error)):
                raise IPUAppAlreadyLoaded(
                    f"{self._path}: the NPU has no room ({error}). This process has "
                    f"{len(others)} other applications loaded; close one, here or elsewhere"
                ) from error
            raise AppRunError(f"{self._path}: the NPU refused it: {error}") from error

    def allocate(self, nbytes: int, cacheable: bool) -> "pyxrt.bo":
        flags = pyxrt.bo.flags.cacheable if cacheable else pyxrt.bo.flags.host_only
        return pyxrt.bo(self.device, nbytes, flags, self._groups[-1])

    def run(self, sequence: Sequence, arguments: list[Any], timeout: float) -> None:
        if not timeout > 0:
            raise InvalidArgumentError(
                f"timeout must be a positive number of seconds, not {timeout}"
            )
        deadline = time.monotonic() + timeout
        words = sequence.buffer
        what = f"running {self._path} with {sequence._in_file}"
        if not self._calling.acquire(timeout):
            raise AppTimeoutError(f"{what} timed out after {timeout} s, behind another call")
        try:
            # A run that was given up may still read the instructions that this call replaces.
            if finished := self._unfinished is None or self._unfinished.ends_by(deadline):
                finished = self._execute([self._send(words), len(words), *arguments], deadline)
        except RuntimeError as error:
            raise AppRunError(f"{what} failed: {error}") from error
        finally:
            self._calling.release()
        if not finished:
            raise AppTimeoutError(f"{what} timed out after {timeout} s")

    def _execute(self, arguments: list[Any], deadline: float) -> bool:
        if _backend.pyxrt() is _xrt:
            return _run_on_cpu(self.kernel, arguments, deadline)
        run = self._unfinished = _NpuRun(self.kernel, arguments)
        if not run.ends_by(deadline):
            return False
        self._unfinished = None
        if run.state.value != _COMPLETED:
            raise AppRunError(f"the NPU reports {run.state}")
        return True

    def _send(self, words: NDArray[np.uint32]) -> "pyxrt.bo":
        if self._instructions is None or self._instructions.size() < words.nbytes:
            flags = pyxrt.bo.flags.cacheable
            self._instructions = pyxrt.bo(self.device, words.nbytes, flags, self._groups[0])
        self._instructions.write(words, 0)
        self._instructions.sync(pyxrt.xclBOSyncDirection.XCL_BO_SYNC_BO_TO_DEVICE)
        return self._instructions


def _run_on_cpu(kernel: "pyxrt.kernel", arguments: list[Any], deadline: float) -> bool:
    """Uses the caller's thread: handing over to another costs as much as a light frame."""
    try:
        kernel._execute(dict(enumerate(arguments)), lambda: time.monotonic() > deadline)
    except RunStopped:
        return False
    return True


class _NpuRun:
    """XRT aborts the process if a run is destroyed before it has ended.

    So until it is seen to end, this keeps a reference to itself that not even the interpreter's
    exit drops. That keeps the run's kernel and buffers too.
    """

    def __init__(self, kernel: "pyxrt.kernel", arguments: list[Any]) -> None:
        self.state: Any = None  # Set once it has ended.
        self._in_use = kernel, arguments
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        try:
            self._run = kernel(*arguments)
        except Exception:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))
            raise

    def ends_by(self, deadline: float) -> bool:
        while self.state is None and (left_ms := 1000 * (deadline - time.monotonic())) > 0:
            state = self._run.wait(math.ceil(min(left_ms, _WAIT_SLICE_MS)))
            if state.value != _TIMEOUT:
                self.state = state
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))
        return self.state is not None
