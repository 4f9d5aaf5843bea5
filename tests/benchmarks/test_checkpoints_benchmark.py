import subprocess
import sys

import pytest

from tests.support.outside import ROOT


@pytest.mark.slow
def test_a_rank_is_timed_and_checked_beside_get_slice():
    command = [
        sys.executable,
        "-m",
        "benchmarks.checkpoints",
        "-j",
        "rank",
        "-r",
        "1",
        "--width",
        "64",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "one rank: speed / get_slice" in done.stdout
