"""Device arrays that can be sliced and transposed like NumPy's, as a framework's can.

CUDA's are described by `__cuda_array_interface__`, and the NPU's by DLPack.
"""

import ctypes
import os
import types

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensorferry import _native
from tensorferry._buffers import dtypes
from tensorferry._buffers.emulated import _capsule_pointer
from tests.support.drivers import CHUNK, driver_of

_FLAGS_OFFSET, _READ_ONLY = 24, 1  # In DLPack's versioned tensor.


class Allocation:
    def __init__(self, kind, nbytes, index=0):
        self.driver, self.index, self.pid = driver_of(kind), index, os.getpid()
        self.source = None  # Of a copy that may still be queued.
        with self.driver.on(index):
            self.address = self.driver.allocate(max(nbytes, 1))

    def __del__(self, getpid=os.getpid):
        if getpid() == self.pid and hasattr(self, "address"):
            self.driver.free(self.address, self.index)


class Expandable:
    """Memory as torch allocates it with `expandable_segments`."""

    def __init__(self, kind, nbytes, index=0, exportable=True):
        self.driver, self.index, self.source = driver_of(kind), index, None
        with self.driver.on(index):
            self.address = self.driver.allocate_chunks(nbytes // CHUNK + 1, exportable)


def pinned(kind, nbytes):
    """A NumPy array in page-locked memory, which is never freed."""
    with driver_of(kind).on(0):
        address = driver_of(kind).allocate_pinned(nbytes)
    return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), np.uint8)


class Array:
    """`ghost` is a NumPy array at the device's addresses, of which only the shape is ever used."""

    def __init__(self, allocation, ghost):
        self.allocation, self.ghost = allocation, ghost

    @staticmethod
    def empty(kind, shape, dtype, index=0, allocate=Allocation):
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        allocation = allocate(kind, nbytes, index)
        fields = {"version": 3, "shape": (nbytes,), "typestr": "|u1"}
        fields["data"] = (allocation.address, False)
        flat = np.asarray(types.SimpleNamespace(__array_interface__=fields))
        return _CLASSES[kind](allocation, np.ndarray(shape, dtype, flat))

    @staticmethod
    def of(kind, values, index=0, stream=0):
        array = Array.empty(kind, values.shape, values.dtype, index)
        array.store_later(values, stream)
        return array

    shape = property(lambda self: self.ghost.shape)
    dtype = property(lambda self: self.ghost.dtype)
    nbytes = property(lambda self: self.ghost.nbytes)
    flags = property(lambda self: self.ghost.flags)
    address = property(lambda self: self.ghost.ctypes.data)
    device = property(lambda self: f"{self.allocation.driver.kind}:{self.allocation.index}")
    T = property(lambda self: self._like(self.ghost.T))

    def __len__(self):
        return len(self.ghost)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        assert all(part is None or part is ... or isinstance(part, int | slice) for part in key)
        return self._like(self.ghost[key if ... in key else (*key, ...)])

    def __setitem__(self, key, values):
        self[key].store(values)

    def transpose(self, *axes):
        return self._like(self.ghost.transpose(*axes))

    def reshape(self, *shape):
        return self._like(self.ghost.reshape(*shape, copy=False))

    def view(self, dtype):
        return self._like(self.ghost.view(dtype))

    def __array__(self, dtype=None, copy=None):
        return self.to_numpy()

    def __array_function__(self, function, types, args, kwargs):
        if function in (np.broadcast_to, np.lib.stride_tricks.sliding_window_view):
            return self._like(function(self.ghost, *args[1:], **kwargs))
        return function(*(np.asarray(each) if each is self else each for each in args), **kwargs)

    def to_numpy(self):
        """The values, once the default stream has finished."""
        return self._on_host()[1]

    def tobytes(self):
        return self.to_numpy().tobytes()

    def store(self, values):
        low, (reach, view) = byte_bounds(self.ghost)[0], self._on_host(self.flags.c_contiguous)
        view[...] = values
        if self.nbytes:
            with self.allocation.driver.on(self.allocation.index):
                self.allocation.driver.upload(low, reach.ctypes.data, reach.nbytes)

    def store_later(self, values, stream=0):
        """As a kernel would: the values are there only once the stream has come this far."""
        allocation, driver = self.allocation, self.allocation.driver
        values = np.ascontiguousarray(np.broadcast_to(values, self.shape), self.dtype)
        if self.nbytes == 0:
            return
        source = Allocation(driver.kind, self.nbytes, allocation.index)
        source.source, allocation.source = allocation.source, source
        with driver.on(allocation.index):
            driver.upload(source.address, values.ctypes.data, self.nbytes)
            driver.copy_later(self.address, source.address, self.nbytes, stream)

    def _like(self, ghost):
        return type(self)(self.allocation, ghost)

    def _on_host(self, blank=False):
        if self.nbytes == 0:
            return None, np.empty(self.shape, self.dtype)
        low, high = byte_bounds(self.ghost)
        reach, driver = np.empty(high - low, np.uint8), self.allocation.driver
        with driver.on(self.allocation.index):
            driver.synchronize()
            if not blank:
                driver.download(reach.ctypes.data, low, high - low)
        return reach, np.ndarray(
            self.shape, self.dtype, reach, self.address - low, self.ghost.strides
        )


class CudaArray(Array):
    stream = None

    @property
    def __cuda_array_interface__(self):
        return {**self.ghost.__array_interface__, "stream": self.stream}


class NpuArray(Array):
    def __dlpack_device__(self):
        return self.allocation.driver.dlpack_kind, self.allocation.index

    def __dlpack__(self, **options):
        steps = [stride // self.dtype.itemsize for stride in self.ghost.strides]
        dtype, device = dtypes.to_dlpack(self.dtype), self.__dlpack_device__()
        exported = _native.export_dlpack(self.address, self.shape, steps, dtype, device, self)
        capsule = exported.__dlpack__(**options)
        if not self.flags.writeable and options.get("max_version"):
            fields = _capsule_pointer(capsule, b"dltensor_versioned")
            ctypes.c_uint64.from_address(fields + _FLAGS_OFFSET).value |= _READ_ONLY
        return capsule


_CLASSES = {"cuda": CudaArray, "npu": NpuArray}
