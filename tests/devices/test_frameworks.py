"""Our own array and torch's, as far as a double can show them."""

import gc
import pickle
import sys
import types
import weakref

import ml_dtypes
import numpy as np
import pytest

import tensorferry as ferry
from tensorferry._buffers import dtypes
from tests.support import BIG, assert_same, pattern
from tests.support.device_arrays import Array, NpuArray
from tests.support.drivers import driver_of

cuda_only = pytest.mark.parametrize("kind", ["cuda"])


class ByDlpack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_our_own_array_passes_through_both_protocols(engine, owner, kind):
    array = engine.empty((4, 6), "float32", device=kind)
    assert (array.shape, array.dtype, array.nbytes) == ((4, 6), np.float32, 96)
    assert repr(array) == f"<DeviceArray float32[4, 6] on {kind}:0>"
    remote = engine.open(owner.serve())
    remote.read(ByDlpack(array))
    assert_same(array.to_numpy(), pattern(96).view("f4").reshape(4, 6))
    assert hasattr(array, "__cuda_array_interface__") == (kind == "cuda")
    if kind == "cuda":
        remote.read(
            types.SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__), 1
        )
        assert array.to_numpy().tobytes() == pattern(97)[1:].tobytes()
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(array)


def test_an_export_keeps_the_memory_and_the_last_holder_frees_it(engine, double):
    array = engine.empty(8, device=double.kind)
    free = {"cuda": "cuMemFree_v2", "npu": "aclrtFree"}[double.kind]
    gc.collect()
    alive, capsule, before = weakref.ref(array), array.__dlpack__(), double.count(free)
    del array
    assert alive() is not None
    del capsule
    assert (alive(), double.count(free)) == (None, before + 1)


@pytest.mark.parametrize("kind", ["npu"])
def test_a_torch_tensor_is_moved_after_its_current_stream(spawn, here, double):
    """This torch has no devices, but it does make tensors of another library's memory."""

    def write_from_torch(site, ticket):
        import torch

        driver = driver_of("npu")
        with driver.on(0):
            stream = types.SimpleNamespace(npu_stream=driver.new_stream())
        torch.utils.rename_privateuse1_backend("npu")
        torch.npu = sys.modules["torch.npu"] = types.SimpleNamespace(
            current_stream=lambda device: stream
        )
        values = pattern(BIG - 13, seed=1).view("i4").reshape(1024, -1)
        tensor = torch._C._from_dlpack(
            Array.of("npu", values, stream=stream.npu_stream).T.__dlpack__()
        )
        assert str(tensor.device) == "npu:0"
        site.engine.open(ticket).write(tensor)
        return values.T

    expected = spawn(fresh=True).call(write_from_torch, here.serve(BIG - 13))
    assert here.served.tobytes() == expected.tobytes()


@cuda_only
def test_a_torch_without_the_device_is_named(engine, double):
    torch = pytest.importorskip("torch")
    if torch.cuda.is_available():
        pytest.skip("this torch has CUDA")
    with pytest.raises(ferry.UnavailableError, match=r"torch\.empty on cuda:0 failed.*; pass a"):
        engine.empty(8, torch.float32, device="cuda:0")


class LikeJax:
    """As in jaxlib, its DLPack waits for its values, and its CUDA array interface does not."""

    def __init__(self, values):
        self.driver = driver_of("cuda")
        with self.driver.on(0):
            self.stream = self.driver.new_stream()
        self.array = Array.of("cuda", values, stream=self.stream)

    @property
    def __cuda_array_interface__(self):
        fields = {"version": 2, "shape": self.array.shape, "typestr": self.array.dtype.str}
        return {**fields, "data": (self.array.address, True)}

    def __dlpack_device__(self):
        return NpuArray.__dlpack_device__(self.array)

    def __dlpack__(self, **options):
        with self.driver.on(0):
            self.driver.synchronize(self.stream)
        return NpuArray(self.array.allocation, self.array.ghost).__dlpack__(**options)


@cuda_only
def test_a_jax_result_is_moved_once_it_is_computed_and_never_written(engine, owner):
    remote = engine.open(owner.serve(BIG))
    remote.write(LikeJax(pattern(BIG, seed=1)))
    owner.expect_pattern(seed=1)
    with pytest.raises(ferry.InvalidArgumentError, match="read-only"):
        remote.read(LikeJax(pattern(BIG)))


class LikeCupy:
    """As in CuPy, `asarray` takes the type from the interface's `typestr` alone."""

    __module__ = "cupy"

    def __init__(self, source, dtype=None):
        self.source, self.__cuda_array_interface__ = source, source.__cuda_array_interface__
        self.dtype = np.dtype(dtype or self.__cuda_array_interface__["typestr"])

    def view(self, dtype):
        return LikeCupy(self.source, dtype)


@cuda_only
@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, "i4,f8"])
def test_a_cupy_array_keeps_its_type(here, monkeypatch, dtype):
    cupy = types.SimpleNamespace(asarray=LikeCupy)
    monkeypatch.setattr(
        dtypes, "optional_module", lambda name: {"ml_dtypes": ml_dtypes}.get(name, cupy)
    )
    sent = LikeCupy(here.array(pattern(96).view(dtype)), dtype)
    result = here.engine.open(here.engine.register(sent).ticket).read()
    assert (type(result), result.dtype) == (LikeCupy, sent.dtype)
    assert result.source.to_numpy().tobytes() == pattern(96).tobytes()


@pytest.mark.parametrize("kind", ["npu"])
def test_a_tensor_in_a_private_npu_format_is_refused(spawn, double):
    def register(site):
        import torch

        torch.utils.rename_privateuse1_backend("npu")
        torch.npu = sys.modules["torch.npu"] = types.SimpleNamespace(current_stream=lambda _: 0)
        tensor = torch._C._from_dlpack(site.filled(BIG).__dlpack__())
        sys.modules["torch_npu"] = types.SimpleNamespace(get_npu_format=lambda _: 2)
        site.engine.register(tensor)
        sys.modules["torch_npu"].get_npu_format = lambda _: 29
        site.engine.register(tensor)

    with pytest.raises(ferry.InvalidArgumentError, match=r"FRACTAL_NZ.*npu_format_cast"):
        spawn(fresh=True).call(register)


@cuda_only
def test_an_old_torch_is_refused(spawn):
    def register(site):
        import torch

        torch.__version__ = "2.7.1+cu126"
        site.engine.register(torch.ones(3))

    pytest.importorskip("torch")
    with pytest.raises(ferry.UnavailableError, match=r"2\.7\.1.*pip install 'torch>=2\.8'"):
        spawn(fresh=True).call(register)
