"""Dask and ucxx's own benchmark, unchanged, on the ucxx drop-in."""

import importlib.util
import os
import subprocess
from pathlib import Path

import pytest

from tests.compat.test_ucxx import RUN
from tests.support.outside import PROGRAMS, confined, peer_python, wheel_ucx


def run(*arguments, **variables):
    done = subprocess.run(
        [*confined(), *RUN, *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(not importlib.util.find_spec("distributed_ucxx"), reason="needs Dask")
@pytest.mark.parametrize(
    ("protocol", "variables"),
    [
        ("ucxx", {}),
        ("ucx", {"DASK_DISTRIBUTED_UCXX__MULTI_BUFFER": "True"}),
        pytest.param("ucx", {"TENSORFERRY_TRANSPORTS": "tcp"}, marks=pytest.mark.slow),
        pytest.param("ucx", {"TENSORFERRY_UCXX_WIRE": "1"}, marks=pytest.mark.slow),
    ],
    ids=["ucxx", "ucx-multi-buffer", "tcp", "wire"],
)
def test_dask_shuffles_an_array(protocol, variables):
    if "TENSORFERRY_UCXX_WIRE" in variables:
        variables = variables | {"TENSORFERRY_UCX_LIBRARY": wheel_ucx()}
    printed = run(PROGRAMS / "dask_shuffle.py", protocol, **variables)
    assert printed == f"{protocol} tensorferry.compat.ucxx\n"


@pytest.mark.parametrize(
    "options", [[], ["--n-buffers", "3", "--reuse-alloc"]], ids=["one", "many"]
)
def test_the_originals_send_recv_benchmark_runs(tmp_path, options):
    # Only the Python package is borrowed, so the original could not load its libraries.
    [original] = Path(peer_python("ucxx")).parents[1].glob("lib/*/site-packages/ucxx")
    (tmp_path / "ucxx").symlink_to(original)
    command = ["-m", "ucxx.benchmarks.send_recv", "--n-bytes", "1MiB", *options]
    printed = run(*command, PYTHONPATH=str(tmp_path))
    rows = dict(map(str.strip, line.split("|")) for line in printed.splitlines() if "|" in line)
    assert (rows["Bytes"], rows["UCX_NET_DEVICES"]) == ("1.00 MiB", "all")
    assert rows["Bandwidth (median)"].endswith("B/s")
