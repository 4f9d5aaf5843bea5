"""The CPU device, and the contexts that hold applications loaded on it."""

import json
import os
import platform
import threading

from tensorferry.apps import _forks
from tensorferry.apps._cpu.array import Application
from tensorferry.apps._errors import AppRunError
from tensorferry.apps._formats.files import StrPath
from tensorferry.apps._xrt.binary import uuid, xclbin
from tensorferry.apps._xrt.enums import xrt_info_device

DESCRIPTION = "tensorferry CPU device (host versions of the kernels; not bit-exact with an NPU)"
_BDF = "0000:00:00.0"
_NO_UUID = "00000000-0000-0000-0000-000000000000"


class device:
    """The CPU device. There is one, at index 0."""

    def __init__(self, index: int | str = 0) -> None:
        if index not in (0, _BDF):
            raise AppRunError(f"there is no device {index!r}: the CPU device is 0, or {_BDF!r}")
        self._registered: dict[uuid, xclbin] = {}
        self._loaded: hw_context | None = None

    def register_xclbin(self, binary: xclbin) -> uuid:
        if not isinstance(binary, xclbin):
            raise TypeError(f"register_xclbin takes an xclbin, not a {type(binary).__name__}")
        self._registered[binary.get_uuid()] = binary
        return binary.get_uuid()

    def load_xclbin(self, binary: xclbin | StrPath) -> uuid:
        identity = self.register_xclbin(binary if isinstance(binary, xclbin) else xclbin(binary))
        self._loaded = hw_context(self, identity)
        return identity

    def get_xclbin_uuid(self) -> uuid:
        """The uuid of what ``load_xclbin`` loaded last, or all zeros."""
        return self._loaded._binary.get_uuid() if self._loaded else uuid(_NO_UUID)

    def get_info(self, key: xrt_info_device) -> str:
        """A property as text. Reports are JSON, and empty where a CPU has nothing to report."""
        info = xrt_info_device
        answers: dict[int, str] = {
            info["name"]: DESCRIPTION,
            info.bdf: _BDF,
            info.interface_uuid: _NO_UUID,
            info.kdma: "0",
            info.max_clock_frequency_mhz: "0",
            info.m2m: "0",
            info.nodma: "0",
            info.offline: "0",
            info.platform: json.dumps({"name": DESCRIPTION}),
            info.host: json.dumps({"machine": platform.machine(), "cores": os.cpu_count()}),
            info.dynamic_regions: json.dumps(
                {"xclbin_uuids": [identity.to_string() for identity in self._registered]}
            ),
        }
        return answers.get(info(key), "{}")

    def __repr__(self) -> str:
        return f"<{DESCRIPTION}>"


class hw_context:
    """One loaded copy of an application, with cores of its own."""

    def __init__(self, device: device, uuid: uuid) -> None:
        if uuid not in device._registered:
            raise AppRunError(f"no xclbin with {uuid!r} is registered on the device")
        self._binary = device._registered[uuid]
        self._application = Application(self._binary._path)
        self._in_use = _forks.Lock()
        # Started runs keep their order: each waits for the end of the one before it.
        self._queue_lock = _forks.Lock()
        self._last_end: threading.Event | None = None
        _forks.watch(self)

    def _after_fork(self) -> None:
        self._last_end = None
