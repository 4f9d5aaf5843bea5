"""The CPU device follows the graph and the instructions, whatever their shape."""

import threading
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensorferry.apps import (
    AppRunError,
    AppRunner,
    AppTimeoutError,
    register_kernel,
    write_application,
)
from tensorferry.apps._cpu import core, fifo
from tensorferry.apps._formats.dma import Descriptor
from tests.apps import graphs as g


@pytest.fixture(params=["line by line", "short strips", "long strips"])
def add(request, monkeypatch):
    """Registers the kernel add(out, *terms), in each of the ways that a loop can run."""
    if request.param == "short strips":
        monkeypatch.setattr(core, "_STRIP_BYTES", 50)

    @register_kernel("add", batched=request.param != "line by line")
    def _(out, *terms):
        out[...] = sum(terms)


def passthrough(words, element=4):
    parts = g.fifo("in", 0, 1, element), g.fifo("out", 1, 0, element), g.link("in", "out")
    return g.design(*parts, host=g.through(words))


def adder(row, source, target):
    """A core that adds its row's number."""
    return g.core(row, g.loop(g.step(source, target, g.call("add", "y", "x", f"c{row}"))))


def replace_descriptor(app, descriptor, runs=1):
    at = 2 * descriptor.argument
    app.sequence.operations[at].config[:] = descriptor.encode()
    app.sequence.operations[at + 1].config[2] &= ~(0xFF << 16)
    app.sequence.operations[at + 1].config[2] |= runs - 1 << 16


def addresses(d, runs):
    for run in range(runs):
        for k in range(d.length):
            rows, column = divmod(k, d.wrap0) if d.wrap0 else (0, k)
            plane, row = divmod(rows, d.wrap1) if d.wrap1 else (0, rows)
            iteration = (d.first_iteration + run) % d.iterations
            words = column * d.step0 + row * d.step1 + plane * d.step2
            yield d.offset // 4 + words + iteration * d.iteration_step


small = st.integers(1, 6)
wraps = st.integers(0, 4)


