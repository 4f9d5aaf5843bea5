"""Whole programs: the vendor's, the example, the benchmark, and one that ends its cluster."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from benchmarks.harness.local_ray import loopback_environment
from tests.cluster.versions import puts_in_the_driver
from tests.support.outside import ROOT, confined, gpt2_checkpoint, smollm_folder
from tests.support.ray_programs import run_vendor_program

pytestmark = pytest.mark.slow


def test_the_vendors_yr_example():
    printed = run_vendor_program("ray_yr_transport.py")
    assert "via HCCS: device=npu:0, shape=torch.Size([1024])" in printed
    assert "via RDMA: device=cpu, shape=torch.Size([1024])" in printed


def test_the_vendors_cleanup_example():
    assert run_vendor_program("ray_yr_cleanup.py") == ""


def test_the_vendors_hccl_transport_example():
    assert "Sum of transferred tensor: 6\n" in run_vendor_program("ray_hccl_transport.py")


@puts_in_the_driver
def test_the_end_of_the_cluster_leaves_no_port_or_memory():
    program = """
        import os, ray
        from pathlib import Path
        from tensorferry.compat.ray_ascend import register_yr_tensor_transport
        from tests.cluster.peers import numbers, slabs_of
        from tests.support import PATIENCE, eventually

        def listening():
            rows = [row.split() for row in Path("/proc/net/tcp").read_text().splitlines()[1:]]
            return {int(row[1].partition(":")[2], 16) for row in rows if row[3] == "0A"}

        ray.init(num_cpus=0, include_dashboard=False)
        register_yr_tensor_transport(["cpu"])
        refs = [ray.put(numbers(), _tensor_transport=name) for name in ("YR", "FERRY")]
        held = ray.get(refs)
        assert {31501, 2379} < listening() and len(slabs_of(os.getpid())) == 2
        ray.shutdown()
        eventually(lambda: not (listening() or slabs_of(os.getpid())), PATIENCE)
        assert all(tensor.equal(numbers()) for tensor in held) and not ray.is_initialized()
    """
    with loopback_environment() as environment:
        command = [*confined(), sys.executable, "-c", textwrap.dedent(program)]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_trainer_updates_gpt2_in_two_rollout_actors(cluster):
    model = Path(gpt2_checkpoint()).parent
    command = [sys.executable, ROOT / "examples/ray_rollouts.py", "--steps", "1", "--model", model]
    environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    checksums = re.findall(r"both rollouts updated in \d+ ms, (\w+) verified", done.stdout)
    assert len(set(checksums)) == 2
    assert re.search(r"reward \d\.\d: .The ferry left the harbour and \w", done.stdout)


@pytest.mark.timeout(600)
def test_fsdp2_trainers_on_one_node_keep_a_replica_on_the_other_in_step(cluster):
    program = ["-m", "examples.weight_sync.on_ray", "--steps", "2", "--model", smollm_folder()]
    environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
    done = subprocess.run(
        [sys.executable, *program], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(set(re.findall(r"version \d: (\w+) verified", done.stdout))) == 2
    assert "The ferry to the island leaves at " in done.stdout


def test_the_benchmark_times_and_checks_a_pair(cluster):
    from benchmarks.ray_transport.measure import measure, report

    (duel,) = measure(cluster, ["store"], ["1KiB"], turns=1)
    assert (duel.ours.title, duel.rival.title) == ("FERRY", "object store")
    assert f"{duel.rival_seconds / duel.our_seconds:#.3g}" in report([duel])
