"""The sample of the conformance suite that `--spread` draws."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.outside import ROOT
from tests.support.sample import is_drawn, sample_of


def test_each_sample_has_its_share_of_the_cases_and_samples_cover_them_all():
    for test in map(str, range(50)):
        draws = [
            {case for case in range(6) if is_drawn(sample, test, case, 3)} for sample in range(40)
        ]
        assert {len(draw) for draw in draws} == {2}
        assert set().union(*draws) == set(range(6))


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_sample_follows_the_commit(tmp_path):
    def git(*arguments):
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        environment = {"PATH": os.environ["PATH"]}
        subprocess.run(["git", *author, *arguments], cwd=tmp_path, env=environment, check=True)

    git("init")
    samples = set()
    for message in "ab":
        git("commit", "--allow-empty", "-m", message)
        samples |= {sample_of(tmp_path), sample_of(tmp_path)}
    assert len(samples) == 2


def test_without_git_the_sample_follows_the_sources(tmp_path):
    (tmp_path / "src").mkdir()
    samples = set()
    for text in "aba":
        (tmp_path / "src/module.py").write_text(text)
        samples.add(sample_of(tmp_path))
    assert len(samples) == 2


def test_the_header_names_a_sample_that_repeats_the_run():
    def collect(sample):
        options = ["--collect-only", "--spread", "3", "tests/conformance/test_notifications.py"]
        command = [sys.executable, "-m", "pytest", *options]
        environment = os.environ | {"TEST_SAMPLE": sample}
        printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
        named = printed.partition("TEST_SAMPLE=")[2].split()[0]
        return named, [line for line in printed.splitlines() if "<Function" in line]

    sample, tests = collect("")
    assert collect(sample) == (sample, tests)
    assert collect("another")[1] != tests
