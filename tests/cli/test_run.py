"""`tensorferry run` and `compat.install`."""

import subprocess
import sys

import pytest

WHOSE = "from yr.datasystem import TransferEngine; print(TransferEngine.__module__.split('._')[0])"
OURS = "tensorferry.compat.yr"


def python(code, cwd=None):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=cwd)


@pytest.fixture
def vendor(tmp_path):
    """A folder with an installed original and a sibling of it."""
    (tmp_path / "yr/datasystem").mkdir(parents=True)
    (tmp_path / "yr/__init__.py").write_text("mark = 'the parent'")
    (tmp_path / "yr/sibling.py").write_text("mark = 'the sibling'")
    (tmp_path / "yr/datasystem/__init__.py").write_text("class TransferEngine: pass")
    return tmp_path


@pytest.mark.parametrize("form", [["program.py"], ["-m", "program"]])
def test_a_program_gets_its_arguments_and_gives_its_status(ferry_command, tmp_path, form):
    (tmp_path / "program.py").write_text(
        f"import sys; {WHOSE}; print(__name__, sys.argv[1:]); sys.exit(7)"
    )
    arguments = ["-m", "x", "--help", "--", "a b"]
    done = ferry_command("run", *form, *arguments, status=7, cwd=tmp_path)
    assert done.stdout.splitlines() == [OURS, f"__main__ {arguments}"]


def test_children_and_grandchildren_get_the_drop_ins(ferry_command, tmp_path):
    (tmp_path / "program.py").write_text(
        "import multiprocessing, subprocess, sys\n"
        "def child():\n"
        f"    exec({WHOSE!r}); sys.stdout.flush()\n"
        f"    subprocess.run([sys.executable, '-c', {WHOSE!r}], cwd='/')\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=child).start()\n"
    )
    assert ferry_command("run", tmp_path / "program.py").stdout.split() == [OURS, OURS]


def test_an_installed_vendor_keeps_its_other_modules(ferry_command, vendor):
    (vendor / "program.py").write_text(
        f"{WHOSE}; import yr.sibling, tensorferry.compat.yr as ours\n"
        "print(yr.mark, yr.sibling.mark, yr.datasystem is ours)"
    )
    lines = ferry_command("run", vendor / "program.py").stdout.splitlines()
    assert lines == [OURS, "the parent the sibling True"]


def test_the_environments_own_sitecustomize_still_runs(ferry_command, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customized = True")
    (tmp_path / "program.py").write_text(f"{WHOSE}; print(customized)")
    done = ferry_command("run", tmp_path / "program.py", PYTHONPATH=str(tmp_path))
    assert done.stdout.split() == [OURS, "True"]


def test_nothing_to_run_is_a_usage_error(ferry_command):
    assert "name a script" in ferry_command("run", status=2).stderr
    assert "name a script" in ferry_command("run", "-m", status=2).stderr
    assert "absent.py" in ferry_command("run", "absent.py", status=2).stderr


def test_importing_binds_nothing():
    assert "No module named 'yr'" in python(f"import tensorferry.compat.yr; {WHOSE}").stderr


@pytest.mark.parametrize("children", [True, False])
def test_install_binds_from_code(children):
    done = python(
        "import subprocess, sys; from tensorferry import compat\n"
        f"compat.install(children={children}); compat.install(children={children})\n"
        f"{WHOSE}; sys.stdout.flush(); subprocess.run([sys.executable, '-c', {WHOSE!r}])"
    )
    assert done.stdout.split() == [OURS] * (1 + children)


def test_installing_late_warns_and_still_binds(vendor):
    done = python(f"{WHOSE}; import tensorferry.compat as c; c.install(); {WHOSE}", cwd=vendor)
    assert done.stdout.split() == ["yr.datasystem", OURS]
    assert "imported before install()" in done.stderr
