import shlex
import subprocess
import sys

import pytest

from tests.support.outside import ROOT, confined, smollm_folder


@pytest.mark.timeout(600)
def test_smollm2_trains_with_fsdp2_and_a_tensor_parallel_replica_follows(tmp_path):
    def torchrun(role, port):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        master = ["--master-addr", "127.0.0.1", "--master-port", str(port)]
        program = ["-m", f"examples.weight_sync.{role}", "--steps", "2", "--model", model]
        return f"{shlex.join([*launcher, *master, *program])} > {shlex.quote(str(tmp_path / role))}"

    model = smollm_folder()
    both = f"{torchrun('serve', 29501)} & {torchrun('train', 29500)} && wait $!"
    script = f"export GLOO_SOCKET_IFNAME=lo; {both}"
    done = subprocess.run(
        [*confined(), "sh", "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    published, served = ((tmp_path / role).read_text().splitlines() for role in ("train", "serve"))
    assert len({line.split()[2] for line in published}) == 3
    assert [line.split()[:3] for line in served] == [line.split() for line in published]
    assert served[0].split()[3:] != served[-1].split()[3:]
