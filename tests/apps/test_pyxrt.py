"""The pyxrt classes of the CPU device."""

import json
import os
import queue
import threading

import numpy as np
import pytest

from tensorferry.apps import Sequence, pyxrt, register_kernel, write_application
from tests.apps import graphs as g
from tests.support.process import in_fork

TO_DEVICE, FROM_DEVICE = 0, 1


def device_buffer(device, data):
    buffer = pyxrt.bo(device, data.nbytes, pyxrt.bo.host_only, 0)
    buffer.write(data, 0)
    buffer.sync(TO_DEVICE)
    return buffer


@pytest.fixture
def prepare(tmp_path):
    """Gives a kernel that runs a function on each line, and arguments to call it with."""

    def prepare(function):
        register_kernel("body")(function)
        path = write_application(tmp_path / "app", g.one_core(g.call("body", "x", "y")))
        device = pyxrt.device(0)
        kernel = pyxrt.kernel(device, device.load_xclbin(str(path)), "app", pyxrt.kernel.shared)
        words = Sequence(path.with_suffix(".seq")).buffer
        instructions, *buffers = (device_buffer(device, a) for a in (words, *g.noise(2, 64)))
        return kernel, (instructions, len(words), *buffers)

    return prepare


def invert(x, y):
    y[:] = ~x


def test_an_application_runs_through_the_plain_classes(prepare):
    kernel, arguments = prepare(invert)
    assert [kernel.group_id(i) for i in range(5)] == [1, -1, 0, 0, 0]
    assert kernel(*arguments).wait() == pyxrt.ert_cmd_state.ERT_CMD_STATE_COMPLETED
    arguments[3].sync(FROM_DEVICE)
    assert bytes(arguments[3].map()) == (~g.noise(2, 64)[0]).tobytes()


def test_a_run_is_asynchronous_and_can_be_repeated(prepare):
    gate, ends, states = threading.Event(), queue.Queue(), pyxrt.ert_cmd_state
    kernel, arguments = prepare(lambda x, y: gate.wait(10) and None)
    run = pyxrt.run(kernel)
    for index, argument in enumerate(arguments):
        run.set_arg(index, argument)
    run.add_callback(states.ERT_CMD_STATE_COMPLETED, lambda *given: ends.put(given), "data")
    assert run.state() == states.ERT_CMD_STATE_NEW
    run.start()
    behind = kernel(*arguments)
    assert run.wait(10) == states.ERT_CMD_STATE_TIMEOUT
    with pytest.raises(RuntimeError, match="already running"):
        run.start()
    behind.abort()
    gate.set()
    assert behind.wait() == states.ERT_CMD_STATE_ABORT
    assert run.state() == states.ERT_CMD_STATE_COMPLETED
    run.start()
    assert [ends.get(timeout=10) for _ in range(2)] == [(run, 4, "data")] * 2


def test_a_child_forked_during_a_run_is_told_so_and_can_start_its_own(prepare):
    entered, gate, parent = threading.Event(), threading.Event(), os.getpid()
    states = pyxrt.ert_cmd_state

    def block_the_parent(x, y):
        if os.getpid() == parent:
            entered.set()
            gate.wait(60)

    kernel, arguments = prepare(block_the_parent)
    run = kernel(*arguments)
    assert entered.wait(10)

    def in_child():
        assert run.wait() == states.ERT_CMD_STATE_ERROR and "fork" in str(run.error)
        assert kernel(*arguments).wait() == states.ERT_CMD_STATE_COMPLETED

    status = in_fork(in_child)
    gate.set()
    assert (status, run.wait()) == (0, states.ERT_CMD_STATE_COMPLETED)


def test_a_failed_run_has_a_state_and_a_cause(prepare):
    kernel, (instructions, count, *buffers) = prepare(lambda x, y: exit())
    unsynced = pyxrt.bo(pyxrt.device(), instructions.size(), pyxrt.bo.cacheable, 1)
    unsynced.write(instructions.map(), 0)
    for arguments, cause in [
        ((instructions, count, *buffers), "SystemExit"),
        ((unsynced, count, *buffers), "synced"),
        ((instructions, count + 1, *buffers), "do not hold"),
        (buffers, "first arguments"),
    ]:
        run = kernel(*arguments)
        assert run.wait() == pyxrt.ert_cmd_state.ERT_CMD_STATE_ERROR
        assert cause in repr(run.error)


