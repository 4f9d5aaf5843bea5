"""The manual's Python runs, and prints what it says."""

import ast
import re
import subprocess
import sys

import pytest

from tests.docs.pages import PAGES, blocks, programs, promised_output
from tests.support.outside import ROOT, confined

IMPORTS = re.compile(r"^.*\bimport\b.*$", re.MULTILINE)
NETWORKED = re.compile(r"\b(ray|ray_ascend|ucxx|ucp|nixl|distributed)\b")

PROGRAMS = [
    pytest.param(program, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, program in enumerate(programs(page.read_text()))
]


def run(program, folder):
    imports = "\n".join(IMPORTS.findall(program))
    launcher = confined() if NETWORKED.search(imports) else []
    script = folder / "example.py"
    script.write_text(f"import pathlib; ROOT = pathlib.Path({str(ROOT)!r})\n{program}")
    done = subprocess.run(
        [*launcher, sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, done.stderr
    printed = done.stdout.splitlines()
    assert [line for line in promised_output(program) if line not in printed] == [], done.stdout


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_runs_and_prints_what_it_says(program, tmp_path):
    run(program, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_block_is_found_and_is_python(page):
    text = page.read_text()
    assert len(blocks(text)) == text.count("```python") + text.count("<!-- setup")
    for block in blocks(text):
        compile(block.code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def test_only_fragments_are_left_out_and_wrong_output_is_noticed(tmp_path):
    (program,) = programs(
        "<!-- setup\nx = 1\n-->\n"
        "<!-- fragment -->\n```python\nx = 2\n```\n"
        "```python\nprint(x)  # 1\n```\n"
    )
    run(program, tmp_path)
    with pytest.raises(AssertionError):
        run(program.replace("# 1", "# 2"), tmp_path)
