import os
from pathlib import Path

import pytest

from tensorferry.apps import AppRunner, _backend, write_application
from tensorferry.apps._cpu import registry
from tests.apps import graphs


@pytest.fixture(autouse=True)
def cpu_device(monkeypatch):
    """Every test starts on the CPU device, with only the built-in kernels."""
    monkeypatch.setenv("TENSORFERRY_APP_DEVICE", "cpu")
    monkeypatch.setattr(registry, "_kernels", dict(registry._kernels))
    _backend.pyxrt.cache_clear()
    yield
    _backend.pyxrt.cache_clear()


@pytest.fixture
def load(tmp_path):
    return lambda graph: AppRunner(write_application(tmp_path / "app.xclbin", graph))


@pytest.fixture
def xclbin(tmp_path):
    """The path of an application that thresholds 64 bytes."""
    return write_application(tmp_path / "app.xclbin", graphs.thresholder())


@pytest.fixture
def app(xclbin):
    with AppRunner(xclbin) as runner:
        yield runner


@pytest.fixture
def riallto():
    folder = os.environ.get("RIALLTO_APPS")
    if not folder:
        pytest.skip("set RIALLTO_APPS to Riallto's npu/lib/applications/binaries")
    return Path(folder)
