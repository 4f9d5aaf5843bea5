"""Riallto's own twelve applications, against OpenCV and against records of its tools."""

import hashlib
import json
from xml.etree import ElementTree

import numpy as np
import pytest

from tensorferry.apps import AppRunner, Sequence, pyxrt, write_application
from tensorferry.apps._formats.operations import RTPOp
from tests.apps import graphs as g
from tests.support.outside import vendor_file

NAMES = [
    "color_detect",
    "color_threshold_v1",
    "color_threshold_v2",
    "denoise_data_parallel",
    "denoise_task_parallel",
    "edge_detect",
]
SIZES = {"720p": (720, 1280), "1080p": (1080, 1920)}


@pytest.fixture
def cv2():
    return pytest.importorskip("cv2")


@pytest.fixture(params=SIZES)
def size(request):
    return request.param


@pytest.fixture
def frame(size):
    return g.noise(*SIZES[size], 4)


@pytest.fixture
def open_app(riallto, size):
    return lambda name: AppRunner(riallto / f"{name}_{size}.xclbin")


def digest(words):
    return hashlib.sha256(np.array(words, "<u4").tobytes()).hexdigest()


def assert_agrees(result, expected, share=0.995):
    assert len(np.unique(expected[:8])) > 1
    assert (result == expected).mean() >= share


@pytest.mark.parametrize("name", NAMES)
def test_sequences_round_trip_word_for_word(riallto, name, size, tmp_path):
    path = riallto / f"{name}_{size}.seq"
    words = [int(line, 16) for line in path.read_text().split()]
    for annotated in (False, True):
        Sequence(path).txt(tmp_path / "copy.seq", annotated)
        assert Sequence(tmp_path / "copy.seq").bin == words


@pytest.mark.parametrize("name", NAMES)
def test_the_writer_compiles_the_same_transfers_as_the_vendor(riallto, name, size, tmp_path):
    stem = riallto / f"{name}_{size}"
    ours = write_application(tmp_path / "copy", stem.with_suffix(".mlir").read_text())
    written, shipped = (
        [op.bin for op in Sequence(path.with_suffix(".seq")).operations if type(op) is not RTPOp]
        for path in (ours, stem)
    )
    assert written == shipped


@pytest.mark.parametrize("name", NAMES)
def test_files_are_read_as_the_vendors_tools_read_them(riallto, name):
    record = json.loads(vendor_file(f"riallto-expected/{name}_720p.json").read_text())
    path = riallto / f"{name}_720p.xclbin"

    sequence = Sequence(path.with_suffix(".seq"))
    operations = []
    for op in sequence.operations:
        fields = {key: value for key, value in vars(op).items() if key != "config"}
        fields |= {"type": type(op).__name__, "coords": op.coords._asdict(), "str": op.str}
        operations.append(fields | {"bin_sha256": digest(op.bin)})
    assert record["sequence"] == {
        "word_count": len(sequence.bin),
        "header_words": len(sequence.rtp_words),
        "rtp_sha256": digest(sequence.rtp),
        "rtp_words_sha256": digest(sequence.rtp_words),
        "buffer_sha256": digest(sequence.buffer),
        "operations": operations,
        "mlir_rtps": {
            f"{col},{row}": {str(i): {"addr": op.addr, "value": op.value} for i, op in ops.items()}
            for (col, row), ops in sequence.mlir_rtps.items()
        },
    }

    binary, expected = pyxrt.xclbin(path), record["xclbin"]
    assert binary.get_uuid().to_string() == expected["uuid"]
    assert binary.get_xsa_name() == expected["xsa_name"]
    assert [(k.get_name(), k.get_num_args()) for k in binary.get_kernels()] == [
        (k["name"], k["num_args"]) for k in expected["kernels"]
    ]
    for memory, fields in zip(binary.get_mems(), expected["mems"], strict=True):
        del fields["type"]
        assert {key: getattr(memory, f"get_{key}")() for key in fields} == fields

    app = AppRunner(path)
    assert [app.kernel.group_id(i) for i in range(5)] == [1, -1, 0, 0, 0]
    assert record["apprunner"] == {
        "kernel_name": app.kernel_name,
        "signature": str(app.Signature),
        "words_after_defaults_sha256": digest(app.sequence.bin),
        "rtps": {
            kernel: {
                key: {"dtype": p["dtype"], "init_val": p["init_val"], "addr": p["seq_ref"].addr}
                for key, p in parameters.items()
            }
            for kernel, parameters in app.rtps.items()
        },
    }


