"""What Dask needs of the ucxx drop-in for device memory."""

import concurrent.futures

import numpy as np
import pytest

from tensorferry.compat.ucxx import _cuda_context, exceptions
from tensorferry.compat.ucxx._lib import arr
from tests.support import SMALL, pattern
from tests.support.device_arrays import Array

pytestmark = pytest.mark.parametrize("kind", ["cuda"])


def test_a_thread_gets_a_context_and_waits_for_the_default_stream(driver):
    def in_a_new_thread():
        assert driver.current() is None
        _cuda_context.ensure_cuda_context()
        assert driver.current() == 0
        array, seen = Array.of("cuda", pattern(SMALL)), np.zeros(SMALL, np.uint8)
        _cuda_context.synchronize_default_stream()
        driver.download(seen.ctypes.data, array.address, SMALL)
        assert np.array_equal(seen, pattern(SMALL))
        with pytest.raises(exceptions.UCXNoDeviceError, match="cuDeviceGet failed"):
            _cuda_context.ensure_cuda_context(99)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(in_a_new_thread).result()


def test_an_array_describes_device_memory(driver):
    array = Array.empty("cuda", (2, 3), "f").T
    described = arr.Array(array)
    assert (described.cuda, described.ptr, described.strides) == (True, array.address, (4, 12))
    assert (described.c_contiguous, described.f_contiguous) == (False, True)
