"""The commands and the benchmark, on a machine whose driver is the double."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.doubles import ROOT


def run(double, *arguments):
    environment = {**os.environ, "LD_LIBRARY_PATH": str(Path(double.library._name).parent)}
    command = [sys.executable, "-m", *arguments]
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_doctor_tries_the_device_and_says_what_it_has_run_on(double):
    out = run(double, "tensorferry", "doctor")
    assert f"  {double.kind:<7} 2 devices; reads between processes work, by mapped" in out
    assert out.count("never on real hardware") == 2


@pytest.mark.parametrize("kind", ["cuda"])
def test_the_benchmark_reports_every_target(double, tmp_path):
    options = ["--mib=1", "--rounds=1", "--seconds=0", f"--folder={tmp_path}"]
    out = run(double, "benchmarks.devices", *options)
    assert out.count(", met") + out.count(", missed") == 5