def thresholded(cv2, frame, parameters):
    *levels, mode = (each["seq_ref"].value for each in parameters.values())
    channels = zip(cv2.split(frame), levels, strict=True)
    return cv2.merge([cv2.threshold(channel, level, 255, mode)[1] for channel, level in channels])


def test_color_threshold_v1_is_exact_in_every_mode(open_app, frame, cv2):
    app = open_app("color_threshold_v1")
    for mode in range(5):
        app.threshold4ChLine_0.thresholdType.value = mode
        app.threshold4ChLine_0.thresholdValue2.value = 30 * mode
        expected = thresholded(cv2, frame, app.rtps["threshold4ChLine_0"])
        assert np.array_equal(g.process(app, frame), expected)


def test_color_threshold_v2_is_exact_in_every_quarter(open_app, frame, cv2):
    app = open_app("color_threshold_v2")
    quarters = zip(np.split(frame, 4), app.rtps.values(), strict=True)
    expected = np.vstack([thresholded(cv2, *quarter) for quarter in quarters])
    assert np.array_equal(g.process(app, frame), expected)


def test_edge_detect_follows_its_parameters(open_app, frame, cv2):
    app, gray = open_app("edge_detect"), cv2.cvtColor(frame, cv2.COLOR_RGBA2GRAY)

    def edges(weights):
        slopes = cv2.filter2D(gray, -1, np.float32(weights), borderType=cv2.BORDER_REPLICATE)
        return cv2.cvtColor(cv2.threshold(slopes, 40, 255, 0)[1], cv2.COLOR_GRAY2RGBA)

    assert_agrees(g.process(app, frame), edges([[0, 1, 0], [1, -4, 1], [0, 1, 0]]))
    app.filter2dline_0.weight_0_0.value = -4096
    app.addWeightedLine_0.beta.value = 16384
    expected = cv2.add(edges([[-1, 1, 0], [1, -4, 1], [0, 1, 0]]), frame)
    assert_agrees(g.process(app, frame), expected)


def test_the_denoisers(open_app, frame, cv2):
    gray = cv2.cvtColor(frame, cv2.COLOR_RGBA2GRAY)
    padded = cv2.copyMakeBorder(gray, 0, 0, 1, 1, cv2.BORDER_REPLICATE)
    median = np.sort([padded[:, :-2], gray, padded[:, 2:]], axis=0)[1]
    assert_agrees(g.process(open_app("denoise_data_parallel"), frame, gray.shape), median)
    noise = cv2.threshold(cv2.subtract(gray, median), 10, 255, cv2.THRESH_BINARY)[1]
    assert_agrees(g.process(open_app("denoise_task_parallel"), frame, gray.shape), noise)


def test_color_detect_follows_its_files(open_app, frame, cv2):
    app = open_app("color_detect")
    assert np.array_equal(g.process(app, frame), frame)
    # Each half passes a hue that is at most one of its two levels.
    for kernel in app.rtps.values():
        upper, lower = (each["seq_ref"] for each in kernel.values())
        upper.value, lower.value = 100, 60
    hue = cv2.cvtColor(frame[..., :3], cv2.COLOR_RGB2HSV_FULL)[..., :1]
    result = g.process(app, frame)
    assert_agrees(result[..., :3], frame[..., :3] * (hue <= 100), share=0.99)
    assert np.array_equal(result[..., 3], frame[..., 3])


@pytest.mark.parametrize("name", NAMES)
def test_every_application_can_be_drawn(open_app, name, tmp_path):
    open_app(name).save(tmp_path / "graph.svg")
    assert len(ElementTree.parse(tmp_path / "graph.svg").findall(".//{*}animateMotion")) >= 4
