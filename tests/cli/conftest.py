import contextlib
import os
import pty
import subprocess
import sys

import pytest


@pytest.fixture
def ferry_command():
    """Runs the command line, and checks its exit status."""

    def run(*arguments, status=0, cwd=None, given="", **environment):
        done = subprocess.run(
            [sys.executable, "-m", "tensorferry", *map(str, arguments)],
            capture_output=True,
            input=given,
            text=True,
            timeout=170,
            cwd=cwd,
            env=os.environ | environment,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def on_terminal():
    """Runs the command line, and returns what it showed on a terminal as its standard error."""

    def run(*arguments, **environment):
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "tensorferry", *arguments]
        shown, environment = b"", os.environ | environment
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment):
            os.close(theirs)
            with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
                while chunk := terminal.read(4096):
                    shown += chunk
        return shown

    return run
