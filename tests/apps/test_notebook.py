"""The picture of the graph, and the controls."""

import io
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from examples.apps.edge_map import write_edge_detector
from tensorferry.apps import AppRunner
from tests.apps import graphs as g


@pytest.fixture
def shown(monkeypatch):
    pytest.importorskip("ipywidgets")
    objects = []
    monkeypatch.setattr("IPython.display.display", objects.append)
    return objects


def test_the_picture_has_every_kernel_and_an_animated_arrow_for_each_flow(tmp_path, monkeypatch):
    app = AppRunner(write_edge_detector(tmp_path, 4, 8))
    monkeypatch.chdir(tmp_path)
    app.save()
    svg = ElementTree.parse(tmp_path / "edges.svg")
    texts = {text.text for text in svg.findall(".//{*}text")}
    assert {"edges", "rgba2grayLine", "filter2dLine", "thresholdLine", "gray2rgbaLine"} <= texts
    assert {"1. picture, 32 bytes", "2. gray, 8 bytes"} <= texts
    assert len(svg.findall(".//{*}animateMotion")) == 4


def test_display_needs_no_handoff(xclbin, shown):
    xclbin.with_suffix(".json").unlink()
    AppRunner(xclbin).display()
    assert "thresholdLine" in shown[0].data


def test_sliders_span_their_types_and_drive_the_application(app, shown):
    assert app.rtpsliders(filters=["mode"]) is None
    level, peak = shown[0].children
    assert (level.description, level.min, level.value, level.max) == ("level", -32768, 100, 32767)
    level.value, peak.value = -1, 5
    assert (g.process(app, g.noise(64)) == 5).all()
    for dtype, top in {"uint8_t": 255, "uint16_t": 65535, "uint32_t": 4294967295}.items():
        app.rtps["p2"]["peak"]["dtype"] = dtype
        app.rtpsliders()
        assert (shown[-1].children[1].min, shown[-1].children[1].max) == (0, top)


def test_each_dropdown_uses_its_own_options(app, shown):
    app.p2.peak.value = 1
    app.rtpwidgets(
        {
            "level": {"type": "slider", "min": 0, "max": 200, "name": "Level"},
            "peak": {"type": "dropdown", "options": ["a", "b", "c"]},
            "mode": {"type": "dropdown", "options": ["c", "a"]},
        }
    )
    level, peak, mode = shown[0].children
    assert (level.description, peak.value, mode.value) == ("Level", "b", "c")
    level.value, peak.value, mode.value = 7, "c", "a"
    assert [each["seq_ref"].value for each in app.rtps["p2"].values()] == [7, 2, 1]


@pytest.mark.parametrize(
    "description",
    [
        {"type": "dropdownpair", "pair": "peak", "options": [("A", [100, 255]), ("B", [3, 90])]},
        {"type": "rangeslider", "rangehigh": "peak", "min": 0, "max": 255},
        {"type": "hueslider", "rangehigh": "peak", "min": 0, "max": 255, "step": 3},
    ],
)
def test_controls_for_two_parameters(app, shown, description):
    app.rtpwidgets({"level": description})
    control = shown[0].children[0]
    assert list(control.value) == [100, 255]
    control.value = [3, 90]
    assert (app.p2.level.value, app.p2.peak.value) == (3, 90)
    app.close()
    control.value = [100, 255]
    assert app.p2.level.value == 3


def test_the_hue_bar_follows_its_slider(app, shown):
    image = pytest.importorskip("PIL.Image")
    app.rtpwidgets({"level": {"type": "hueslider", "rangehigh": "peak", "min": 0, "max": 255}})
    slider, bar = shown[0].children
    slider.value = (60, 110)
    line = np.asarray(image.open(io.BytesIO(bar.value)), dtype=int)[8]
    assert np.allclose(line[[20, 85, 200]], [[255] * 3, [0, 255, 0], [255] * 3], atol=20)


def test_a_bad_description_is_named(app, shown):
    with pytest.raises(ValueError, match="level has the type 'knob'"):
        app.rtpwidgets({"level": {"type": "knob"}})
    with pytest.raises(ValueError, match="slider for level needs 'max'"):
        app.rtpwidgets({"level": {"type": "slider", "min": 0}})


def test_a_missing_extra_says_what_to_install(app, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(ImportError, match=r"tensorferry\[widgets\]"):
        app.rtpsliders()