def test_misuse_raises(prepare, xclbin):
    kernel, _ = prepare(invert)
    device = pyxrt.device()
    identity = pyxrt.xclbin(xclbin).get_uuid()
    for misuse, error, cause in [
        (lambda: kernel(1.5), TypeError, "bo or an int"),
        (lambda: kernel.group_id(5), IndexError, "none at 5"),
        (lambda: pyxrt.run().start(), RuntimeError, "no kernel"),
        (lambda: pyxrt.run(kernel).wait(), RuntimeError, "not been started"),
        (lambda: pyxrt.device(1), RuntimeError, "no device 1"),
        (lambda: pyxrt.uuid("abc"), ValueError, "not a UUID"),
        (lambda: pyxrt.hw_context(device, identity), RuntimeError, "registered"),
        (lambda: pyxrt.kernel(device, device.load_xclbin(xclbin), "b"), RuntimeError, "named 'b'"),
        (lambda: pyxrt.xclbin("no"), RuntimeError, "Failed to open file 'no' for reading"),
        (lambda: pyxrt.bo(device, 0, 0, 0), RuntimeError, "size 0"),
        (lambda: pyxrt.bo(device, 4, pyxrt.bo.device_only, 0).map(), RuntimeError, "no host"),
    ]:
        with pytest.raises(error, match=cause):
            misuse()


def test_buffers_and_their_parts():
    whole = device_buffer(pyxrt.device(), np.arange(8, dtype=np.uint8))
    part = pyxrt.bo(whole, 4, 2)
    assert (part.size(), part.address() - whole.address()) == (4, 2)
    part.write(b"\xff\xfe\xfd", 1)
    part.sync(TO_DEVICE, 1, 2)
    assert whole.read(3, 3).tolist() == [-1, -2, -3]
    whole.sync(FROM_DEVICE)
    assert list(whole.map()) == [0, 1, 2, 3, 254, 5, 6, 7]
    for beyond, message in [
        (lambda: part.write(b"12", 3), "attempting to write past buffer size"),
        (lambda: part.read(1, -1), "attempting to read past buffer size"),
        (lambda: part.sync(TO_DEVICE, 5, 0), "attempting to sync past buffer size"),
        (lambda: pyxrt.bo(part, 4, 1), "sub buffer size and offset"),
    ]:
        with pytest.raises(RuntimeError, match=f"{message}: Invalid argument"):
            beyond()


def test_what_an_xclbin_and_the_device_report(xclbin):
    binary, info = pyxrt.xclbin(xclbin), pyxrt.xrt_info_device
    assert [(k.get_name(), k.get_num_args()) for k in binary.get_kernels()] == [("app", 5)]
    assert [(m.get_index(), m.get_tag()) for m in binary.get_mems()] == [(0, "HOST"), (1, "SRAM")]
    assert binary.get_axlf() == xclbin.read_bytes()
    device = pyxrt.device(pyxrt.device().get_info(info.bdf))
    assert set(device.get_xclbin_uuid().to_string()) == {"0", "-"}
    device.load_xclbin(binary)
    assert device.get_xclbin_uuid() == pyxrt.uuid(binary.get_uuid().to_string())
    assert "host versions" in device.get_info(info.name)
    assert json.loads(device.get_info(info.thermal)) == {}
    assert (info.name.name, info.name.value, str(info.vmr)) == ("name", 5, "xrt_info_device.vmr")


@pytest.mark.parametrize("kind", ["xclbinip", "xclbinkernel", "xclbinmem"])
def test_vectors(kind):
    a, b, c = (getattr(pyxrt.xclbin, kind)() for _ in range(3))
    vector = getattr(pyxrt, f"{kind}_vector")()
    vector.append(x=a)
    vector.extend(L=iter([b]))
    vector.insert(i=0, x=c)
    with pytest.raises(TypeError, match="cannot hold a str"):
        vector.append("a")
    assert (vector.pop(i=0), vector.pop(), list(vector)) == (c, b, [a])
