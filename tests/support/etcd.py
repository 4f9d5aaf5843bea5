"""A real etcd on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess

import pytest

from tensorferry._directory import EtcdDirectory, Login, Tls
from tensorferry._engine.address import Address
from tensorferry.compat.ray_ascend.utils import _free_port, start_etcd
from tests.support.timing import PATIENCE, eventually

LOGIN = Login("root", "open sesame")


def require_etcd():
    if not shutil.which("etcd"):
        pytest.skip("needs etcd: install etcd-server")


@contextlib.contextmanager
def running_etcd():
    """Gives its address."""
    require_etcd()
    address, process, folder = start_etcd()
    try:
        yield address
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder)


def certificate(folder, name):
    """A certificate for 127.0.0.1 that is its own authority."""
    pem, key = (str(folder / f"{name}.{ending}") for ending in ("pem", "key"))
    # etcd's gateway refuses a client whose certificate has a common name.
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /O=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", pem, "-keyout", key]
    subprocess.run(["openssl", "req", *options.split(), *names], check=True, capture_output=True)
    return Tls(pem, pem, key)


@contextlib.contextmanager
def configured_etcd(folder, tls=None, **settings):
    """Gives the address of one that reads a configuration file. `tls` serves both ends."""
    require_etcd()
    address, peer = (Address("127.0.0.1", _free_port("127.0.0.1")) for _ in range(2))
    url = f"{'https' if tls else 'http'}://{address}"
    settings |= {
        "name": "test",
        "data-dir": str(folder / "data"),
        "listen-client-urls": url,
        "advertise-client-urls": url,
        "listen-peer-urls": f"http://{peer}",
        "initial-advertise-peer-urls": f"http://{peer}",
        "initial-cluster": f"test=http://{peer}",
    }
    if tls:
        files = dict(zip(("trusted-ca-file", "cert-file", "key-file"), tls, strict=True))
        settings["client-transport-security"] = files | {"client-cert-auth": True}
    (file := folder / "etcd.yaml").write_text(json.dumps(settings))

    def listens():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    with (folder / "log").open("w") as log:
        process = subprocess.Popen(["etcd", "--config-file", file], stdout=log, stderr=log)
    try:
        eventually(listens, PATIENCE)
        yield address
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def guarded_etcd(folder):
    """Gives the address of one that demands a client certificate and `LOGIN`, and the `Tls`."""
    tls = certificate(folder, "etcd")
    with configured_etcd(folder, tls, **{"enable-grpc-gateway": True}) as address:
        setup = EtcdDirectory([address], PATIENCE, tls)
        setup._call("auth/user/add", dict, name=LOGIN.user, password=LOGIN.password)
        setup._call("auth/role/add", dict, name="root")
        setup._call("auth/user/grant", dict, user=LOGIN.user, role="root")
        setup._call("auth/enable", dict)
        yield address, tls