@settings(max_examples=300, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(
    fields=st.tuples(
        st.integers(1, 30), wraps.map(lambda n: 4 * n), wraps, st.integers(1, 2), wraps, small,
        st.integers(1, 30), st.integers(0, 2), st.integers(1, 3), small,
    ),
    runs=st.integers(1, 4),
    argument=st.integers(0, 1),
    element_words=st.integers(1, 12),
)  # fmt: skip
def test_descriptors_address_the_words_of_the_formula(load, fields, runs, argument, element_words):
    descriptor = Descriptor(0, argument, argument, *fields)
    where = list(addresses(descriptor, runs))
    app = load(passthrough(len(where), 4 * np.gcd(element_words, len(where))))
    replace_descriptor(app, descriptor, runs)
    words = np.arange(1, 1001, dtype=np.uint32)
    expected = np.zeros_like(words)
    for position, address in enumerate(where):
        source, target = (position, address) if argument else (address, position)
        expected[target] = words[source]
    assert np.array_equal(g.process(app, words, 4000).view(np.uint32), expected)


@pytest.mark.parametrize("strided", [False, True])
def test_split_and_join(load, add, strided):
    # Strided, each core gets one half of the frame; otherwise, every other line.
    shape = ((1, 6, 2, 4), (0, 4, 24)) if strided else (48,)
    app = load(
        g.design(
            g.fifo("in", 0, 1, 32) + g.fifo("a", 1, 2, 16) + g.fifo("b", 1, 3, 16),
            g.fifo("c", 2, 1, 16) + g.fifo("d", 3, 1, 16) + g.fifo("out", 1, 0, 32),
            g.link("in", "a b") + g.link("c d", "out") + adder(2, "a", "c") + adder(3, "b", "d"),
            host=[g.transfer(1, "out", *shape), g.transfer(0, "in", *shape)],
        )
    )
    data = g.noise(12, 16)
    added = np.repeat([2, 3], 6) if strided else np.tile([2, 3], 6)
    assert np.array_equal(g.process(app, data), data + added[:, None].astype(np.uint8))


def test_uneven_parts_and_links_that_change_the_element_size(load, add):
    app = load(
        g.design(
            g.fifo("in", 0, 1, 8) + g.fifo("wide", 1, 1, 12) + g.link("in", "wide"),
            g.fifo("a", 1, 2, 4) + g.fifo("b", 1, 3, 8) + g.link("wide", "a b"),
            g.fifo("c", 2, 1, 4) + g.fifo("d", 3, 1, 8) + g.fifo("out", 1, 0, 12),
            g.link("d c", "out") + adder(2, "a", "c") + adder(3, "b", "d"),
            host=g.through(30),
        )
    )
    data = g.noise(10, 12)
    assert np.array_equal(g.process(app, data), np.hstack([data[:, 4:] + 3, data[:, :4] + 2]))


def test_broadcast_and_a_core_that_feeds_itself(load, add):
    second = g.acquire("own", "Consume", "p") + g.acquire("in", "Consume", "q")
    second += g.acquire("out", "Produce", "r") + g.call("add", "r", "p", "q")
    second += g.release("own", "Consume") + g.release("in", "Consume") + g.release("out", "Produce")
    app = load(
        g.design(
            g.fifo("in", 0, [2, 3], 16) + g.fifo("mid", 2, 3, 16) + g.fifo("own", 3, 3, 16),
            g.fifo("out", 3, 0, 16) + adder(2, "in", "mid"),
            g.core(3, g.loop(g.step("mid", "own", g.call("add", "y", "x", "x")), second)),
            host=g.through(40),
        )
    )
    data = g.noise(10, 16)
    assert np.array_equal(g.process(app, data), 2 * (data + 2) + data)


def test_two_inputs_and_two_outputs(load, add):
    app = load(
        g.design(
            g.fifo("in", 0, 2, 8) + g.fifo("out", 2, 0, 8) + adder(2, "in", "out"),
            g.fifo("in2", 0, 3, 8) + g.fifo("out2", 3, 0, 8) + adder(3, "in2", "out2"),
            host=[*g.through(2), g.transfer(0, "in2", 40, offset=2), g.transfer(2, "out2", 40)],
        )
    )
    source, first, second = app.allocate(168), app.allocate(8), app.allocate(160)
    source[:] = g.noise(168)
    source.sync_to_npu()
    app.call(source, first, second)
    first.sync_from_npu(), second.sync_from_npu()
    assert np.array_equal(first, source[:8] + 2)
    assert np.array_equal(second, source[8:] + 3)


def test_a_window_slides_across_calls_even_if_the_input_is_reused(load, add):
    body = g.acquire("in", "Consume", "a", "b", "c") + g.acquire("out", "Produce", "y")
    body += g.call("add", "y", "a", "b", "c") + g.release("in", "Consume")
    parts = g.fifo("in", 0, 2, 4), g.fifo("out", 2, 0, 4)
    graph = g.design(
        *parts, g.core(2, g.loop(body, g.release("out", "Produce"))), host=g.through(20, 18)
    )
    app, stream = load(graph), g.noise(40, 4)
    expected = stream[:-2] + stream[1:-1] + stream[2:]
    source, target = app.allocate((20, 4)), app.allocate((18, 4))
    for call in range(2):
        source[:] = stream[20 * call : 20 * call + 20]
        source.sync_to_npu()
        app.call(source, target)
        target.sync_from_npu()
        assert np.array_equal(target, expected[18 * call : 18 * call + 18])


def test_several_elements_an_iteration(load, add):
    body = g.acquire("in", "Consume", "a", "b") + g.acquire("out", "Produce", "p", "q", "r")
    body += g.call("add", "p", "b") + g.call("add", "q", "a") + g.call("add", "r", "a", "b")
    body += g.release("in", "Consume", 2) + g.release("out", "Produce", 3)
    parts = g.fifo("in", 0, 2, 4), g.fifo("out", 2, 0, 4), g.core(2, g.loop(body))
    data = g.noise(10, 2, 4)
    a, b = data[:, 0], data[:, 1]
    result = g.process(load(g.design(*parts, host=g.through(20, 30))), data, (10, 3, 4))
    assert np.array_equal(result, np.stack([b, a, a + b], axis=1))


def test_a_feedback_loop_between_cores(load, add):
    seed = g.acquire("back", "Produce", "zero") + g.release("back", "Produce")
    summing = g.acquire("back", "Consume", "t") + g.call("add", "y", "x", "t")
    app = load(
        g.design(
            g.fifo("in", 0, 2, 4) + g.fifo("out", 2, [0, 3], 4) + g.fifo("back", 3, 2, 4),
            g.core(2, g.loop(g.step("in", "out", summing, g.release("back", "Consume")))),
            g.core(3, seed, g.loop(g.step("out", "back", g.call("add", "y", "x")))),
            host=g.through(9),
        )
    )
    data = g.noise(9, 4)
    assert np.array_equal(g.process(app, data), data.cumsum(axis=0, dtype=np.uint8))


def test_tile_memory_and_the_loop_counter_outlive_a_call(load, add):
    body = g.call("add", "total", "total", "x") + g.call("add", "y", "total", "i")
    app = load(g.one_core(body, before=["%total = memref.alloc() : memref<16xui8>\n"]))
    data = g.noise(8, 16)
    expected = data.cumsum(axis=0, dtype=np.uint8) + np.arange(8, dtype=np.uint8)[:, None]
    assert np.array_equal(np.vstack([g.process(app, half) for half in np.split(data, 2)]), expected)


def test_a_core_can_load_and_store_elements_itself(load):
    swap = g.load("first", "x") + "memref.store %first, %y[%c3] : memref<4xui8>\n"
    data = g.noise(5, 4)
    result = g.process(load(g.one_core(swap, line=4, lines=5)), data)
    assert np.array_equal(result, np.pad(data[:, :1], ((0, 0), (3, 0))))


def test_a_core_without_input_runs_only_as_far_as_needed(load, add):
    body = g.load("base", "p2") + g.acquire("out", "Produce", "y") + g.call("add", "y", "i", "base")
    parts = g.fifo("out", 2, 0, 4), g.core(2, g.loop(body, g.release("out", "Produce")))
    app = load(g.design(*parts, host=[g.parameter(2, 0, 10), g.transfer(1, "out", 3)]))
    assert g.process(app, g.noise(3, 4))[:, 0].tolist() == [10, 11, 12]
    app.p2.base.value = 50
    assert g.process(app, g.noise(3, 4))[:, 0].tolist() == [53, 54, 55]


def test_a_parameter_loaded_before_a_frame_is_that_of_its_own_call(load, add):
    lines = g.loop(g.step("in", "out", g.call("add", "y", "x", "k")), stop="c4", counter="j")
    parts = (
        g.fifo("in", 0, 2, 4),
        g.fifo("out", 2, 0, 4),
        g.core(2, g.loop(g.load("k", "p2"), lines)),
    )
    # The long detour gives the core many turns after its last line.
    detour = g.fifo("in2", 0, 3, 4), g.fifo("out2", 3, 0, 4), adder(3, "in2", "out2")
    host = [g.parameter(2, 0, 0), *g.through(4)]
    host += [g.transfer(0, "in2", 60), g.transfer(1, "out2", 60, offset=4)]
    app, data = load(g.design(*parts, *detour, host=host)), g.noise(64, 4)
    for value in (1, 2, 3):
        app.p2.k.value = value
        assert np.array_equal(g.process(app, data)[:4], data[:4] + value)


@pytest.mark.parametrize("order", [1, -1])
def test_one_buffer_can_be_both_input_and_output(load, add, order):
    host = [g.transfer(0, "in", 40), g.transfer(1, "out", 40, offset=4)][::order]
    parts = g.fifo("in", 0, 2, 16), g.fifo("out", 2, 0, 16), adder(2, "in", "out")
    app, data = load(g.design(*parts, host=host)), g.noise(176)
    buffer = app.allocate(176)
    buffer[:] = data
    buffer.sync_to_npu()
    app.call(buffer, buffer)
    buffer.sync_from_npu()
    assert np.array_equal(buffer[16:], data[:160] + 2)


def test_a_sequence_may_write_only_some_parameters(app, xclbin, tmp_path):
    data = g.noise(64)
    del app.sequence.operations[0]
    app.sequence.txt(tmp_path / "partial.seq")
    xclbin.with_suffix(".json").unlink()
    partial = AppRunner(xclbin, tmp_path / "partial.seq")
    assert np.array_equal(g.process(partial, data), np.where(data > 0, 255, 0))

    # Without the application's own sequence, two writes fit three slots in two ways.
    xclbin.with_suffix(".seq").unlink()
    with pytest.raises(AppRunError, match="cannot be matched"):
        g.process(AppRunner(xclbin, tmp_path / "partial.seq"), data)


def test_behaviour_does_not_follow_the_name(tmp_path):
    app = AppRunner(write_application(tmp_path / "edge_detect_720p", passthrough(16)))
    assert np.array_equal(g.process(app, g.noise(64)), g.noise(64))


def test_a_batched_kernel_gets_many_lines_and_a_plain_one_single_lines(load):
    for batched, expected in [(True, [(4, 16)]), (False, [(16,)] * 4)]:
        shapes = []
        register_kernel("look", batched=batched)(lambda x, y, seen=shapes: seen.append(x.shape))
        g.process(load(g.one_core(g.call("look", "x", "y"))), g.noise(64))
        assert shapes == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (g.call("divide", "x", "y"), r"kernel divide on tile \(0, 2\) raised ZeroDivisionError"),
        (g.call("returns", "x", "y"), "must write into its output"),
        (g.call("bitwiseORLine", "y", "y", "x", "n"), "read-only"),
        (g.call("median1DLine", "x", "y", "forever"), "4294967295 bytes of a line of 16"),
        (g.release("in", "Consume"), "releases 1 elements of in but holds 0"),
        (g.load("v", "p2", "c4"), "index 4 of 4 in %p2"),
        ("memref.store %n, %x[%c0] : memref<16xui8>\n", "which it consumes"),
        (g.acquire("in", "Consume", *"abcde"), r"stalled with 64 bytes .* \(0, 2\) waits for in"),
    ],
)
def test_a_failed_run_names_its_cause(load, body, cause):
    register_kernel("divide")(lambda x, y: 1 // 0)
    register_kernel("returns")(lambda x, y: x + 1)
    with pytest.raises(AppRunError, match=f"app.xclbin.*{cause}"):
        g.process(load(g.one_core(body)), g.noise(64))


@pytest.mark.parametrize(
    ("operation", "word", "value", "cause"),
    [
        (0, 0, 0x0E000000, "unknown opcode 14"),
        (0, 0, 0x05000000, "opcode 5 has no known meaning"),
        (0, 3, 2, "not a multiple of 4"),
        (0, 3, 4, "buffer 0 is too small: it has 64 bytes, and descriptor 0 needs 68"),
        (0, 9, 0, "not marked valid"),
        (0, 9, 0x06000000, "chaining"),
        (1, 1, 0x1D21C, "input channel 1"),
        (1, 1, 0x1234, "register 0x1234"),
        (1, 2, 9, "descriptor 9 is started before"),
        (3, 2, 1, "token that output channel 0 of column 0 will never send"),
        (4, 0, 0x03000001, "token that input channel 0"),
    ],
)
def test_bad_instructions_name_their_cause(load, operation, word, value, cause):
    app = load(passthrough(16))
    app.sequence.operations[operation].config[word] = value
    with pytest.raises(AppRunError, match=f"app.seq.*{cause}"):
        g.process(app, g.noise(64))


@pytest.mark.parametrize("fault", [OSError, KeyboardInterrupt])
def test_the_call_after_a_failed_one_starts_afresh(load, fault):
    @register_kernel("copy")
    def _(x, y):
        if x[0] == 255:
            raise fault
        y[:] = x

    app, data = load(g.one_core(g.call("copy", "x", "y"))), np.arange(64, dtype=np.uint8)
    with pytest.raises(AppRunError if fault is OSError else fault):
        g.process(app, data + 223)
    assert np.array_equal(g.process(app, data), data)


def test_a_descriptor_cannot_repeat_without_bound(load):
    app = load(passthrough(16))
    replace_descriptor(app, Descriptor(0, 0, 0, 1 << 30, wrap0=1000, wrap1=1000))
    with pytest.raises(AppRunError, match="repeats itself to move 4294967296 bytes"):
        g.process(app, g.noise(16384))


def test_an_output_cannot_overwrite_itself_without_bound(load):
    app = load(
        g.design(
            g.fifo("in", 0, 1, 16),
            g.fifo("out", 1, 0, 16),
            g.link("in", "out"),
            host=[g.transfer(0, "in", 16), g.transfer(1, "out", (1, 500, 500, 2), (0, 1, 1))],
        )
    )
    with pytest.raises(AppRunError, match="overwrites its own output"):
        g.process(app, g.noise(16384))


def test_a_call_behind_another_call_has_its_own_timeout(load):
    entered, gate = threading.Event(), threading.Event()

    @register_kernel("block")
    def _():
        entered.set()
        gate.wait(60)

    app = load(g.one_core(g.call("block")))
    buffer = app.allocate(64)
    (first := threading.Thread(target=app.call, args=(buffer, buffer))).start()
    assert entered.wait(10)
    with pytest.raises(AppTimeoutError, match="behind another call"):
        app.call(buffer, buffer, timeout=0.05)
    gate.set()
    first.join()


def test_a_call_behind_a_run_that_never_ends_times_out(load):
    running = threading.Event()
    register_kernel("announce")(running.set)
    app = load(g.one_core(g.call("announce"), g.loop(counter="j")))
    words, buffer = app.sequence.buffer, app.allocate(64)
    instructions = app.allocate(words.shape, words.dtype)
    instructions[:] = words
    instructions.sync_to_npu()
    run = app.kernel(instructions.bo, len(words), buffer.bo, buffer.bo)
    assert running.wait(10)
    with pytest.raises(AppTimeoutError):
        app.call(buffer, buffer, timeout=0.05)
    run.abort()
    assert run.wait().name == "ERT_CMD_STATE_ABORT"


def test_a_graph_that_spins_times_out(load):
    app = load(g.one_core(g.loop(counter="j")))
    started = time.monotonic()
    with pytest.raises(AppTimeoutError, match=r"app\.xclbin.*timed out after 0\.1 s"):
        app.call(app.allocate(64), app.allocate(64), timeout=0.1)
    assert time.monotonic() - started < 2


def test_elements_that_nobody_reads_do_not_fill_the_memory(load, monkeypatch):
    monkeypatch.setattr(fifo, "_LARGEST_BACKLOG", 100)
    app = load(passthrough(16).replace("(%t0, {%t1}", "(%t0, {%t1, %t4}"))
    with pytest.raises(AppRunError, match=r"\(0, 4\) has left 32 elements of in unread"):
        for _ in range(3):
            g.process(app, g.noise(64))
