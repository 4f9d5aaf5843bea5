"""Data that depends on its position, so that a misplaced byte cannot pass for the right one."""

import numpy as np

KiB = 1 << 10
MiB = 1 << 20

# None of the sizes is aligned. SMALL fits any inline path, BIG is split over threads and streams,
# and HUGE is more than the rings and socket buffers on the way can swallow.
SMALL = 1001
BIG = 5 * MiB + 13
HUGE = 32 * MiB + 5

# Fills memory that nothing should touch. `pattern` never yields it.
MARK = 0xEE


def _hashes(first, count):
    words = np.arange(first, first + count, dtype=np.uint64)
    for _ in range(3):
        words *= np.uint64(0x9E3779B97F4A7C15)
        words ^= words >> np.uint64(32)
    return words & np.uint64(0x7F7F7F7F7F7F7F7F)


_COLUMNS = _hashes(1, 509)


def pattern(nbytes, seed=0):
    """Bytes that depend on their offset and on `seed`; a shorter pattern is a longer one's head."""
    # Hashing rows and columns, not every word, makes a large pattern as cheap as a fill.
    rows = _hashes((seed + 1) << 32, nbytes // _COLUMNS.nbytes + 1)
    return (rows[:, None] ^ _COLUMNS).reshape(-1).view(np.uint8)[:nbytes]


def marked(nbytes):
    return np.full(nbytes, MARK, np.uint8)


def on_host(array):
    return array.to_numpy() if hasattr(array, "to_numpy") else array


def assert_same(actual, expected):
    """Compare shape, dtype and every bit, and say where the differences lie."""
    __tracebackhide__ = True
    actual, expected = on_host(actual), on_host(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(
            f"got {actual.dtype}{actual.shape}, expected {expected.dtype}{expected.shape}"
        )
    got, wanted = (np.ascontiguousarray(a).reshape(-1).view(np.uint8) for a in (actual, expected))
    if not np.array_equal(got, wanted):
        wrong = np.flatnonzero(got != wanted)
        head = slice(wrong[0], wrong[0] + 8)
        raise AssertionError(
            f"{wrong.size} of {got.size} bytes differ, from offset {wrong[0]} to {wrong[-1]}: "
            f"got {got[head].tobytes().hex()}, expected {wanted[head].tobytes().hex()}"
        )


def assert_marked(values):
    __tracebackhide__ = True
    assert_same(values, np.broadcast_to(np.uint8(MARK), values.shape))
