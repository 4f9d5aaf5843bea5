"""The vendor's names, and the programs that are written against them."""

import importlib
import json
import os
import re
import subprocess
import sys
from functools import reduce

import numpy as np
import pytest

from tensorferry import apps
from tensorferry.compat.npu import runtime
from tests.support.outside import PROGRAMS, ROOT, vendor_file

EXAMPLES = ROOT / "examples" / "apps"


def python(*arguments, cwd=ROOT):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_package_exports_the_vendors_names(capsys):
    assert (runtime.AppRunner, runtime.Sequence) == (apps.AppRunner, apps.Sequence)
    for name in ("device", "xclbin", "hw_context", "kernel", "bo", "xclBOSyncDirection"):
        assert getattr(runtime, name) is getattr(runtime.pyxrt, name) is getattr(apps.pyxrt, name)
    instance = runtime.kernelinstance.KernelInstance()
    assert (instance._portlist, instance._tloc) == ([], (0, 0))
    runtime.print_dolphin()
    assert "~~~" in capsys.readouterr().out


def test_every_name_in_the_specification_exists():
    text = vendor_file("spec/npu-runtime.txt").read_text()

    def find(path):
        module, *attributes = path.split(".")
        return reduce(getattr, attributes, importlib.import_module(f"{runtime.__name__}.{module}"))

    declared = r"^(?:class |exception )?npu\.runtime\.(\w+\.\w+)"
    paths = re.findall(declared, text, re.MULTILINE)
    methods = re.findall(r"(\w+)\(self: npu\.runtime\.([\w.]+)", text)
    paths += [f"{owner}.{method}" for method, owner in methods]
    assert len(paths) > 70
    assert [path for path in paths if not callable(find(path))] == []

    owners = {"flags": "bo.flags", "cu_access_mode": "kernel.cu_access_mode"}
    members = re.findall(r"= <(\w+)\.(\w+): (\d+)>", text)
    assert len(members) > 40
    for enum, name, value in members:
        member = find(f"pyxrt.{owners.get(enum, enum)}.{name}")
        assert repr(member) == f"<{enum}.{name}: {value}>"


def run_on_myapp(program, folder):
    python(EXAMPLES / "write_myapp.py", cwd=folder)
    return python("-m", "tensorferry", "run", program, cwd=folder)


def test_a_program_for_the_vendors_package_runs(tmp_path):
    printed = run_on_myapp(PROGRAMS / "npu_threshold.py", tmp_path)
    assert printed.split() == ["0"] * 128 + ["255"] * 128


def test_the_vendors_example_runs_unchanged(tmp_path):
    printed = run_on_myapp(vendor_file("programs/npu_apprunner_example.py"), tmp_path)
    values = printed.strip("[]\n").split()
    assert (len(values), set(values)) == (256, {"0", "255"})


def test_every_submodule_has_its_vendor_name(tmp_path):
    (tmp_path / "program.py").write_text(
        "import npu.runtime.aie_host_utils, npu.runtime.apprunner, npu.runtime.kernelinstance\n"
        "from npu.runtime import AppRunner, bo\n"
        "from npu.runtime.pyxrt import run\n"
        "from npu.runtime.sequence import RTPOp\n"
        "app = AppRunner('myapp.xclbin')\n"
        "print(type(app.threshold) is npu.runtime.kernelinstance.KernelInstance,\n"
        "      type(app.threshold.level) is RTPOp, type(app.allocate(1).bo) is bo)\n"
    )
    assert run_on_myapp("program.py", tmp_path) == "True True True\n"


def test_importing_loads_no_extra_and_looks_for_no_npu():
    program = (
        "import sys, threading, tensorferry.compat.npu.runtime;"
        "import tensorferry.apps._backend as backend;"
        "print({'ipywidgets', 'IPython', 'PIL'} & set(sys.modules), threading.active_count(),"
        "backend.pyxrt.cache_info().misses)"
    )
    assert python("-c", program) == "set() 1 0\n"


@pytest.mark.parametrize("height", [2, 3, 31])
def test_the_example_turns_a_picture_into_its_edge_map(tmp_path, height):
    image = pytest.importorskip("PIL.Image")
    picture = np.zeros((height, 45, 3), np.uint8)
    picture[:, 10:20] = 200
    image.fromarray(picture).save(tmp_path / "in.png")
    python(EXAMPLES / "edge_map.py", tmp_path / "in.png", tmp_path / "out.png")
    expected = np.zeros((height, 45))
    expected[:, [9, 20]] = 255
    assert np.array_equal(image.open(tmp_path / "out.png"), expected)


def test_the_benchmark_checks_and_times_each_application():
    command = [sys.executable, "-m", "benchmarks.apps", "--json", "--seconds", "0"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stdout, done.stderr
    results = json.loads(done.stdout)["results"]
    assert len(results) == (14 if os.environ.get("RIALLTO_APPS") else 2)
    assert all(r["ratio"] == r["frame_ms"] / r["numpy_ms"] for r in results)
    assert done.returncode == any(r["ratio"] > 2 for r in results)
