"""The handoff, the xclbin, the graph and the writer."""

import json
import random
from contextlib import suppress

import numpy as np
import pytest

from tensorferry.apps import AppFileError, AppRunError, AppRunner, write_application
from tensorferry.apps._formats import xclbin as container
from tests.apps import graphs as g


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def builder_handoff():
    """What AppBuilder would write for the ``xclbin`` fixture, had it parameters first."""
    ports = {
        name: {
            "name": name,
            "direction": "in",
            "c_dtype": "uint8_t",
            "ctype": "rtp",
            "value": value,
        }
        for name, value in {"level": 7, "peak": 9, "mode": 0}.items()
    }
    ports["x"] = {"name": "x", "ctype": None, "shape": [16], "dtype": "<not serialisable>"}
    buffer = {"tloc": None, "ktype": "buffer", "ports": {}}
    ends = [("itbuffer_0", "mtbuffer_0"), ("mtbuffer_0", "limit_0"), ("user", "limit_0")]
    return {
        "application": "app",
        "kernels": {
            "itbuffer_0": {"name": "itbuffer_0", "type": "IT", **buffer},
            "mtbuffer_0": {"name": "mtbuffer_0", "type": "MT", "mtmode": "passthrough", **buffer},
            "key": {"name": "limit_0", "type": "CT", "tloc": [0, 2], "ports": ports},
        },
        "connections": {f"{a}___{b}": {"srckernel": a, "sinkkernel": b} for a, b in ends},
        "sequence": [],
    }


def test_the_builders_handoff_names_parameters_and_gives_defaults(xclbin, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(builder_handoff()), encoding="utf-8-sig")
    app = AppRunner(xclbin, handoff=tmp_path / "other.json")
    assert list(app.rtps) == ["limit_0"]
    assert app.limit_0._tloc == (0, 2)
    data = np.arange(64, dtype=np.uint8)
    assert np.array_equal(g.process(app, data), np.where(data > 7, 9, 0))


def test_without_a_handoff_the_sequence_is_sent_as_it_is(xclbin):
    xclbin.with_suffix(".json").unlink()
    app = AppRunner(xclbin)
    assert (app.rtps, app.kernel_name, app.handoff) == ({}, "app", None)
    assert app.metadata == {"application": "app", "kernels": {}}
    # The placeholders mean level 0, peak 1 and mode 2, which caps every byte at the level.
    assert not g.process(app, g.noise(64)).any()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"kernels": {', '"kernels": {,', "not valid JSON"),
        ('"application"', '"name"', "needs text named 'application'"),
        ('"application": "app"', '"application": "other"', "is not its handoff"),
        ('"tloc"', '"place"', "not placed on a tile"),
        ('"CT"', '"XT"', "not CT, MT or IT"),
        ('"value": 100', '"value": "<not serialisable>"', "p2.level must be an integer"),
        ('"value": 100', '"value": 1000000000000', "does not fit"),
    ],
)
def test_a_bad_default_handoff_is_not_ignored(xclbin, old, new, cause):
    edit(xclbin.with_suffix(".json"), old, new)
    with pytest.raises(ValueError, match=f"app.json.*{cause}"):
        AppRunner(xclbin)


@pytest.mark.parametrize("suffix", [".xclbin", ".seq", ".mlir"])
def test_a_missing_file_is_named(xclbin, suffix):
    xclbin.with_suffix(suffix).unlink()
    with pytest.raises(FileNotFoundError, match=f"app{suffix}"):
        AppRunner(xclbin)


def test_a_handoff_that_was_asked_for_must_exist(xclbin):
    with pytest.raises(FileNotFoundError, match=r"absent\.json"):
        AppRunner(xclbin, handoff="absent.json")


