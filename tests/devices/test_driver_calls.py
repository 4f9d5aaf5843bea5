"""Bounds on the driver calls of common transfers, and on their bytes through the host."""

import ml_dtypes
import numpy as np
import pytest

from tensorferry._buffers import copy
from tests.devices.counts import cost
from tests.support import MiB, assert_same, eventually, pattern
from tests.support.device_arrays import Array, pinned
from tests.support.drivers import driver_of

SIZE = 16 * MiB
VIEWS = {
    "contiguous": lambda flat: flat,
    "half the columns": lambda flat: flat.reshape(2048, 8192)[:, 4096:],
    "one of 8 KV heads": lambda flat: flat.reshape(-1, 8, 256)[:, 3],
    "transposed": lambda flat: flat.view("u2").reshape(2048, 4096)[:1024, :1024].T,
}


def serve_view(site, name):
    site.served = VIEWS[name](site.filled(SIZE))
    return site.engine.register(site.served, writable=True).ticket


@pytest.fixture(params=VIEWS)
def view(request, kind):
    if (request.param, kind) == ("transposed", "npu"):
        pytest.skip("only a kernel can transpose on the device")
    return request.param


def test_reading_a_view_takes_few_calls(here, owner, double, view):
    expected = VIEWS[view](pattern(SIZE))
    remote = here.engine.open(owner.call(serve_view, view))
    dst = Array.empty(double.kind, expected.shape, expected.dtype)
    with cost(here, owner) as spent:
        remote.read(dst)
    assert (spent.calls, spent.host_bytes) == (1, 0)
    assert_same(dst, expected)


def test_writing_a_view_into_another_takes_few_calls(here, owner, double, view):
    remote = here.engine.open(owner.call(serve_view, view))
    src = VIEWS[view](here.filled(SIZE, seed=1))
    with cost(here, owner) as spent:
        remote.write(src)
    assert (spent.calls, spent.host_bytes) == (2, 0)
    assert_same(owner.contents(), VIEWS[view](pattern(SIZE, seed=1)))


@pytest.mark.parametrize("kind", ["cuda"])
@pytest.mark.parametrize(("size", "count"), [(48, 4096), (4096, 4096), (128 << 10, 128)])
@pytest.mark.parametrize("verb", ["read_blocks", "write_blocks"])
def test_scattered_blocks_go_in_batches(here, owner, double, verb, size, count):
    remote, local = here.engine.open(owner.serve(size * count)), here.filled(size * count, seed=1)
    order = np.random.default_rng(0).permutation(count)
    with cost(here, owner) as spent:
        getattr(remote, verb)(local, np.arange(count) * size, order * size, size)
    assert (spent.calls <= 10, spent.host_bytes) == (True, 0), spent
    assert_same(here.load(local), owner.contents().reshape(count, size)[order].ravel())


@pytest.mark.parametrize("kind", ["cuda"])
def test_a_driver_without_batches_or_kernels_still_copies(spawn, owner, double):
    def read(site, ticket):
        driver, dst = driver_of("cuda"), site.blank(SIZE)
        with (
            driver.failing("cuModuleLoadData", 222),
            driver.failing("cuMemcpyBatchAsync", 801),
            driver.failing("cuMemcpyBatchAsync_v2", 801),
        ):
            site.engine.open(ticket).read(dst.reshape(-1, 4096)[::-1])
        assert driver.count("cuLaunchKernel") == 0
        site.expect(dst, pattern(SIZE).reshape(-1, 4096)[::-1].ravel())

    spawn(fresh=True).call(read, owner.serve(SIZE))


@pytest.mark.parametrize("awkward", ["strided", "on the host"])
def test_one_awkward_tensor_leaves_the_others_on_the_device(here, owner, double, awkward):
    remote = here.engine.open(owner.serve(SIZE + 1024))
    odd = here.filled(2048, 2) if awkward == "strided" else here.engine.empty(2048, "u1")
    odd[:] = pattern(2048, 2)
    parts = [here.filled(SIZE, seed=1), odd.reshape(-1, 16)[:, :8]]
    with cost(here, owner) as spent:
        remote.write(parts)
    assert spent.calls <= 8
    assert spent.host_bytes <= 2048
    assert_same(owner.contents(), np.concatenate([np.asarray(part).ravel() for part in parts]))


def test_pinned_memory_is_copied_directly(here, owner, double):
    remote, dst = here.engine.open(owner.serve(SIZE)), pinned(double.kind, SIZE)
    with cost(here, owner) as spent:
        remote.read(dst)
    # An NPU takes imported memory to the host through a buffer of its own, 2 MiB at a time.
    assert (spent.calls, spent.host_bytes) == ({"cuda": 1, "npu": 16}[double.kind], SIZE)
    assert_same(dst, pattern(SIZE))

    on_device = here.blank(SIZE)
    with cost(here, owner) as spent:
        copy(on_device, dst)
    assert (spent.calls, spent.host_bytes) == (1, SIZE)
    here.expect(on_device, pattern(SIZE))


def test_a_host_snapshot_of_device_tensors_is_pinned(spawn, double):
    def publish(site):
        driver, weight = driver_of(site.case.name), site.filled(SIZE)
        with site.engine.share({"weight": weight}) as shared:
            assert (driver.count("registered bytes"), driver.count("pinned bytes")) == (SIZE, 0)
            into = site.engine.fetch(shared.ticket, into={"weight": np.empty(SIZE, "u1")})
            assert_same(into["weight"], pattern(SIZE))
        del shared
        eventually(lambda: driver.count("registered bytes") == 0)

    spawn(fresh=True).call(publish)


@pytest.mark.parametrize("kind", ["cuda"])
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_snapshot_is_cast_before_it_leaves_the_device(here, owner, double, device):
    values = np.arange(17 * MiB, dtype="f4")  # More than one buffer on the device takes.
    tree = {"weight": here.array(values), "turned": here.array(values[:4096].reshape(64, 64)).T}
    with cost(here, owner) as spent:
        shared = here.engine.share(tree, dtype=ml_dtypes.bfloat16, device=device)
    assert spent.calls <= 5
    assert spent.host_bytes == (2 * (len(values) + 4096) if device == "cpu" else 0)
    got = here.engine.fetch(shared.ticket)
    for name, array in tree.items():
        assert (
            here.load(got[name]).tobytes() == here.load(array).astype(ml_dtypes.bfloat16).tobytes()
        )
