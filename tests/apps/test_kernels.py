"""The ten kernels against their formulas, worked out one pixel at a time."""

import itertools

import numpy as np
import pytest

from tensorferry.apps._cpu import kernels
from tests.apps.graphs import noise

EVERY_BYTE = np.arange(256, dtype=np.uint8)[None]
COLOURS = [
    *itertools.product([0, 1, 128, 254, 255], repeat=3),
    *map(tuple, noise(3000, 3).tolist()),
]
RGBA = np.array([(*colour, 77) for colour in COLOURS], np.uint8).reshape(1, -1)


def apply(kernel, inputs, out_bytes, *scalars):
    out = np.zeros((len(inputs[0]), out_bytes), np.uint8)
    kernel(*inputs, out, *scalars)
    return out.tolist()


def saturate(value):
    return max(0, min(255, value))


def thresholded(x, level, peak, mode):
    above, below = {0: (peak, 0), 1: (0, peak), 3: (x, 0), 4: (0, x)}.get(mode, (level, x))
    return saturate(above if x > level else below)


@pytest.mark.parametrize("mode", range(6))
def test_thresholds(mode):
    for level, peak in itertools.product([-1, 0, 100, 255, 300], [-5, 9, 300]):
        result = apply(kernels.threshold, [EVERY_BYTE], 256, 256, level, peak, mode)
        assert result == [[thresholded(x, level, peak, mode) for x in range(256)]]
    levels, peaks = (10, -1, 200, 255), (1, 2, 3, 4)
    result = apply(kernels.threshold_rgba, [EVERY_BYTE], 256, 256, *levels, *peaks, mode)
    assert result == [[thresholded(x, levels[x % 4], peaks[x % 4], mode) for x in range(256)]]


def test_gray_and_back():
    expected = [(9798 * r + 19235 * g + 3736 * b + 16384) >> 15 for r, g, b in COLOURS]
    assert apply(kernels.rgba_to_gray, [RGBA], len(COLOURS), len(COLOURS)) == [expected]
    (rgba,) = apply(kernels.gray_to_rgba, [EVERY_BYTE], 1024, 256)
    assert rgba == [byte for x in range(256) for byte in (x, x, x, 255)]


def test_hue():
    def hue(r, g, b):
        if r == g == b:
            return 0
        top = max(r, g, b)
        origin, lead = (171, b - r) if g == top else (1, g - b) if r == top else (341, r - g)
        return ((origin << 9) + lead * (43520 // (top - min(r, g, b)))) >> 10 & 0xFF

    result = apply(kernels.rgba_to_hue, [RGBA], len(COLOURS), len(COLOURS))
    assert result == [[hue(*colour) for colour in COLOURS]]


@pytest.mark.parametrize("limit", [3000, 32767])
@pytest.mark.parametrize("same_for_all_lines", [True, False])
def test_filter(limit, same_for_all_lines):
    window = noise(3, 4, 20)
    weights = np.random.default_rng(1).integers(-limit, limit, (4, 9)).astype("<i2")
    if same_for_all_lines:
        weights[:] = weights[0]

    def pixel(line, x):
        values = [int(rows[line, min(19, max(0, x + dx))]) for rows in window for dx in (-1, 0, 1)]
        return saturate(
            sum(v * (int(w) >> 8) for v, w in zip(values, weights[line], strict=True)) >> 4
        )

    result = apply(kernels.filter_3x3, window, 20, 20, weights.view(np.uint8))
    assert result == [[pixel(line, x) for x in range(20)] for line in range(4)]


@pytest.mark.parametrize(
    "weights", [(16384, -16384, 0), (8000, 9000, -100), (0, 32767, 127), (1 << 30, 0, 0)]
)
def test_weighted_sum(weights):
    (a, b), (alpha, beta, gamma) = noise(2, 1, 500), weights
    pairs = zip(a[0].tolist(), b[0].tolist(), strict=True)
    expected = [saturate((x * alpha + y * beta + gamma) >> 14) for x, y in pairs]
    assert apply(kernels.add_weighted, [a, b], 500, 500, *weights) == [expected]


def test_median_stops_at_the_count_and_works_in_place():
    lines = noise(2, 50)
    expected = [
        [sorted([x[max(i - 1, 0)], x[i], x[min(i + 1, 39)]])[1] for i in range(40)] + x[40:]
        for x in lines.tolist()
    ]
    kernels.median_of_three(lines, lines, 40)
    assert lines.tolist() == expected


def test_bitwise():
    a, b = np.array([[[0b1100]], [[0b1010]]], np.uint8)
    assert apply(kernels.bitwise_or, [a, b], 1, 1) == [[0b1110]]
    assert apply(kernels.bitwise_and, [a, b], 1, 1) == [[0b1000]]
