"""These tests run in the environment that `make test-vllm` makes, and skip in any other."""

import importlib.util
import os

import pytest

from benchmarks.harness.machine import outside_interfaces

HAS_VLLM = importlib.util.find_spec("vllm") is not None

if HAS_VLLM:
    # vLLM reads these as it is imported, here and in every server.
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_NO_USAGE_STATS="1",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
    )


@pytest.fixture(scope="package", autouse=True)
def _confined_vllm():
    if not HAS_VLLM:
        pytest.skip("needs vLLM: run `make test-vllm`")
    if outside_interfaces():
        pytest.skip("vLLM listens on every interface: run pytest under scripts/loopback-only")


@pytest.fixture
def folder(tmp_path):
    """The checkpoint of `llama(0)`, in several files."""
    from tests.vllm.tiny import llama

    llama(0).save_pretrained(tmp_path / "model", max_shard_size="500KB")
    return tmp_path / "model"
