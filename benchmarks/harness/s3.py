"""A real S3 server on loopback: SeaweedFS, with made-up credentials and its telemetry off."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BUCKET = "models"
_START_SECONDS = 120
_SERVICES = ("master", "volume", "filer", "s3")


def find_server() -> str | None:
    """`make s3-server` puts it in the repository."""
    own = Path(__file__).resolve().parents[2] / ".seaweedfs/bin"
    return shutil.which("weed") or shutil.which("weed", path=own)


def client_for(environment: dict[str, str]) -> Any:
    import botocore.config
    import botocore.session

    return botocore.session.Session().create_client(
        "s3",
        environment["AWS_DEFAULT_REGION"],
        endpoint_url=environment["AWS_ENDPOINT_URL"],
        aws_access_key_id=environment["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=environment["AWS_SECRET_ACCESS_KEY"],
        config=botocore.config.Config(request_checksum_calculation="when_required", proxies={}),
    )


@contextlib.contextmanager
def s3_server(program: str) -> Iterator[dict[str, str]]:
    """Give the variables that lead a client to it, and keep that from looking anywhere else."""
    with contextlib.ExitStack() as probes:
        listeners = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        ports = iter([each.getsockname()[1] for each in listeners])
    options = {
        f"{service}.{kind}": next(ports) for service in _SERVICES for kind in ("port", "port.grpc")
    }
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{options['s3.port']}",
        "AWS_ACCESS_KEY_ID": "made-up-id",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        command = [
            *(program, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=512", "-volume.max=100"),
            *("-s3", "-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in options.items())),
        ]
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            _make_bucket(server, options["s3.port"], environment, Path(log.name))
            yield environment
        finally:
            server.kill()
            server.wait()


def _make_bucket(
    server: "subprocess.Popen[bytes]", port: int, environment: dict[str, str], log: Path
) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        if server.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.1)
    client_for(environment).create_bucket(Bucket=BUCKET)
