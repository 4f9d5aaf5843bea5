"""The ucxx drop-in. Its listeners take every interface, so these run in a network of their own."""

import os
import subprocess
import sys

import pytest

from tests.support.outside import PROGRAMS, ROOT, confined, vendor_file

RUN = [sys.executable, "-m", "tensorferry", "run"]


@pytest.mark.parametrize(
    "transports", ["", pytest.param("tcp", marks=pytest.mark.slow)], ids=["local", "tcp"]
)
def test_the_api(transports):
    done = subprocess.run(
        [*confined(), *RUN, "-m", "pytest", "-q", "--noconftest", "tests/compat/ucxx_checks.py"],
        cwd=ROOT,
        env={**os.environ, "TENSORFERRY_TRANSPORTS": transports},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def run_pair(server, client):
    """Runs two programs, each with its role as its argument, and returns what they print."""
    script = """
        server=$1 client=$2; shift 2
        "$@" "$server" server & pid=$!
        trap 'kill $pid 2>/dev/null' EXIT
        until grep -q ':3419 ' /proc/net/tcp*; do kill -0 $pid || exit 1; sleep 0.05; done
        "$@" "$client" client && wait $pid
    """  # 3419 is their port, in hexadecimal.
    command = [*confined(), "bash", "-c", script, "-", server, client, *RUN]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_two_programs_for_ucxx_talk_to_each_other():
    assert run_pair(PROGRAMS / "ucxx_echo.py", PROGRAMS / "ucxx_echo.py") == "reversed: True\n"


@pytest.mark.slow
def test_the_quickstart_runs_unchanged():
    programs = (vendor_file(f"programs/ucxx_numpy_{side}.py") for side in ("server", "client"))
    assert "Sending incremented NumPy array" in run_pair(*programs)
