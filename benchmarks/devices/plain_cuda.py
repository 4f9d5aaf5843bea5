"""Copies made with nothing but CUDA's driver, on device 0."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p

import numpy as np
from numpy.typing import NDArray


class PlainCuda:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.enter()
        self._stream = self.new_stream()

    def enter(self) -> None:
        """Each further thread calls this first."""
        self.call("cuCtxPushCurrent_v2", self.made_by("cuDevicePrimaryCtxRetain", 0))

    def new_stream(self) -> c_void_p:
        return self.made_by("cuStreamCreate", 1)

    def allocate(self, nbytes: int) -> c_void_p:
        return self.made_by("cuMemAlloc_v2", c_size_t(nbytes))

    def pinned(self, nbytes: int) -> int:
        return self.made_by("cuMemHostAlloc", c_size_t(nbytes), 0).value or 0

    def copier(self, way: str, to: int, source: int, nbytes: int) -> Callable[[], None]:
        """`way` is DtoD, HtoD or DtoH."""
        arguments = c_void_p(to), c_void_p(source), c_size_t(nbytes), self._stream

        def copy() -> None:
            self.call(f"cuMemcpy{way}Async_v2", *arguments)
            self.call("cuStreamSynchronize", self._stream)

        return copy

    def batch_copier(
        self, to: NDArray[np.int64], source: NDArray[np.int64], size: int
    ) -> Callable[[], None]:
        """Copies blocks between these addresses in one call, which CUDA has from 12.8."""
        lists = [each.ctypes for each in (to, source, np.full(len(to), size))]
        in_stream_order, first = (ctypes.c_int * 6)(1), c_size_t(0)
        arguments = [*lists, c_size_t(len(to)), in_stream_order, byref(first), c_size_t(1)]
        name = "cuMemcpyBatchAsync_v2"
        if not hasattr(self._library, name):
            name, arguments = "cuMemcpyBatchAsync", [*arguments, byref(c_size_t())]

        def copy() -> None:
            self.call(name, *arguments, self._stream)
            self.call("cuStreamSynchronize", self._stream)

        return copy

    def made_by(self, name: str, *arguments: object) -> c_void_p:
        made = c_void_p()
        self.call(name, byref(made), *arguments)
        return made

    def call(self, name: str, *arguments: object) -> None:
        if result := getattr(self._library, name)(*arguments):
            raise OSError(f"{name} returned {result}")
