"""Runs programs that start a Ray cluster of their own."""

import subprocess
import sys

from benchmarks.harness.local_ray import loopback_environment
from tests.support.outside import confined, vendor_file


def run_vendor_program(name):
    return run_program(vendor_file(f"programs/{name}"))


def run_program(path):
    """Run a program for ray_ascend on four emulated NPUs, and return what it prints."""
    command = ["-m", "tensorferry", "run", "--emulate-npu", "4", path]
    with loopback_environment() as environment:
        # The programs use fixed ports, so they get a network namespace.
        done = subprocess.run(
            [*confined(), sys.executable, *command], env=environment, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
