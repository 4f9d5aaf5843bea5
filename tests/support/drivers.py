"""The vendors' libraries as a user's program would call them: the doubles, or a real GPU's.

`TEST_GPU=1` chooses the real libcuda.
"""

import contextlib
import ctypes
import functools
import os
from ctypes import byref, c_int, c_long, c_size_t, c_void_p

from tests.support import doubles

REAL_GPU = os.environ.get("TEST_GPU") == "1"
CHUNK = 2 << 20


class Driver:
    """Every call goes to the default stream unless it is given another."""

    def __init__(self):
        self.library = self.load()
        self._held, self._unfreed = set(), []

    def call(self, name, *arguments):
        result = getattr(self.library, name)(*arguments)
        assert result == 0, f"{name} returned {result}"

    def made_by(self, name, *arguments):
        made = c_void_p()
        self.call(name, byref(made), *arguments)
        return made.value

    # These control a double.

    def count(self, what):
        self.library.double_count.restype = c_long
        return self.library.double_count(what.encode())

    @contextlib.contextmanager
    def failing(self, call, result, after=0):
        self.library.double_fail(call.encode(), result, c_long(after))
        try:
            yield
        finally:
            self.library.double_fail(call.encode(), 0, c_long(0))

    def hold(self, stream, held=True):
        (self._held.add if held else self._held.discard)(stream)
        self.library.double_hold(c_void_p(stream), 0, held)
        while self._unfreed and not self._held:
            self.free(*self._unfreed.pop())

    def free(self, address, index=0):
        """Freeing waits for the kernels that a test holds, so it is put off until they end."""
        if self._held:
            return self._unfreed.append((address, index))
        with self.on(index):
            self.call(self.free_call, c_void_p(address))

    @contextlib.contextmanager
    def holding(self, stream=0):
        """A long kernel is running on that stream of device 0."""
        self.hold(stream)
        try:
            yield
        finally:
            self.hold(stream, False)

    def stall_copies(self, stalled=True):
        self.library.double_stall_copies(stalled)

    def forbid_export(self, address):
        self.library.double_forbid_export(c_void_p(address))


class Cuda(Driver):
    kind, dlpack_kind, soname = "cuda", 2, "libcuda.so.1"
    free_call = "cuMemFree_v2"

    @classmethod
    def missing(cls):
        if not REAL_GPU:
            return None if doubles.cuda_include() else "needs cuda.h, to build the double"
        try:
            cls()
        except (OSError, AssertionError) as error:
            return f"needs an NVIDIA GPU: {error}"
        return None

    @classmethod
    def load(cls):
        if REAL_GPU:
            return ctypes.CDLL(cls.soname)
        return doubles.loaded("cuda.cpp", cls.soname, f"-I{doubles.cuda_include()}")

    def __init__(self):
        super().__init__()
        self.call("cuInit", 0)
        self.context = functools.cache(
            lambda index: self.made_by("cuDevicePrimaryCtxRetain", index)
        )

    @contextlib.contextmanager
    def on(self, index):
        self.call("cuCtxPushCurrent_v2", c_void_p(self.context(index)))
        try:
            yield
        finally:
            self.made_by("cuCtxPopCurrent_v2")

    def current(self):
        index = c_int()
        return None if self.library.cuCtxGetDevice(byref(index)) else index.value

    def allocate(self, nbytes):
        return self.made_by("cuMemAlloc_v2", c_size_t(nbytes))

    def allocate_chunks(self, count, exportable=True):
        """Side by side on the current device, as torch's expandable segments are. Never freed."""
        location = (1, self.current())
        properties, access = (c_int * 8)(1, exportable, *location), (c_int * 3)(*location, 3)
        size, whole, none = c_size_t(CHUNK), c_size_t(count * CHUNK), c_size_t(0)
        base = self.made_by("cuMemAddressReserve", whole, none, none, none)
        for address in range(base, base + count * CHUNK, CHUNK):
            chunk = c_void_p(self.made_by("cuMemCreate", size, properties, none))
            self.call("cuMemMap", c_void_p(address), size, none, chunk, none)
            self.call("cuMemRelease", chunk)
        self.call("cuMemSetAccess", c_void_p(base), whole, access, c_size_t(1))
        return base

    def allocate_pinned(self, nbytes):
        return self.made_by("cuMemHostAlloc", c_size_t(nbytes), 1)

    def new_stream(self):
        return self.made_by("cuStreamCreate", 1)

    def synchronize(self, stream=0):
        self.call("cuStreamSynchronize", c_void_p(stream))

    def upload(self, to, source, nbytes):
        self._copy_now("cuMemcpyHtoDAsync_v2", to, source, nbytes)

    def download(self, to, source, nbytes):
        self._copy_now("cuMemcpyDtoHAsync_v2", to, source, nbytes)

    def copy_later(self, to, source, nbytes, stream=0):
        self._copy("cuMemcpyDtoDAsync_v2", to, source, nbytes, stream)

    def _copy(self, name, to, source, nbytes, stream):
        self.call(name, c_void_p(to), c_void_p(source), c_size_t(nbytes), c_void_p(stream))

    @functools.cached_property
    def _side_streams(self):
        return {}

    def _copy_now(self, *arguments):
        index = self.current()
        if index not in self._side_streams:
            self._side_streams[index] = self.new_stream()
        self._copy(*arguments, self._side_streams[index])
        self.synchronize(self._side_streams[index])


class Ascend(Driver):
    kind, dlpack_kind, soname = "npu", 12, "libascendcl.so"
    free_call = "aclrtFree"

    @classmethod
    def missing(cls):
        return "only CUDA runs on real hardware" if REAL_GPU else None

    @classmethod
    def load(cls):
        """`TEST_CANN` names an older release, whose library lacks some calls."""
        release = os.environ.get("TEST_CANN")
        hidden = [f"-Wl,--version-script={doubles.SOURCES}/cann-{release}.map"] if release else []
        return doubles.loaded("ascend.cpp", cls.soname, *hidden)

    def __init__(self):
        super().__init__()
        self.library.aclInit(None)

    @contextlib.contextmanager
    def on(self, index):
        before = self.current()
        self.call("aclrtSetDevice", index)
        try:
            yield
        finally:
            self.call("aclrtSetDevice", before or 0)

    def current(self):
        index = c_int()
        return None if self.library.aclrtGetDevice(byref(index)) else index.value

    def allocate(self, nbytes):
        return self.made_by("aclrtMalloc", c_size_t(nbytes), 0)

    def allocate_pinned(self, nbytes):
        return self.made_by("aclrtMallocHost", c_size_t(nbytes))

    def new_stream(self):
        return self.made_by("aclrtCreateStream")

    def synchronize(self, stream=0):
        self.call("aclrtSynchronizeStream", c_void_p(stream))

    def upload(self, to, source, nbytes):
        self._copy("aclrtMemcpy", to, source, nbytes, 1)

    def download(self, to, source, nbytes):
        self._copy("aclrtMemcpy", to, source, nbytes, 2)

    def copy_later(self, to, source, nbytes, stream=0):
        self._copy("aclrtMemcpyAsync", to, source, nbytes, 3, c_void_p(stream))

    def _copy(self, name, to, source, nbytes, *rest):
        size = c_size_t(nbytes)
        self.call(name, c_void_p(to), size, c_void_p(source), size, *rest)


DRIVERS = {driver.kind: driver for driver in (Cuda, Ascend)}


@functools.cache
def driver_of(kind):
    return DRIVERS[kind]()
