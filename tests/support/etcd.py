"""A real etcd on loopback."""

import contextlib
import shutil

import pytest

from tensorferry.compat.ray_ascend.utils import start_etcd


@contextlib.contextmanager
def running_etcd():
    """Gives its address."""
    if not shutil.which("etcd"):
        pytest.skip("needs etcd: install etcd-server")
    address, process, folder = start_etcd()
    try:
        yield address
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder)
