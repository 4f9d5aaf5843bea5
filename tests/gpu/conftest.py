"""What no double can show: the real frameworks, allocators and kernels, on an NVIDIA GPU."""

import pytest

from tests.support.drivers import REAL_GPU, Cuda


@pytest.fixture(autouse=True, scope="package")
def needs_gpu():
    if reason := Cuda.missing() if REAL_GPU else "needs a GPU: run `make test-gpu` on one":
        pytest.skip(reason)


@pytest.fixture(scope="package")
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a torch that has CUDA")
    return torch


@pytest.fixture(params=["mapped", "ring", "tcp"])
def transport(request):
    return request.param
