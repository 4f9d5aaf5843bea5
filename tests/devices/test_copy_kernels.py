"""Our kernels: their PTX assembles, and they move what NumPy would."""

import subprocess
from importlib import metadata

import ml_dtypes
import numpy as np
import pytest

from tensorferry._buffers import copy
from tests.support import assert_same, marked, pattern
from tests.support.doubles import ROOT


@pytest.fixture
def kind():
    return "cuda"


@pytest.mark.parametrize("gpu", ["sm_60", "sm_80", "sm_90", "sm_100", "sm_120"])
def test_nvidias_assembler_takes_the_ptx(gpu, tmp_path):
    try:
        package = metadata.distribution("nvidia-cuda-nvcc-cu12")
    except metadata.PackageNotFoundError:
        pytest.skip("needs ptxas, from nvidia-cuda-nvcc-cu12")
    command = [package.locate_file("nvidia/cuda_nvcc/bin/ptxas"), "--verbose", f"-arch={gpu}"]
    command += [ROOT / "native/device/kernels.ptx", "-o", tmp_path / "kernels.cubin"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    kernels = report.count("Compiling entry function")
    assert kernels == 3
    assert report.count(" 0 bytes stack frame, 0 bytes spill stores") == kernels


def random_view(random, shape):
    """How large a flat array must be, and a function that cuts a view of that shape from it."""
    order = random.permutation(len(shape))
    steps = random.choice([1, 1, 1, 2, 3, -1, -2], len(shape))
    full = [shape[axis] * abs(steps[axis]) + random.integers(2) for axis in order]
    skip = random.choice([0, 0, 1, 3])

    def cut(flat):
        turned = flat[skip:].reshape(*full).transpose(*np.argsort(order))
        stepped = turned[tuple(slice(None, None, int(step)) for step in steps)]
        return stepped[tuple(slice(int(size)) for size in shape)]

    return skip + int(np.prod(full)), cut


@pytest.mark.parametrize("seed", range(4))
def test_any_view_is_copied_into_any_other(here, seed):
    random = np.random.default_rng(seed)
    for _ in range(40):
        dtype = np.dtype(random.choice(["u1", "u2", "u4", "u8", "V16", "V3"]))
        rank = random.integers(1, 8)
        shape = random.integers(1, [0, 900, 70, 17, 8, 5, 4, 4][rank], rank)
        (from_size, source), (to_size, target) = (
            random_view(random, each) for each in (shape, random.permutation(shape))
        )
        values, expected = pattern(from_size * dtype.itemsize), marked(to_size * dtype.itemsize)
        src, dst = here.array(values), here.array(expected)
        copy(target(dst.view(dtype)), source(src.view(dtype)))
        place = target(expected.view(dtype))
        place[...] = source(values.view(dtype)).reshape(place.shape)
        assert_same(dst, expected)


FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def floats(name, count=70_001):
    """Every pattern of the narrow types, and random ones of the wide."""
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if dtype.itemsize <= 2:
        return np.arange(count).astype(f"u{dtype.itemsize}").view(dtype)
    return np.frombuffer(np.random.default_rng(0).bytes(count * dtype.itemsize), dtype)


@pytest.mark.parametrize("source", FLOATS)
def test_a_cast_on_the_device_gives_the_hosts_bits(here, source):
    """The odd byte leaves the floats behind it unaligned in the snapshot."""
    values = floats(source)
    tree = {"odd": pattern(1), **{name: values.copy() for name in FLOATS}}
    on_device = {name: here.array(array) for name, array in tree.items()}
    expected = {"odd": marked(1), **{name: floats(name).copy() for name in FLOATS}}
    here.engine.fetch((on_host := here.engine.share(tree)).ticket, into=expected, cast=True)
    for shared in (on_host, here.engine.share(on_device, device="cuda:0")):
        into = {name: here.array(np.zeros_like(array)) for name, array in expected.items()}
        into["float16"] = here.array(np.zeros(2 * len(values), "f2"))[::-2]
        here.engine.fetch(shared.ticket, into=into, cast=True)
        for name, array in expected.items():
            assert into[name].tobytes() == array.tobytes(), name
