"""Times a frame on the CPU device against the same pipeline written directly in NumPy.

Riallto's applications are included if RIALLTO_APPS names their folder. The exit status is 1 if
a frame takes more than twice as long as the direct computation.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, astuple, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import machine, tables, timing
from examples.apps.edge_map import write_edge_detector
from tensorferry.apps import AppRunner

Pixels = NDArray[np.uint8]
Pipeline = Callable[[Pixels], Pixels]

TARGET_RATIO = 2.0
_SIZES = {"720p": (720, 1280), "1080p": (1080, 1920)}
_WHITE = np.uint8(255)
# The default levels and modes of color_threshold_v2, from the top down.
_QUARTERS = [
    ([127, 41, 205, 0], 0),
    ([14, 183, 92, 0], 1),
    ([98, 70, 142, 0], 2),
    ([201, 32, 115, 0], 3),
]


def _channels(frame: Pixels) -> list[NDArray[np.int32]]:
    return [frame[..., channel].astype(np.int32) for channel in range(3)]


def _gray(frame: Pixels) -> Pixels:
    red, green, blue = _channels(frame)
    scaled = 9798 * red + 19235 * green + 3736 * blue + 16384
    return np.asarray(scaled >> 15, np.uint8)


def _to_rgba(gray: Pixels) -> Pixels:
    words = gray.astype(np.uint32) * np.uint32(0x010101) | np.uint32(0xFF000000)
    return words.view(np.uint8).reshape(*gray.shape, 4)


def _levels(per_channel: list[int], frame: Pixels, tuned: bool) -> Pixels:
    """NumPy compares many times faster with a whole row of levels than with four of them."""
    levels = np.array(per_channel, np.uint8)
    return np.tile(levels, (frame.shape[1], 1)) if tuned else levels


def threshold(frame: Pixels, tuned: bool = False) -> Pixels:
    return (frame > _levels([200, 200, 200, 0], frame, tuned)).view(np.uint8) * _WHITE


def threshold_quarters(frame: Pixels, tuned: bool = False) -> Pixels:
    out = np.empty_like(frame)
    quarters = zip(np.split(frame, 4), np.split(out, 4), _QUARTERS, strict=True)
    for source, target, (levels, mode) in quarters:
        limit = _levels(levels, frame, tuned)
        if mode == 2:
            np.minimum(source, limit, out=target)
        else:
            kept = source > limit if mode in (0, 3) else source <= limit
            np.multiply(kept.view(np.uint8), _WHITE if mode < 2 else source, out=target)
    return out


def edges(frame: Pixels) -> Pixels:
    """Also the whole of edge_detect, whose default blend leaves the edges as they are."""
    gray = np.pad(_gray(frame), 1, mode="edge").astype(np.int16)
    neighbours = gray[:-2, 1:-1] + gray[2:, 1:-1] + gray[1:-1, :-2] + gray[1:-1, 2:]
    return _to_rgba((neighbours - 4 * gray[1:-1, 1:-1] > 40).view(np.uint8) * _WHITE)


def _median(gray: Pixels) -> Pixels:
    padded = np.pad(gray, ((0, 0), (1, 1)), mode="edge")
    left, right = padded[:, :-2], padded[:, 2:]
    return np.maximum(np.minimum(left, gray), np.minimum(np.maximum(left, gray), right))


def denoise(frame: Pixels) -> Pixels:
    return _median(_gray(frame))


def noise(frame: Pixels) -> Pixels:
    gray = _gray(frame)
    return (gray.astype(np.int16) - _median(gray) > 10).view(np.uint8) * _WHITE


def color_detect(frame: Pixels) -> Pixels:
    red, green, blue = _channels(frame)
    largest = np.maximum(np.maximum(red, green), blue)
    spread = largest - np.minimum(np.minimum(red, green), blue)
    scale = 43520 // np.maximum(spread, 1)
    otherwise = np.where(
        red == largest, (1 << 9) + (green - blue) * scale, (341 << 9) + (red - green) * scale
    )
    scaled = np.where(green == largest, (171 << 9) + (blue - red) * scale, otherwise)
    hue = (scaled >> 10).astype(np.uint8) * (spread != 0)
    mask = (hue * (hue > 190) <= 150) | (hue * (hue > 255) <= 230)
    return frame & _to_rgba(mask.view(np.uint8) * _WHITE)


_RIALLTO: dict[str, Pipeline] = {
    "color_threshold_v1": threshold,
    "color_threshold_v2": threshold_quarters,
    "edge_detect": edges,
    "denoise_data_parallel": denoise,
    "denoise_task_parallel": noise,
    "color_detect": color_detect,
}
# Harder baselines. They are reported, but the exit status follows the plain ones.
_TUNED: dict[Pipeline, Pipeline] = {
    threshold: partial(threshold, tuned=True),
    threshold_quarters: partial(threshold_quarters, tuned=True),
}


@dataclass(frozen=True)
class Result:
    application: str
    numpy_ms: float
    call_ms: float
    # The call with both syncs, which is what a video loop pays.
    frame_ms: float
    ratio: float
    tuned_numpy_ms: float | None


def measure(
    name: str, xclbin: Path, size: tuple[int, int], direct: Pipeline, seconds: float
) -> Result:
    frame = np.random.default_rng(0).integers(0, 256, (*size, 4), np.uint8)
    expected = direct(frame)
    with AppRunner(xclbin) as app:
        source, target = app.allocate(frame.shape), app.allocate(expected.shape)
        source[:] = frame

        def whole_frame() -> None:
            source.sync_to_npu()
            app.call(source, target)
            target.sync_from_npu()

        whole_frame()
        if not np.array_equal(target, expected):
            raise RuntimeError(f"{name}: the device and the direct computation disagree")
        operations = [lambda: direct(frame), lambda: app.call(source, target), whole_frame]
        if direct in _TUNED:
            operations.append(lambda: _TUNED[direct](frame))
        samples: list[list[float]] = [[] for _ in operations]
        rounds = 3
        for index in timing.alternate(range(len(operations)), rounds):
            burst = timing.repeating(operations[index])
            samples[index].append(timing.median_seconds(burst, 1, seconds / rounds))
    numpy_ms, call_ms, frame_ms, *tuned = (1000 * statistics.median(each) for each in samples)
    return Result(name, numpy_ms, call_ms, frame_ms, frame_ms / numpy_ms, min(tuned, default=None))


def _measure_all(seconds: float) -> Iterator[Result]:
    riallto = os.environ.get("RIALLTO_APPS")
    for label, size in _SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            xclbin = write_edge_detector(Path(folder), *size)
            yield measure(f"edges_{label} (example)", xclbin, size, edges, seconds)
        for stem, direct in _RIALLTO.items():
            if riallto:
                name = f"{stem}_{label}"
                yield measure(name, Path(riallto, f"{name}.xclbin"), size, direct, seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent on each figure")
    options = parser.parse_args()
    os.environ["TENSORFERRY_APP_DEVICE"] = "cpu"

    results = list(_measure_all(options.seconds))
    setting = f"{machine.describe()}, NumPy {np.__version__}"
    if options.json:
        print(json.dumps({"machine": setting, "results": [asdict(r) for r in results]}, indent=2))
    else:
        header = ["application", "NumPy ms", "call ms", "frame ms", "ratio", "tuned NumPy ms"]
        rows = (
            [name, *("" if value is None else tables.figure(value) for value in figures)]
            for name, *figures in map(astuple, results)
        )
        print(f"{setting}\n\n{tables.markdown_table(header, rows)}")
    return int(any(result.ratio > TARGET_RATIO for result in results))


if __name__ == "__main__":
    sys.exit(main())
