import subprocess
import sys

import pytest

from benchmarks.serving.__main__ import report
from benchmarks.serving.sides import Side
from tests.support.outside import ROOT, confined, peer_python


def test_a_target_is_a_ratio_to_the_original():
    text = report({("nixl", "tcp", False): [4e-5, 3e-2], ("nixl", "tcp", True): [2e-5, 2e-2]})
    rows = [line.replace("|", " ").split()[-3:] for line in text.splitlines()[-2:]]
    assert rows == [["2.00", "1.5", "met"], ["1.50", "2", "MISSED"]]


def test_a_contestant_that_reads_nothing_is_caught():
    class Idle(Side):
        def reader(self, ours, theirs):
            return lambda: None

    with pytest.raises(ValueError, match="the pages are wrong"):
        Idle().time(1, 0)


@pytest.mark.slow
def test_it_runs_beside_the_originals():
    peer_python("nixl")
    options = ["-p", "tcp", "-r", "1", "--duration", "0"]
    command = [*confined(), sys.executable, "-m", "benchmarks.serving", *options]
    rows = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-4:]
    assert [row.split()[1] for row in rows] == ["nixl", "nixl", "mooncake", "mooncake"]
