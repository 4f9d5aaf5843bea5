"""Runs each test for CUDA and for Ascend, with engines that choose their own transports."""

import pytest

from tests.support.cases import Case, DeviceMemory
from tests.support.drivers import DRIVERS, REAL_GPU, driver_of


@pytest.fixture(params=DRIVERS)
def kind(request):
    return request.param


@pytest.fixture
def case(kind):
    return Case(kind, None, DeviceMemory(kind), reads_need_owner=False, on_host=False)


@pytest.fixture
def driver(case, case_environment):
    return driver_of(case.memory.kind)


@pytest.fixture
def double(driver):
    """The driver, for tests that look into it or make it fail."""
    if REAL_GPU:
        pytest.skip("needs the double's controls")
    return driver
