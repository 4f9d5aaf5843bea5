"""The drop-in answers bad and odd calls as the original does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.outside import confined, peer_python

CHECKS = str(Path(__file__).with_name("yr_checks.py"))

EXPECTED = {
    "kOk": [
        "early: finalize",
        "initialize",
        "register",
        "adjacent",
        "tuples",
        "arrays",
        "the entry before the zero",
        "finalize",
        "finalize twice",
        "initialize again",
        "an old registration",
    ],
    "kNotReady": [
        "early: read",
        "early: register",
        "early: register nothing",
        "early: unregister an empty batch",
        "late: register",
    ],
    "kNotFound": [
        "its first entry",
        "unregister inside",
        "unregister with a stranger",
        "the entry before the stranger",
    ],
    "kRuntimeError": ["port in use"],
    "TypeError": [
        "address None",
        *(f"{v} {k}" for v in ("negative", "float", "huge", "text") for k in ("length", "entry")),
    ],
}


def answers_of(*command):
    done = subprocess.run([*command, CHECKS], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def ours():
    return answers_of(sys.executable, "-m", "tensorferry", "run")


def test_each_call_gets_its_code(ours):
    codes = {label: code for label, code in ours.items() if isinstance(code, str)}
    expected = dict.fromkeys(codes, "kInvalid")
    expected |= {label: code for code, labels in EXPECTED.items() for label in labels}
    assert codes == expected


def test_codes_and_results_behave_like_pybind_objects(ours):
    assert list(ours["codes"].values()) == [0, 2, 3, 5, 8, 9, 36]
    assert ours["a code"] == [False, True, 0, "ErrorCode.kOk", "<ErrorCode.kOk: 0>", "kNotFound"]
    assert ours["success"] == ["Result(code=0, msg=)", True, "", False]
    assert ours["failure"] == [True, True, "code=8, msg="]
    assert (ours["early: port"], ours["port is the one given"]) == (-1, True)


def test_the_real_library_gives_the_same_answers(ours):
    assert answers_of(*confined(), peer_python("yr")) == ours
