import subprocess
import sys

import pytest

from benchmarks.messaging.__main__ import CONTESTANTS, report
from tests.support.outside import ROOT, confined, peer_python


def test_the_drop_in_is_compared_with_the_best_ucxx_on_its_path():
    seconds = dict(zip(CONTESTANTS, [2, 3, 8, 10, 40, 20, 4, 5], strict=True))
    *_, local, tcp, wire = report(
        {each: {"64B": time} for each, time in seconds.items()}, ["64B"]
    ).split("\n")
    assert "1.50 (MISSES 2)" in local
    assert "2.00 (meets 1.2)" in tcp
    assert "1.25" in wire and "(" not in wire


@pytest.mark.slow
def test_it_runs_beside_the_real_ucxx():
    peer_python("ucxx")
    arguments = ["-c", "ferry-local", "ucxx-local-polling", "-w", "64B", "multi", "-r", "1"]
    command = [*confined(), sys.executable, "-m", "benchmarks.messaging", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "times as fast, local" in done.stdout
