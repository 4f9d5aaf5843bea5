"""An application's hold on a device, through whichever pyxrt is in use."""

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
            instructions = self._send(words)
            execute = _run_on_cpu if _backend.pyxrt() is _xrt else _run_on_npu
            finished = execute(self.kernel, [instructions, len(words), *arguments], deadline)
        except RuntimeError as error:
            raise AppRunError(f"{what} failed: {error}") from error
        finally:
            self._calling.release()
        if not finished:
            raise AppTimeoutError(f"{what} timed out after {timeout} s")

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


def _run_on_npu(kernel: "pyxrt.kernel", arguments: list[Any], deadline: float) -> bool:
    run = kernel(*arguments)
    while (left_ms := 1000 * (deadline - time.monotonic())) > 0:
        state = run.wait(math.ceil(min(left_ms, _WAIT_SLICE_MS)))
        if state.value == _COMPLETED:
            return True
        if state.value != _TIMEOUT:
            raise AppRunError(f"the NPU reports {state}")
    return False
