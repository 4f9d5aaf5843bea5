"""``ray_ascend.utils``."""

import contextlib
import logging
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tensorferry._directory import EtcdDirectory
from tensorferry._engine.address import Address
from tensorferry._errors import UnavailableError

__all__ = ["cleanup_yr_resources", "start_etcd"]

_ETCD_START_SECONDS = 30.0


def cleanup_yr_resources() -> None:
    """Stop the cluster's node workers, and free the memory and ports of "YR". It never raises.

    Tensors that have arrived stay valid. The transport stays registered, and works again after
    the next ``register_yr_tensor_transport``.
    """
    if "ray" not in sys.modules:
        return
    try:
        from tensorferry.integrations.ray._yr import control, transport

        station = transport.YrTransportState.existing()
        control.stop()
        if station:  # Those of other processes close themselves within a second.
            station.close()
    except Exception:
        logging.getLogger("ray_ascend").warning("Cleaning up YR failed", exc_info=True)


def start_etcd(
    host: str = "127.0.0.1",
    client_port: int | None = None,
    peer_port: int | None = None,
    max_retries: int = 3,
) -> tuple[str, subprocess.Popen[bytes], str]:
    """Start an etcd of one member. Return its address, its process and its folder, once it answers.

    Ending the process and removing the folder are up to the caller.
    """
    if not (program := shutil.which("etcd")):
        raise UnavailableError("'etcd' is not installed or not found in PATH")
    said = ""
    for _ in range(max_retries):
        client, peer = (
            Address(host, port or _free_port(host)) for port in (client_port, peer_port)
        )
        folder = tempfile.mkdtemp(prefix="etcd-data-")
        with contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            log = Path(folder, "etcd.log")
            with log.open("wb") as output:
                command = [program, *_etcd_arguments(client, peer, Path(folder, "data"))]
                process = subprocess.Popen(command, stdout=output, stderr=output)
            undo.callback(process.wait)
            undo.callback(process.kill)
            if _comes_up(process, client):
                undo.pop_all()
                return str(client), process, folder
            said = log.read_text(errors="replace").strip().rpartition("\n")[2]
    raise UnavailableError(f"etcd did not start in {max_retries} tries: {said}")


def _etcd_arguments(client: Address, peer: Address, data: Path) -> list[str]:
    return [
        "--name=yr",
        f"--data-dir={data}",
        f"--listen-client-urls=http://{client}",
        f"--advertise-client-urls=http://{client}",
        f"--listen-peer-urls=http://{peer}",
        f"--initial-advertise-peer-urls=http://{peer}",
        f"--initial-cluster=yr=http://{peer}",
    ]


def _comes_up(process: subprocess.Popen[bytes], client: Address) -> bool:
    deadline = time.monotonic() + _ETCD_START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
        with contextlib.suppress(UnavailableError):
            EtcdDirectory([client]).get("/tensorferry")
            return process.poll() is None
    return False


def _free_port(host: str) -> int:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])
