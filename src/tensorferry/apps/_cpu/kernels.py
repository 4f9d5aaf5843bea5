"""Host versions of the ten kernels that Riallto's applications call.

Each row of an array is one line of pixels. Outputs are written last, so that a graph may pass
one buffer as both input and output.
"""

from functools import lru_cache

import numpy as np

from tensorferry.apps._cpu.fifo import Bytes
from tensorferry.apps._cpu.registry import register_kernel

_BINARY, _BINARY_INVERTED, _TO_ZERO, _TO_ZERO_INVERTED = 0, 1, 3, 4


def _first(count: int, *buffers: Bytes) -> list[Bytes]:
    """The first ``count`` bytes of every line."""
    for lines in buffers:
        if not 0 <= count <= lines.shape[1]:
            raise ValueError(f"asked for {count} bytes of a line of {lines.shape[1]}")
    return [lines[:, :count] for lines in buffers]


@lru_cache(maxsize=64)
def _repeated(per_channel: tuple[int, ...], count: int) -> Bytes:
    # NumPy is many times slower when it broadcasts along four channels than along a whole line.
    return np.resize(np.clip(per_channel, 0, 255).astype(np.uint8), count)


def _threshold(
    source: Bytes,
    out: Bytes,
    count: int,
    levels: tuple[int, ...],
    peaks: tuple[int, ...],
    mode: int,
) -> None:
    source, out = _first(count, source, out)
    limit = _repeated(levels, count)
    if mode not in (_BINARY, _BINARY_INVERTED, _TO_ZERO, _TO_ZERO_INVERTED):
        np.minimum(source, limit, out=out)
        return
    keeps_bright = mode in (_BINARY, _TO_ZERO)
    kept = source > limit if keeps_bright else source <= limit
    for channel, level in enumerate(levels):
        if level < 0:
            kept[:, channel :: len(levels)] = keeps_bright
    value = _repeated(peaks, count) if mode in (_BINARY, _BINARY_INVERTED) else source
    np.multiply(kept.view(np.uint8), value, out=out)


@register_kernel("thresholdLine", batched=True)
def threshold(source: Bytes, out: Bytes, count: int, level: int, peak: int, mode: int) -> None:
    _threshold(source, out, count, (level,), (peak,), mode)


@register_kernel("threshold4ChLine", batched=True)
def threshold_rgba(
    source: Bytes, out: Bytes, count: int,
    red: int, green: int, blue: int, alpha: int,
    red_peak: int, green_peak: int, blue_peak: int, alpha_peak: int,
    mode: int,
) -> None:  # fmt: skip
    peaks = (red_peak, green_peak, blue_peak, alpha_peak)
    _threshold(source, out, count, (red, green, blue, alpha), peaks, mode)


@register_kernel("rgba2grayLine", batched=True)
def rgba_to_gray(source: Bytes, out: Bytes, width: int) -> None:
    pixels = _first(4 * width, source)[0].view("<u4")
    total = (pixels & 0xFF) * 9798
    total += (pixels >> 8 & 0xFF) * 19235
    total += (pixels >> 16 & 0xFF) * 3736
    total += 16384
    _first(width, out)[0][...] = total >> 15


_HUE_SCALE = np.array([0, *(43520 // spread for spread in range(1, 256))], np.int32)


@register_kernel("rgba2hueLine", batched=True)
def rgba_to_hue(source: Bytes, out: Bytes, width: int) -> None:
    pixels = _first(4 * width, source)[0].view("<u4")
    red, green, blue = ((pixels >> shift & 0xFF).astype(np.int16) for shift in (0, 8, 16))
    largest = np.maximum(np.maximum(red, green), blue)
    spread = largest - np.minimum(np.minimum(red, green), blue)
    # Products with masks are several times faster than np.where on noisy pictures.
    is_green = green == largest
    is_red = (red == largest) & ~is_green
    is_blue = ~(is_green | is_red)
    lead = (blue - red) * is_green + (green - blue) * is_red + (red - green) * is_blue
    origin = np.int16(171) * is_green + is_red + np.int16(341) * is_blue
    hue = (origin.astype(np.int32) << 9) + lead * _HUE_SCALE.take(spread)
    _first(width, out)[0][...] = (hue >> 10).astype(np.uint8) * (spread != 0)


@register_kernel("gray2rgbaLine", batched=True)
def gray_to_rgba(source: Bytes, out: Bytes, width: int) -> None:
    spread = _first(width, source)[0].astype(np.uint32)
    spread *= 0x010101
    np.bitwise_or(spread, np.uint32(0xFF000000), out=_first(4 * width, out)[0].view("<u4"))


def _with_edges_repeated(lines: Bytes) -> Bytes:
    return np.concatenate([lines[:, :1], lines, lines[:, -1:]], axis=1)


@register_kernel("filter2dLine", batched=True, read_only=[5])
def filter_3x3(
    above: Bytes, line: Bytes, below: Bytes, out: Bytes, count: int, weights: Bytes
) -> None:
    *window, out = _first(count, above, line, below, out)
    (weights,) = _first(18, weights)
    if (weights != weights[0]).any():
        for row in range(len(out)):
            at = slice(row, row + 1)
            filter_3x3(above[at], line[at], below[at], out[at], count, weights[at])
        return
    taps = (weights[0].view("<i2") >> 8).reshape(3, 3)
    total = np.zeros(out.shape, np.int16 if np.abs(taps).sum() <= 128 else np.int32)
    for lines, row_taps in zip(window, taps.tolist(), strict=True):
        padded = _with_edges_repeated(lines).astype(total.dtype)
        for shift, tap in enumerate(row_taps):
            if tap:
                total += padded[:, shift : shift + count] * tap
    total >>= 4
    out[...] = total.clip(0, 255)


@register_kernel("addWeightedLine", batched=True)
def add_weighted(
    first: Bytes, second: Bytes, out: Bytes, count: int, alpha: int, beta: int, gamma: int
) -> None:
    first, second, out = _first(count, first, second, out)
    fits = 255 * (abs(alpha) + abs(beta)) + abs(gamma) < 1 << 31
    total = np.full(out.shape, gamma, np.int32 if fits else np.int64)
    for lines, weight in ((first, alpha), (second, beta)):
        if weight:
            total += np.multiply(lines, weight, dtype=total.dtype)
    total >>= 14
    out[...] = total.clip(0, 255, out=total)


@register_kernel("median1DLine", batched=True)
def median_of_three(source: Bytes, out: Bytes, count: int) -> None:
    source, out = _first(count, source, out)
    padded = _with_edges_repeated(source)
    left, right = padded[:, :-2], padded[:, 2:]
    np.maximum(np.minimum(left, source), np.minimum(np.maximum(left, source), right), out=out)


@register_kernel("bitwiseORLine", batched=True)
def bitwise_or(first: Bytes, second: Bytes, out: Bytes, count: int) -> None:
    first, second, out = _first(count, first, second, out)
    np.bitwise_or(first, second, out=out)


@register_kernel("bitwiseANDLine", batched=True)
def bitwise_and(first: Bytes, second: Bytes, out: Bytes, count: int) -> None:
    first, second, out = _first(count, first, second, out)
    np.bitwise_and(first, second, out=out)
