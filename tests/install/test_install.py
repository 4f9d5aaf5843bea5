"""Each way to install, into a bare environment. Slow, so only `make test-install` runs these."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.outside import ROOT

pytestmark = [
    pytest.mark.skipif(not os.environ.get("TEST_INSTALL"), reason="run `make test-install`"),
    pytest.mark.timeout(900),
]

PYTHONS = os.environ.get("TEST_PYTHONS", "").split()

USE = """
import importlib.util, pkgutil, sys
import tensorferry
assert tensorferry.__file__.startswith(sys.prefix), tensorferry.__file__
assert not any(importlib.util.find_spec(name) for name in ("torch", "ray", "cuda", "yr"))
for module in pkgutil.walk_packages(tensorferry.__path__, "tensorferry."):
    try:
        if not module.name.endswith("__main__"):
            __import__(module.name)
    except ModuleNotFoundError as error:
        plug_in = any(part in module.name for part in (".integrations.", "torch_npu", "ray_ascend"))
        extras = ["torch", "ray", "prometheus_client", "vllm"] if plug_in else []
        extras += ["botocore"] if ".s3." in module.name else []
        assert error.name in extras, (module.name, error)
try:
    tensorferry.load("s3://bucket/model", "numpy")
    raise AssertionError("S3 works without its extra")
except tensorferry.UnavailableError as error:
    assert "tensorferry[s3]" in str(error)
import numpy
tensorferry.save({"w": numpy.arange(5_000_000)}, "model.safetensors")
assert (tensorferry.load(".", "numpy")["w"] == numpy.arange(5_000_000)).all()
import importlib.metadata
assert importlib.metadata.version("tensorferry") == tensorferry.__version__
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_and_use(requirement, folder, *options, python=sys.executable):
    """Returns what `doctor` says there."""
    run(python, "-m", "venv", "env", cwd=folder)
    run("env/bin/pip", "install", *options, requirement, cwd=folder)
    run("env/bin/python", "-c", USE, cwd=folder)
    (folder / "program.py").write_text("from yr.datasystem import Result; print(Result())")
    assert "code=0" in run("env/bin/tensorferry", "run", "program.py", cwd=folder)
    assert "every byte verified" in run("env/bin/tensorferry", "demo", cwd=folder)
    return run("env/bin/tensorferry", "doctor", cwd=folder)


@pytest.mark.parametrize("name", PYTHONS or [pytest.param(sys.executable, id="this")])
def test_the_sdist_builds_a_manylinux_wheel(name, tmp_path):
    found = shutil.which(name)
    assert found, f"there is no interpreter {name}"
    python = os.path.abspath(found)
    tools = [f"PYTHON={python}", f"VENV={tmp_path / 'tools'}"] if PYTHONS else []
    run("make", "wheel", f"DIST={tmp_path}", *tools, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert len(list(tmp_path.glob("*.tar.gz"))) == 1
    audit = run("auditwheel", "show", wheel, cwd=tmp_path)
    tag = re.search(r'platform\s+tag:\s+"(manylinux_\w+)"', audit)
    assert tag and tag[1] in wheel.name, audit
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"tensorferry"}
    assert {"tensorferry/py.typed", "tensorferry/_native.pyi"} <= set(names)
    install_and_use(wheel, tmp_path, python=python)
    (library,) = tmp_path.glob("env/lib/*/site-packages/tensorferry/_native*.so")
    assert "liburing" not in run("ldd", library, cwd=tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git clone")
def test_a_git_url_installs_without_liburing(tmp_path):
    doctor = install_and_use(f"git+{ROOT.as_uri()}", tmp_path, "-Ccmake.define.FERRY_LIBURING=OFF")
    assert "built without liburing" in doctor
