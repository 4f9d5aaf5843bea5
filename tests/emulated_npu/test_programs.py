"""Whole programs under `tensorferry run --emulate-npu`."""

import contextlib
import os
import re
import subprocess
import sys

import pytest

from tests.support.hosts import IPV4
from tests.support.npu import emulating
from tests.support.outside import PROGRAMS, ROOT, confined, vendor_file

SMOKE = "tests/python/smoke/test_python_api_smoke.py"
NOTICE = "tensorferry: emulating npu:0 to npu:1 in host memory\n"


def run(*command, status=0, **environment):
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=170
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def test_a_program_for_the_vendors_packages_runs():
    done = run(*confined(), *emulating(2), PROGRAMS / "yr_read.py")
    assert (done.stdout, done.stderr) == ("[4, 5, 6, 7]\n", NOTICE)


def test_the_quick_example_runs_unchanged():
    done = run(*confined(), *emulating(2), vendor_file("programs/yr_quick_example.py"))
    assert (done.stdout, done.stderr) == ("code=0, msg=\nequal: True\n", NOTICE)


def test_the_system_test_passes():
    done = run(*emulating(2), "-m", "unittest", "tests.python.st.test_python_api_st", "-v")
    assert re.search(r"Ran 4 tests.*\n\nOK\n$", done.stderr)


def test_a_child_has_the_device_without_torch_npu_and_says_nothing(tmp_path):
    child = "import torch; print(torch.ones(1, device='npu:1'), type(torch.__loader__).__name__)"
    (tmp_path / "program.py").write_text(
        "import subprocess, sys\n"
        "assert 'torch' not in sys.modules\n"
        f"subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    )
    done = run(*emulating(2), tmp_path / "program.py")
    assert done.stdout == "tensor([1.], device='npu:1') SourceFileLoader\n"
    assert done.stderr == NOTICE


def test_ray_finds_the_npus_and_a_cpu_for_each_unless_told_otherwise(tmp_path):
    pytest.importorskip("ray")
    (tmp_path / "program.py").write_text(
        "from ray._private.resource_and_label_spec import ResourceAndLabelSpec as Node\n"
        "for node in Node(), Node(num_cpus=3, resources={'NPU': 2}):\n"
        "    found = node.resolve(True, '127.0.0.1').to_resource_dict()\n"
        "    print(int(found['NPU']), int(found['CPU']))"
    )
    done = run(*confined(), *emulating(100), tmp_path / "program.py")
    npus, cpus, *chosen = map(int, done.stdout.split())
    assert npus == 100 and cpus > 100 and chosen == [2, 3]
    assert "Traceback" not in done.stderr


def test_it_is_opt_in(tmp_path):
    (tmp_path / "program.py").write_text("import torch_npu")
    done = run(*emulating(1)[:-2], tmp_path / "program.py", status=1)
    assert "No module named 'torch_npu'" in done.stderr


def test_a_real_torch_npu_is_never_shadowed(tmp_path):
    (tmp_path / "torch_npu.py").write_text("")
    (tmp_path / "program.py").write_text("print('started'); import torch_npu")
    installed = run(*emulating(1), tmp_path / "program.py", status=1, PYTHONPATH=str(tmp_path))
    assert "will not shadow" in installed.stderr and not installed.stdout
    beside_the_script = run(*emulating(1), tmp_path / "program.py", status=1)
    assert "will not shadow" in beside_the_script.stderr


@pytest.mark.parametrize("count", ["0", "128", "two"])
def test_a_wrong_count_is_a_usage_error(count):
    assert "error: " in run(*emulating(count), "program.py", status=2).stderr


def test_the_smoke_program_runs_between_two_hosts(hosts):
    def smoke(host, role, *options):
        common = ["--role", role, "--local-hostname", f"{IPV4[host]}:18481", "--size", "4096"]
        on_host = ["ip", "netns", "exec", hosts[host]]
        return [*on_host, *emulating(2), SMOKE, *common, "--device-id", str(host), *options]

    command = smoke(0, "owner", "--register-count", "4", "--hold-seconds", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as owner, contextlib.ExitStack() as cleanup:
        cleanup.callback(owner.kill)
        peer = f"{IPV4[0]}:18481"
        ready, _, addresses = owner.stdout.readline().strip().partition(" remote_addrs=")
        assert (
            ready == f"[OWNER_READY] local_hostname={peer} device_id=0 register_count=4 size=4096"
        )
        mark, *flags = owner.stdout.readline().split()
        assert mark == "[OWNER_READY_FOR_REQUESTER]"
        assert flags == [
            "--peer-hostname",
            peer,
            "--peer-device-id",
            "0",
            "--remote-addrs",
            addresses,
        ]

        done = run(*smoke(1, "requester", *flags, "--auto-verify-data", "--requester-count", "2"))
        assert done.stdout.splitlines() == [
            *[f"[REQUESTER_DONE] peer_hostname={peer} batch_size=4 bytes_each=4096"] * 2,
            "[REQUESTER_CONCURRENT_DONE] requester_count=2",
        ]
        wrong = run(*smoke(1, "requester", *flags, "--verify-byte", "9"), status=1)
        assert "[ERROR] 4096 of the 4096 bytes" in wrong.stderr and not wrong.stdout

        owner.communicate("\n", timeout=60)
        assert owner.returncode == 0


def test_the_smoke_program_refuses_wrong_usage():
    common = ["--local-hostname", "127.0.0.1:1", "--device-id", "0", "--size", "1"]
    done = run(sys.executable, SMOKE, "--role", "requester", *common, status=2)
    assert "needs --peer-hostname" in done.stderr
