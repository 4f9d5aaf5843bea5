"""The commands and the benchmark, on a machine whose driver is the double."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.devices.__main__ import table_beside_torch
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
    assert out.count(", met") + out.count(", missed") == 7


def test_the_comparison_with_torch_times_and_checks_each_workload():
    """On the CPU, since no double can stand in for a torch that has CUDA."""
    pytest.importorskip("torch")
    table = table_beside_torch(1 << 20, rounds=1, seconds=0, device="cpu")
    assert table.count(", met") + table.count(", missed") == 4


@pytest.mark.parametrize("kind", ["cuda"])
def test_the_questions_about_the_driver_are_answered(double):
    out = run(double, "benchmarks.devices.questions")
    assert out.count("?\n") == 4
    assert out.count("one batch") == 3
    assert "cuIpcCloseMemHandle: " in out


@pytest.mark.parametrize("kind", ["cuda"])
def test_the_gpu_script_says_that_there_is_no_gpu(double, tmp_path):
    environment = {**os.environ, "LD_LIBRARY_PATH": str(Path(double.library._name).parent)}
    command = [sys.executable, ROOT / "scripts/test-gpu", tmp_path]
    done = subprocess.run(command, env=environment | {"DOUBLE_DEVICES": "0"}, capture_output=True)
    assert done.returncode == 1
    assert "no GPU: CUDA does not start: error 100" in (tmp_path / "report.md").read_text()
