"""The native kernels, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import tensorferry as ferry
from tensorferry._native import Reduction
from tests.collectives.ranks import FOLDS, folded

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
HALVES = [np.float16, ml_dtypes.bfloat16]


def reduced(arrays, op):
    """Through buffers that are not aligned, and in place."""
    buffers = [memoryview(bytearray(b"." + array.tobytes()))[1:] for array in arrays]
    Reduction(arrays[0].dtype.name, op).apply(buffers[-1], buffers)
    return np.frombuffer(buffers[-1], arrays[0].dtype)


def random_bits(dtype, sources, count=3001):
    random = np.random.default_rng(sources)
    size = np.dtype(dtype).itemsize
    return [np.frombuffer(random.bytes(count * size), dtype) for _ in range(sources)]


@pytest.mark.parametrize("op", FOLDS)
@pytest.mark.parametrize("dtype", [*INTEGERS, "float32", "float64"])
def test_any_bits_are_folded_in_order(dtype, op):
    for sources in (1, 2, 5):
        arrays = random_bits(dtype, sources)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(reduced(arrays, op), folded(arrays, op), strict=True)


@pytest.mark.parametrize("op", FOLDS)
@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_is_combined_as_a_float_and_rounded_once(dtype, op):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    for others in ([], [every[::-1]], [np.roll(every, 700)], random_bits(dtype, 2, 1 << 16)):
        with np.errstate(all="ignore"):
            expected = folded([each.astype("f") for each in [every, *others]], op).astype(dtype)
            found = reduced([every, *others], op)
            np.testing.assert_array_equal(found.astype("f"), expected.astype("f"))


def test_float16_has_the_same_bits_with_and_without_the_processors_conversions():
    """Those take eight elements at a time."""
    arrays = [np.arange(1 << 16, dtype=np.uint16).view(np.float16), *random_bits("f2", 1, 1 << 16)]
    for op in ("sum", "product"):
        few = [reduced([each[i : i + 7] for each in arrays], op) for i in range(0, 1 << 16, 7)]
        assert np.concatenate(few).tobytes() == reduced(arrays, op).tobytes()


def test_every_nan_comes_out_with_the_same_bits():
    nans = np.array([0xFFC00001, 0x7F800123] * 20, np.uint32).view(np.float32)
    assert set(reduced([nans, nans[::-1]], "sum").view(np.uint32)) == {0x7FC00000}


def test_a_thread_that_flushes_subnormals_gets_the_same_bits_and_keeps_its_setting():
    torch = pytest.importorskip("torch")
    tiny = np.ones(40, np.uint32).view(np.float32)
    torch.set_flush_denormal(True)
    try:
        assert set(reduced([tiny, tiny], "sum").view(np.uint32)) == {2}
        assert not (tiny + tiny).view(np.uint32).any()
    finally:
        torch.set_flush_denormal(False)


def test_the_other_operations():
    a, b = random_bits("int16", 2)
    for op, expected in {"band": a & b, "bor": a | b, "bxor": a ^ b}.items():
        assert np.array_equal(reduced([a, b], op), expected)
    p, q = a > 0, b > 0
    for op, expected in {"sum": p | q, "max": p | q, "product": p & q, "bxor": p ^ q}.items():
        assert np.array_equal(reduced([p, q], op), expected)
    assert np.array_equal(reduced([a * 1j + 1, b + 0j], "avg"), (a * 1j + 1 + b) / 2)
    assert reduced([np.float16([60000])] * 3, "avg") == 60000


@pytest.mark.parametrize(
    ("dtype", "op"), [("int32", "avg"), ("float32", "bor"), ("complex64", "max"), ("S3", "sum")]
)
def test_what_is_undefined_is_refused(dtype, op):
    with pytest.raises(ferry.InvalidArgumentError, match=f"no reduction {op} of {dtype}"):
        Reduction(dtype, op)


def test_sizes_that_differ_are_refused():
    with pytest.raises(ferry.InvalidArgumentError, match="differ in size"):
        Reduction("int8", "sum").apply(memoryview(bytearray(2)), [memoryview(bytes(3))])
