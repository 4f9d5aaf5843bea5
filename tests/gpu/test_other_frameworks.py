"""The arrays of CuPy and JAX, and ours in their hands."""

import subprocess
import sys
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest

from tests.support import BIG, assert_same, outside, pattern


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_cupy_arrays_arrive_as_cupy_arrays(cupy, engine, owner):
    def serve(site):
        import cupy

        return site.engine.register(cupy.arange(1 << 20).reshape(1024, -1)[::-1]).ticket

    result = engine.open(owner.call(serve)).read()
    assert isinstance(result, cupy.ndarray)
    assert_same(result.get(), np.arange(1 << 20).reshape(1024, -1)[::-1])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.dtype("i4,f4")])
def test_cupy_arrays_keep_a_type_that_has_no_typestr(cupy, engine, dtype):
    sent = cupy.asarray(pattern(4096)).view(dtype)
    result = engine.open(engine.register(sent).ticket).read()
    assert (type(result), result.dtype) == (cupy.ndarray, dtype)
    assert_same(result.view("u1").get(), pattern(4096))


@pytest.mark.parametrize("stream", ["own", "per thread"])
def test_a_write_follows_cupys_current_stream(cupy, engine, owner, stream):
    source = """extern "C" __global__ void late(unsigned char* bytes) {
        for (long long start = clock64(); clock64() - start < 1 << 28;) {}
        *bytes = 7;
    }"""
    remote, src = engine.open(owner.serve(BIG)), cupy.zeros(BIG, "u1")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) if stream == "own" else cupy.cuda.Stream.ptds:
        cupy.RawKernel(source, "late")((1,), (1,), (src,))
        remote.write(src)
    assert owner.contents()[0] == 7


def test_managed_memory_moves(cupy, engine, owner):
    def serve(site):
        import cupy

        site.served = cupy.ndarray(BIG, "u1", cupy.cuda.malloc_managed(BIG))
        site.served.set(pattern(BIG))
        return site.engine.register(site.served, writable=True).ticket

    remote = engine.open(owner.call(serve))
    managed = cupy.ndarray(BIG, "u1", cupy.cuda.malloc_managed(BIG))
    assert_same(remote.read(managed).get(), pattern(BIG))
    managed.set(pattern(BIG, 1))
    remote.write(managed)
    assert_same(owner.call(lambda site: site.served.get()), pattern(BIG, 1))


def test_torch_and_cupy_take_our_array_without_a_copy(torch, cupy, engine, owner):
    array = engine.open(owner.serve(BIG)).read(engine.empty(BIG, "u1", device="cuda"))
    for other in (torch.from_dlpack(array), cupy.from_dlpack(array), cupy.asarray(array)):
        assert other.__cuda_array_interface__["data"][0] == array.address
        assert int(other.sum()) == pattern(BIG).sum()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_a_jax_array_can_be_served(spawn, engine, dtype):
    def serve(site, dtype):
        import jax

        array = jax.numpy.arange(1 << 20).reshape(1024, -1).astype(dtype)
        return site.engine.register(array).ticket, np.asarray(array), array.device.platform

    if find_spec("jax") is None:
        pytest.skip("needs jax")
    owner = spawn(launcher=["env", "XLA_PYTHON_CLIENT_PREALLOCATE=false"])
    ticket, expected, platform = owner.call(serve, dtype)
    if platform != "gpu":
        pytest.skip("needs a jax that has CUDA")
    assert_same(engine.open(ticket).read().to_numpy(), expected)


def test_the_vendors_cupy_programs_run_unchanged(cupy):
    server, client = (
        outside.vendor_file(f"programs/ucxx_cupy_{role}.py") for role in ("server", "client")
    )
    run = f"{sys.executable} -m tensorferry run"
    listening = "grep -q ':3419 ' /proc/net/tcp /proc/net/tcp6"  # Port 13337.
    script = f"{run} {server} & until {listening}; do sleep 0.1; done; {run} {client} && wait $!"
    done = subprocess.run(
        [*outside.confined(), "sh", "-c", script], capture_output=True, timeout=150
    )
    assert done.returncode == 0, done.stderr.decode()
