import os
import subprocess
import sys

import pytest


@pytest.fixture
def ferry_command():
    """Runs the command line, and checks its exit status."""

    def run(*arguments, status=0, cwd=None, **environment):
        done = subprocess.run(
            [sys.executable, "-m", "tensorferry", *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=170,
            cwd=cwd,
            env=os.environ | environment,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
