"""The example in which an FSDP2 trainer updates a running vLLM server."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.outside import ROOT, smollm_folder
from tests.vllm.servers import PATIENCE, Server

PORT = 8300


@pytest.mark.timeout(2 * PATIENCE)
def test_the_server_gives_the_tokens_of_transformers_after_each_step():
    from examples.weight_sync.smollm import PROMPT

    model = smollm_folder()
    backend = ["--weight-transfer-config", '{"backend": "tensorferry"}']
    options = ["--load-format", "tensorferry", *backend]
    with Server(model, PORT, *options, VLLM_SERVER_DEV_MODE="1") as server:
        server.wait_until_ready()
        untrained = server.complete(PROMPT, 7)["choices"][0]["text"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        master = ["--master-addr", "127.0.0.1", "--master-port", str(PORT + 1)]
        example = ["-m", "examples.weight_sync.to_vllm", "--model", model, "--server", server.url]
        printed = subprocess.check_output(
            [*torchrun, *master, *example, "--steps", "2"], cwd=ROOT, text=True
        )
        texts = dict(re.findall(r"^version (\d): .(.*)., as in transformers$", printed, re.M))
        assert list(texts) == ["1", "2"]
        assert texts["2"] != untrained
        assert json.loads(server.request("/weight_info")) == {"weight_version": "2"}
