"""scripts/loopback-only, which keeps other projects' listeners off the network."""

import json
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import PATIENCE
from tests.support.outside import LOOPBACK_ONLY, ROOT, confined


def test_the_command_has_loopback_alone_and_the_callers_ids():
    program = """if True:
        import json, os, socket
        from benchmarks.harness.machine import outside_interfaces
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).close()
        print(json.dumps({
            "interfaces": outside_interfaces(),
            "address": socket.gethostbyname(socket.gethostname()),
            "ids": [os.getuid(), os.getgid()],
            "home": os.environ["HOME"],
        }))
    """
    command = [*confined(), sys.executable, "-c", program]
    seen = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert not Path(seen.pop("home")).exists()
    assert seen == {"interfaces": [], "address": "127.0.0.1", "ids": [os.getuid(), os.getgid()]}


def test_arguments_input_and_status_pass_through():
    command = [*confined(), "sh", "-c", 'cat; printf "[%s]" "$@"; exit 7', "sh", "a b", "", "*"]
    done = subprocess.run(command, input="in", capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (7, "in[a b][][*]", "")


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_nothing_outlives_it(ending, tmp_path):
    command = [*confined(), "sh", "-c", "sleep 100 & echo started; read line"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as launcher:
        assert launcher.stdout.readline() == b"started\n"
        if ending == "kill":
            launcher.kill()
        else:
            launcher.stdin.close()
        # The pipe ends only when `sleep`, which holds it too, has gone.
        assert select.select([launcher.stdout], [], [], PATIENCE)[0]
        assert launcher.stdout.read() == b""


def test_where_namespaces_are_forbidden_it_says_so_and_runs_nothing(tmp_path):
    confined()
    refusing = tmp_path / "unshare"
    refusing.write_text("#!/bin/sh\necho 'Operation not permitted' >&2\nexit 1\n")
    refusing.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [LOOPBACK_ONLY, "echo", "ran"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (125, "")
    assert "Operation not permitted" in done.stderr and "allow user namespaces" in done.stderr
