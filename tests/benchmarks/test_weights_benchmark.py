import json
import os
import subprocess
import sys

import pytest

from tests.support.outside import ROOT, confined


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="the replicas' hosts need root")
def test_each_job_is_timed_and_checked(tmp_path):
    options = ["--rounds", "1", "--scale", "0.04", "--json", tmp_path / "run.json"]
    command = [*confined(), sys.executable, "-m", "benchmarks.weights", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert {"a loop of copy_", "Gloo", "DCP", "one replica"} <= {row["baseline"] for row in rows}
    assert all(row["seconds"] > 0 and row["baseline_seconds"] > 0 for row in rows)
