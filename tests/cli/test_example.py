import subprocess
import sys

import pytest

from tests.support.outside import ROOT, gpt2_checkpoint


@pytest.mark.slow
def test_real_gpt2_weights_are_synced_step_after_step():
    command = [ROOT / "examples/sync_gpt2.py", "--steps", "2", "--checkpoint", gpt2_checkpoint()]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, *steps = done.stdout.splitlines()
    assert first == "version 0: 161 tensors, lm_head tied to wte"
    assert [step.split()[-1] for step in steps] == ["verified", "verified"]
    assert steps[0].split()[-2] != steps[1].split()[-2]
