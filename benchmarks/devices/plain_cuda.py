"""Copies made with nothing but CUDA's driver, on device 0."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p


class PlainCuda:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)
        self._call("cuCtxPushCurrent_v2", self._made_by("cuDevicePrimaryCtxRetain", 0))
        self._stream = self._made_by("cuStreamCreate", 1)

    def pinned(self, nbytes: int) -> int:
        return self._made_by("cuMemHostAlloc", c_size_t(nbytes), 0).value or 0

    def copier(self, way: str, to: int, source: int, nbytes: int) -> Callable[[], None]:
        """`way` is DtoD, HtoD or DtoH."""
        arguments = c_void_p(to), c_void_p(source), c_size_t(nbytes), self._stream

        def copy() -> None:
            self._call(f"cuMemcpy{way}Async_v2", *arguments)
            self._call("cuStreamSynchronize", self._stream)

        return copy

    def _made_by(self, name: str, *arguments: object) -> c_void_p:
        made = c_void_p()
        self._call(name, byref(made), *arguments)
        return made

    def _call(self, name: str, *arguments: object) -> None:
        if result := getattr(self._library, name)(*arguments):
            raise OSError(f"{name} returned {result}")
