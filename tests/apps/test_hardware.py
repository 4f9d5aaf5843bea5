"""The path through the vendor's pyxrt, against a double that stands in for it and its NPU."""

import enum
import gc
import json
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from tensorferry.apps import AppRunError, AppRunner, AppTimeoutError, IPUAppAlreadyLoaded, pyxrt
from tests.apps import graphs as g
from tests.apps.test_files import builder_handoff

State = enum.Enum("State", {"COMPLETED": 4, "ERROR": 5, "TIMEOUT": 8})


class Buffer:
    flags = SimpleNamespace(cacheable="cacheable", host_only="host_only")

    def __init__(self, device, size, flags, group):
        self.placement, self.host, self.device = (flags, group), bytearray(size), bytearray(size)

    def size(self):
        return len(self.host)

    def map(self):
        return memoryview(self.host)

    def write(self, data, offset):
        self.map()[offset : offset + data.nbytes] = data.tobytes()

    def sync(self, direction):
        source, target = (self.host, self.device)[:: 1 if direction == "to" else -1]
        target[:] = source


class Run:
    """XRT aborts the process if a run is destroyed before it has ended."""

    def __init__(self, vendor):
        self.vendor, self.ended = vendor, False
        vendor.runs += 1

    def wait(self, milliseconds):
        time.sleep(0.001)
        self.ended = self.vendor.state != State.TIMEOUT
        return self.vendor.state

    def __del__(self):
        self.vendor.runs -= 1
        self.vendor.aborted |= not self.ended


class Vendor:
    """A pyxrt whose NPU reverses its input."""

    bo = Buffer
    xrt_info_device = SimpleNamespace(name="name")
    xclBOSyncDirection = SimpleNamespace(
        XCL_BO_SYNC_BO_TO_DEVICE="to", XCL_BO_SYNC_BO_FROM_DEVICE="from"
    )

    def __init__(self):
        self.name, self.state, self.refusal = "RyzenAI-npu1", State.COMPLETED, None
        self.groups = [1, -1, 0, 0, 0]
        self.runs, self.aborted = 0, False

    def device(self, index):
        return SimpleNamespace(get_info=lambda key: self.name, register_xclbin=lambda binary: None)

    def xclbin(self, path):
        return SimpleNamespace(get_uuid=lambda: path)

    def hw_context(self, device, uuid):
        if self.refusal:
            raise RuntimeError(self.refusal)

    def kernel(self, context, name):
        def start(instructions, count, source, target):
            self.instructions = instructions, count
            target.device[:] = source.device[::-1]
            return Run(self)

        start.group_id = self.groups.__getitem__
        return start


@pytest.fixture
def vendor(monkeypatch):
    gc.collect()  # Runners of earlier tests would share their device.
    monkeypatch.delenv("TENSORFERRY_APP_DEVICE")
    monkeypatch.setitem(sys.modules, "pyxrt", Vendor())
    return sys.modules["pyxrt"]


def test_the_npu_is_used_when_there_is_one_and_needs_no_graph(vendor, xclbin):
    xclbin.with_suffix(".mlir").unlink()
    with AppRunner(xclbin) as app:
        app.p2.level.value = -1
        assert pyxrt.bo is Buffer
        assert np.array_equal(g.process(app, g.noise(64)), g.noise(64)[::-1])
        instructions, count = vendor.instructions
        assert (instructions.device, count) == (app.sequence.buffer.tobytes(), 38)
        assert instructions.placement == ("cacheable", 1)
        assert app.allocate(4).bo.placement == ("host_only", 0)


def test_without_a_graph_the_picture_comes_from_the_handoff(vendor, xclbin, tmp_path):
    xclbin.with_suffix(".mlir").unlink()
    picture = tmp_path / "app.svg"
    AppRunner(xclbin).save(picture)
    assert ">p2<" in picture.read_text()
    xclbin.with_suffix(".json").write_text(json.dumps(builder_handoff()))
    AppRunner(xclbin).save(picture)
    assert "mtbuffer_0 to limit_0" in picture.read_text()
    xclbin.with_suffix(".json").unlink()
    with pytest.raises(FileNotFoundError, match=r"app\.mlir"):
        AppRunner(xclbin).save(picture)


@pytest.mark.parametrize(
    ("state", "error", "cause"),
    [(State.ERROR, AppRunError, "State.ERROR"), (State.TIMEOUT, AppTimeoutError, "timed out")],
)
def test_a_failed_run_is_not_silent(vendor, xclbin, state, error, cause):
    vendor.state = state
    with AppRunner(xclbin) as app, pytest.raises(error, match=f"app.xclbin.*{cause}"):
        app.call(app.allocate(4), app.allocate(4), timeout=0.05)


def test_a_run_that_times_out_is_kept_until_it_ends(vendor, xclbin):
    def call(app, timeout=0.02):
        app.call(app.allocate(4), app.allocate(4), timeout=timeout)

    with AppRunner(xclbin) as app:
        vendor.state = State.TIMEOUT
        for _ in range(2):
            with pytest.raises(AppTimeoutError):
                call(app)
        assert vendor.runs == 1
        vendor.state = State.COMPLETED
        call(app, 5)
        assert vendor.runs == 0
        vendor.state = State.TIMEOUT
        with pytest.raises(AppTimeoutError):
            call(app)
    del app
    gc.collect()
    assert (vendor.runs, vendor.aborted) == (1, False)


@pytest.mark.parametrize(
    ("refusal", "error"), [("Device or resource busy", IPUAppAlreadyLoaded), ("bad", AppRunError)]
)
def test_a_refusal_to_load(vendor, xclbin, refusal, error):
    vendor.refusal = refusal
    with pytest.raises(error, match=f"app.xclbin.*{refusal}"):
        AppRunner(xclbin)


def test_buffers_in_different_groups_give_a_warning(vendor, xclbin):
    vendor.groups[3] = 2
    with pytest.warns(UserWarning, match="different memory groups"):
        AppRunner(xclbin)


def test_the_fall_back_to_the_cpu_says_why_and_can_be_forbidden(vendor, monkeypatch, caplog):
    vendor.name = "xilinx_u250"
    monkeypatch.setenv("TENSORFERRY_APP_DEVICE", "npu")
    with pytest.raises(RuntimeError, match="'xilinx_u250' is not an NPU"):
        _ = pyxrt.device
    monkeypatch.setenv("TENSORFERRY_APP_DEVICE", "gpu")
    with pytest.raises(ValueError, match="auto, cpu or npu"):
        _ = pyxrt.device
    monkeypatch.setenv("TENSORFERRY_APP_DEVICE", "auto")
    monkeypatch.setitem(sys.modules, "pyxrt", None)
    assert pyxrt.bo is not Buffer and "CPU" in repr(pyxrt.device())
    (message,) = caplog.messages
    assert "host versions of the kernels" in message and "cannot be imported" in message
