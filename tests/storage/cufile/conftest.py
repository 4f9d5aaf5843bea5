import contextlib
import os

import pytest

from tensorferry.compat import cufile
from tests.storage.cufile.calls import register


@pytest.fixture(autouse=True)
def closed_driver():
    yield
    cufile.driver_open()  # Only a close restores the parameters.
    while cufile.use_count():
        cufile.driver_close()


@pytest.fixture
def descriptor(path):
    with contextlib.ExitStack() as cleanup:

        def descriptor(flags=os.O_RDWR, target=path):
            fd = os.open(target, flags)
            cleanup.callback(os.close, fd)
            return fd

        yield descriptor


@pytest.fixture
def handle(descriptor):
    return register(descriptor())


@pytest.fixture(params=[0, os.O_DIRECT], ids=["plain", "O_DIRECT"])
def any_handle(request, descriptor):
    try:
        return register(descriptor(os.O_RDWR | request.param))
    except OSError as error:
        pytest.skip(f"needs O_DIRECT in the temporary folder: {error}")
