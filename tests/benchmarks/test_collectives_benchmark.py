import subprocess
import sys

import pytest

from benchmarks.collectives.__main__ import report
from benchmarks.collectives.ranks import Rank
from tests.support.outside import ROOT, confined, peer_python


def test_a_target_is_a_ratio_to_gloo():
    text = report({"ferry": [1e-5, 1e-3], "gloo": [2e-4, 3e-3]}, ["4KiB", "1MiB"], ranks=2)
    rows = [line.replace("|", " ").split() for line in text.splitlines()[-2:]]
    assert rows == [
        ["ferry", "gloo", "4KiB", "20.0", "10", "met"],
        ["ferry", "gloo", "1MiB", "3.00", "4", "MISSED"],
    ]


def test_a_contestant_that_adds_nothing_is_caught():
    class Idle(Rank):
        def allreduce_of(self, array):
            return lambda: None

    with pytest.raises(ValueError, match="the sum is wrong"):
        Idle(0, 2).time(4096, 0)


@pytest.mark.slow
def test_it_runs_beside_mpi():
    peer_python("mpi4py")
    options = ["-c", "ferry", "mpi", "-s", "4KiB", "-r", "1", "--duration", "0"]
    command = [*confined(), sys.executable, "-m", "benchmarks.collectives", *options]
    _, times, checks = subprocess.check_output(command, cwd=ROOT, text=True).split("\n\n")
    assert checks.splitlines()[-1].replace("|", " ").split()[:3] == ["ferry", "mpi", "4KiB"]
    rows = times.splitlines()[-2:]
    assert [row.split()[1] for row in rows] == ["ferry", "mpi"]
    assert all(float(row.split()[3]) > 0 for row in rows)
