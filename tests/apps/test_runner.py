"""AppRunner and its buffers."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorferry.apps import AppRunError, AppRunner, PynqBuffer, register_kernel
from tests.apps import graphs as g

DATA = g.noise(64)
EXPECTED = np.where(DATA > 100, 255, 0)


def test_a_forgotten_sync_shows(app):
    source, target = app.allocate(64), app.allocate(64)
    source[:] = DATA
    app.call(source, target)
    target.sync_from_npu()
    assert not target.any()
    source[:1].sync_to_npu()
    app.call(source, target)
    assert not target.any()
    target[:1].sync_from_npu()
    assert np.array_equal(target, EXPECTED)


def test_parameters_have_names_and_take_effect_at_the_next_call(app):
    level = app.p2.level
    assert app.rtps["p2"]["level"] == {"seq_ref": level, "dtype": "int16_t", "init_val": 100}
    assert np.array_equal(g.process(app, DATA), EXPECTED)
    level.value = -3
    assert (g.process(app, DATA) == 255).all()
    app.p2.peak = 9
    app._refresh_sequence()  # As Riallto's programs do.
    assert (g.process(app, DATA) == 9).all()
    app.rtpupdate(level, 0x10000 + 50)  # The core narrows it to 16 bits.
    app.dropdownrtpupdate(app.p2.mode, ["binary", "inverted"], "inverted")
    assert np.array_equal(g.process(app, DATA), np.where(DATA > 50, 0, 9))


def test_a_wrong_name_lists_the_right_ones(app):
    assert "p2" in dir(app)
    with pytest.raises(AttributeError, match="it has: p2"):
        _ = app.p3
    with pytest.raises(AttributeError, match="level, peak, mode"):
        _ = app.p2.levels


def test_a_kernels_name_cannot_hide_a_method(load):
    app = load(g.thresholder().replace('"p2"', '"call"'))
    app.rtps["call"]["peak"]["seq_ref"].value = 1
    assert np.array_equal(g.process(app, DATA), DATA > 100)


def test_what_a_runner_says_about_itself(app, xclbin):
    assert str(app.Signature) == (
        "(instr: 'char *', ninstr: 'uint64_t', in_: 'char *', tmp: 'char *', out: 'char *')"
    )
    assert app.metadata["kernels"]._repr_json_()[0]["p2"]["tloc"] == [0, 2]
    assert (app.xclbin_name, app.kernel_name) == (str(xclbin), "app")
    assert app.kernel.group_id(0) == 1
    assert "host versions of the kernels; not bit-exact" in repr(app)


def test_runners_share_a_device_but_not_their_parameters(app, xclbin):
    other = AppRunner(xclbin)
    other.p2.peak.value = 1
    assert other.device is app.device
    assert np.array_equal(g.process(other, DATA), DATA > 100)
    assert np.array_equal(g.process(app, DATA), EXPECTED)


def test_threads_can_share_a_runner(app):
    frames = [g.noise(64, seed=seed) for seed in range(100)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda frame: g.process(app, frame), frames))
    assert np.array_equal(results, np.where(np.array(frames) > 100, 255, 0))


def test_allocate(app):
    buffer = app.allocate([2, np.int64(3)], np.float32, cacheable=True, param=1, target=2)
    assert (type(buffer), buffer.shape, buffer.bo.size()) == (PynqBuffer, (2, 3), 24)
    assert buffer.cacheable and buffer[1:].cacheable and not app.allocate(1).cacheable
    for shape, dtype in [(0, "u1"), ((-2, -2), "u1"), (4, object)]:
        with pytest.raises(ValueError, match="cannot have the shape"):
            app.allocate(shape, dtype)


def test_views_keep_the_buffer_object_and_copies_do_not(app):
    buffer = original = app.allocate((4, 4))
    buffer += 1
    assert buffer is original
    assert all(view.bo is buffer.bo for view in (buffer[1:], buffer.T, buffer.view("u4")))
    copies = [buffer.copy(), buffer[[0, 1]], buffer.astype("f4"), copy.deepcopy(buffer)]
    copies.append(pickle.loads(pickle.dumps(buffer)))
    for each in copies:
        with pytest.raises(AppRunError, match="is a copy"):
            each.sync_to_npu()
    assert type(buffer + 1) is np.ndarray
    buffer.free_memory()
    assert all(each.bo is None and (each == 1).all() for each in copies)


@pytest.mark.parametrize(
    "use",
    [
        lambda buffer: buffer[0],
        lambda buffer: buffer.__setitem__(0, 1),
        lambda buffer: buffer + 1,
        lambda buffer: np.concatenate([buffer]),
        lambda buffer: buffer.astype("f4"),
        lambda buffer: buffer.copy(),
        lambda buffer: buffer.tobytes(),
        lambda buffer: buffer.sum(),
        lambda buffer: buffer.sync_to_npu(),
        lambda buffer: buffer.sync_from_npu(),
        list,
        pickle.dumps,
    ],
)
def test_a_freed_buffer_and_its_views_raise(app, use):
    buffer = app.allocate(64)
    view = buffer[8:]
    buffer.free_memory()
    for array in (buffer, view):
        assert repr(array) == str(array) == "<Freed buffer object>"
        with pytest.raises(RuntimeError, match="freed"):
            use(array)


def test_a_slice_passes_only_its_own_bytes(app):
    frames = app.allocate((3, 64))
    frames[1] = DATA
    frames.sync_to_npu()
    app.call(frames[1], frames[2])
    frames.sync_from_npu()
    assert np.array_equal(frames, [np.zeros(64), DATA, EXPECTED])


def test_bad_arguments_are_named(app):
    good, freed = app.allocate(64), app.allocate(64)
    freed.free_memory()
    for arguments, error, cause in [
        ((good, app.allocate(60)), AppRunError, "buffer 1 is too small: it has 60 bytes"),
        ((good,), AppRunError, "buffer 1 .* did not pass"),
        ((good, freed), AppRunError, "freed"),
        ((good, good.copy()), AppRunError, "is a copy"),
        ((good, app.allocate(128)[::2]), AppRunError, "strided view"),
        ((DATA, good), TypeError, "argument 0 is a ndarray"),
        ((good,) * 4, TypeError, "3 buffers at most"),
    ]:
        with pytest.raises(error, match=cause):
            app.call(*arguments)


def test_deleting_a_runner_frees_its_buffers_at_once(xclbin):
    gc.disable()
    try:
        app = AppRunner(xclbin)
        buffer = app.allocate(64)
        app.call(buffer, buffer)
        del app
        assert str(buffer) == "<Freed buffer object>"
    finally:
        gc.enable()


def test_a_runner_does_not_keep_dropped_buffers(app):
    source, target = app.allocate(64), app.allocate(64)
    app.call(source, target)
    memories = [weakref.ref(buffer.bo._device.base) for buffer in (source, target)]
    del source, target
    assert [memory() for memory in memories] == [None, None]


def test_a_closed_runner_raises(app):
    app.close()
    for use in (lambda: app.allocate(4), app.call):
        with pytest.raises(AppRunError, match="closed"):
            use()


def test_register_kernel_needs_a_name():
    with pytest.raises(TypeError, match="kernel's name"):
        register_kernel(lambda x, y: None)
