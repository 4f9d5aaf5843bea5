"""`demo`, `bench` and `doctor`."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file


def test_the_demo_moves_and_verifies_generated_weights(ferry_command):
    done = ferry_command("demo")
    assert "Transport:    mapped" in done.stdout
    assert "GB/s" in done.stdout and "every byte verified" in done.stdout
    assert "the next sync raised, and the replica keeps version 5" in done.stdout
    assert done.stderr == ""


def test_the_demo_takes_a_checkpoint_and_obeys_the_environment(ferry_command, tmp_path):
    tensors = {"w": np.random.default_rng(0).random((500, 500)), "step": np.array(3)}
    save_file(tensors, tmp_path / "model.safetensors")
    out = ferry_command("demo", tmp_path / "model.safetensors", TENSORFERRY_TRANSPORTS="tcp").stdout
    assert "2 tensors, 2.0 MB" in out and "Transport:    tcp" in out and "verified" in out


@pytest.mark.parametrize("contents", [None, b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_the_demo_names_a_bad_checkpoint(ferry_command, tmp_path, contents):
    path = tmp_path / "broken.safetensors"
    if contents is not None:
        path.write_bytes(contents)
    error = ferry_command("demo", path, status=1).stderr
    assert str(path) in error and "Traceback" not in error


def test_bench_covers_each_transport_and_verb(ferry_command):
    done = ferry_command("bench", "--mib", 4, "--json", TENSORFERRY_TRANSPORTS="mapped,tcp")
    rows = json.loads(done.stdout)["results"]
    assert {(row["transport"], row["verb"]) for row in rows} == {
        (transport, verb) for transport in ("mapped", "tcp") for verb in ("read", "write")
    }
    assert {row["nbytes"] for row in rows} == {64, 1 << 20, 2 << 20, 4 << 20}
    assert all(row["verified"] and row["microseconds"] > 0 for row in rows)


def test_bench_runs_between_a_listener_and_a_client(ferry_command):
    command = [
        sys.executable,
        "-m",
        "tensorferry",
        "bench",
        "--listen",
        "127.0.0.1:0",
        "--mib",
        "2",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as listener:
        try:
            address = listener.stdout.readline().split()[-1]
            table = ferry_command(
                "bench", "--connect", address, TENSORFERRY_TRANSPORTS="tcp"
            ).stdout
        finally:
            listener.send_signal(signal.SIGINT)
    assert listener.returncode == 130
    rows = [line.split() for line in table.splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [("tcp", "verified")] * 8
    assert address in ferry_command("bench", "--connect", address, status=1).stderr


def test_progress_shows_on_a_terminal(on_terminal):
    shown = on_terminal("bench", "--mib", "1", TENSORFERRY_TRANSPORTS="mapped")
    assert b"Measuring [" in shown and b" 50%" in shown and b"100%" in shown


def test_doctor_tries_each_transport(ferry_command):
    lines = ferry_command("doctor", TENSORFERRY_TRANSPORTS="mapped,ring").stdout.splitlines()
    words = [line.split() for line in lines]
    assert ["mapped", "works"] in words and ["ring", "works"] in words
    assert any(line.startswith("  io_uring: ") for line in lines)
    assert "TENSORFERRY_TRANSPORTS" in lines[words.index(["tcp", "works,", "but", "off"]) + 1]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make a network namespace")
def test_doctor_gives_the_cause_and_the_remedy():
    # A new namespace has its loopback interface down.
    command = ["unshare", "--net", sys.executable, "-m", "tensorferry", "doctor"]
    out = subprocess.run(command, capture_output=True, text=True).stdout
    assert "tcp     unavailable: " in out and "remedy: bring the loopback interface up" in out


def test_doctor_says_how_to_get_ucx(ferry_command):
    out = ferry_command("doctor", TENSORFERRY_UCX_LIBRARY="/absent/libucp.so.0").stdout
    assert "ucx     unavailable: " in out and "remedy: install UCX" in out


def test_doctor_blames_an_empty_key_and_no_transport(ferry_command):
    done = ferry_command("doctor", status=1, TENSORFERRY_KEY="")
    assert "TENSORFERRY_KEY is empty" in done.stderr and "remedy" not in done.stdout


def test_a_wrong_variable_is_named(ferry_command):
    error = ferry_command("doctor", status=1, TENSORFERRY_TRANSPORTS="roce").stderr
    assert "TENSORFERRY_TRANSPORTS names 'roce'" in error