@pytest.mark.parametrize("suffix", [".xclbin", ".seq", ".json", ".mlir"])
def test_a_file_cut_off_anywhere_is_named(xclbin, suffix):
    path = xclbin.with_suffix(suffix)
    data = path.read_bytes().rstrip()
    for length in range(0, len(data), max(1, len(data) // 150)):
        path.write_bytes(data[:length])
        with pytest.raises((AppFileError, AppRunError), match=f"app{suffix}"):
            g.process(AppRunner(xclbin), g.noise(64))


@pytest.mark.parametrize("suffix", [".xclbin", ".seq", ".json", ".mlir"])
@pytest.mark.filterwarnings("ignore:.*different memory groups")
def test_damage_gives_only_our_own_errors(xclbin, suffix):
    path, chance = xclbin.with_suffix(suffix), random.Random(0)
    data, refused = path.read_bytes(), 250
    for _ in range(refused):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] = chance.choice(b'019F%@"{}[],-x \xff')
        path.write_bytes(damaged)
        with suppress(AppFileError, AppRunError):
            g.process(AppRunner(xclbin), g.noise(64))
            refused -= 1
    assert refused > 25


def test_a_file_of_another_kind_is_not_an_xclbin(xclbin):
    with pytest.raises(RuntimeError, match=r"app\.seq: Invalid xclbin"):
        AppRunner(xclbin.with_suffix(".seq"))


def test_the_application_is_found_among_other_kernels(tmp_path, monkeypatch):
    describe = container._describe_kernel
    other = b'<kernel name="vadd"><arg name="in1" type="void*"/><instance name="vadd_1"/></kernel>'
    monkeypatch.setattr(
        container,
        "_describe_kernel",
        lambda *arguments: describe(*arguments).replace(b"</core>", other + b"</core>"),
    )
    path = write_application(tmp_path / "app", g.thresholder())
    path.with_suffix(".json").unlink()
    app = AppRunner(path)
    assert (app.kernel_name, len(app.Signature.parameters)) == ("app", 5)

    path.write_bytes(path.read_bytes().replace(b'"Riallto"', b'"nothing"'))
    with pytest.raises(RuntimeError, match="no kernel with a Riallto instance"):
        AppRunner(path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("arith.trunci", "arith.muli", r"line \d+: unknown graph operation arith.muli"),
        ("AIE.tile(0, 5)", "AIE.lock(%t0)", "line 7: unknown graph operation AIE.lock"),
        ("AIEX.ipu.sync", "AIEX.ipu.nap", "unknown graph operation AIEX.ipu.nap"),
        ("@thresholdLine", "@sharpen", "unknown kernel sharpen.*register_kernel"),
        (", %mode)", ")", "does not take the 5 arguments"),
        ("%level16, %peak", "%nothing, %peak", "%nothing is not defined"),
        ("%level16, %peak", "%x_view, %peak", "%x_view is not an integer"),
        ("%peak =", "%level =", "%level is defined twice"),
        ("acquire @in(", "acquire @gone(", "no FIFO named gone"),
        ("acquire @in(Consume", "acquire @in(Produce", "not a producer of in"),
        ("%x_view[0]", "%x_view[1]", "none at 1"),
        ("memref<16xui8>", "memref<99999999999xui8>", "unsupported type"),
        ("memref<16xui8>", "memref<0xui8>", "cannot hold"),
        ("AIE.core", g.link("in", "in out") + "AIE.core", "meet at one tile"),
        ("AIE.core", g.link("in", "out out") + "AIE.core", "one FIFO twice"),
    ],
)
def test_a_bad_graph_is_named_with_its_fault(xclbin, old, new, cause):
    edit(xclbin.with_suffix(".mlir"), old, new)
    with pytest.raises(AppFileError, match=f"app.mlir.*{cause}"):
        AppRunner(xclbin)


def test_comments_and_layout_do_not_change_a_graph(xclbin):
    path = xclbin.with_suffix(".mlir")
    text = path.read_text().replace("func.call", "// func.call @hidden(%x) {\nfunc.call")
    path.write_bytes(text.replace(", ", " ,\n\t").replace("\n", "\r\n").encode("utf-8-sig"))
    data = g.noise(64)
    assert np.array_equal(g.process(AppRunner(xclbin), data), np.where(data > 100, 255, 0))


def test_the_writer_leaves_nothing_of_an_application_that_it_refuses(tmp_path):
    passthrough = g.fifo("in", 0, 1, 4) + g.fifo("out", 1, 0, 4) + g.link("in", "out")
    for name, host, cause in [
        ("app", [], "moves data"),
        ("app", [g.transfer(0, "in", (1, 1, 2, 2000), (0, 0, 4000))], "wrap0 = 2000"),
        ("app", [g.parameter(2, 0, 1 << 40), *g.through(4)], "32 bits"),
        ("a" * 60, g.through(4), "too long"),
    ]:
        with pytest.raises(AppFileError, match=cause):
            write_application(tmp_path / name, g.design(passthrough, host=host))
    assert not list(tmp_path.iterdir())
