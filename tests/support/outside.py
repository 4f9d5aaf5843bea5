"""What some tests need from outside the repository. Each skips with a reason where it is absent."""

import functools
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests/programs"
LOOPBACK_ONLY = str(ROOT / "scripts/loopback-only")


def vendor_file(name):
    """A vendor's example, reference page or record, which is not ours to distribute."""
    folder = os.environ.get("TEST_VENDOR_FILES")
    if not folder or not Path(folder, name).exists():
        pytest.skip(f"needs the vendor's {name} in the folder that TEST_VENDOR_FILES names")
    return Path(folder, name).absolute()


@functools.cache
def _try_to_confine():
    return subprocess.run([LOOPBACK_ONLY, "true"], capture_output=True, text=True)


def confined():
    """The prefix that runs another project's program where loopback is the only network."""
    trial = _try_to_confine()
    if trial.returncode == 125:
        pytest.skip(" ".join(trial.stderr.split()))
    return [LOOPBACK_ONLY]


def peer_python(package):
    """The interpreter that has the libraries which the drop-ins stand in for."""
    environment = ROOT / ".venv-peers"
    if not any(environment.glob(f"lib/*/site-packages/{package}")):
        pytest.skip(f"needs the real {package}: run `make peers`")
    return str(environment / "bin/python")


def wheel_ucx():
    """The libucp that comes with the real ucxx, which is newer than a distribution's."""
    environment = Path(peer_python("libucx")).parents[1]
    return str(next(environment.glob("lib/*/site-packages/libucx/lib/libucp.so.0")))


def gpt2_checkpoint():
    """Its tokenizer comes along, for the tests that run later with no network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetch(name):
        cached = try_to_load_from_cache("openai-community/gpt2", name)
        return cached if isinstance(cached, str) else hf_hub_download("openai-community/gpt2", name)

    try:
        fetch("tokenizer.json")
        return fetch("model.safetensors")
    except OSError as error:
        pytest.skip(f"needs openai-community/gpt2: {error}")


def smollm_folder():
    """Where there is no network, it has to be in the cache already."""
    from huggingface_hub import snapshot_download

    from benchmarks.harness.machine import outside_interfaces

    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]
    try:
        return snapshot_download(
            name, allow_patterns=files, local_files_only=not outside_interfaces()
        )
    except OSError as error:
        pytest.skip(f"needs {name}: {error}")
