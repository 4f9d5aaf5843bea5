"""The fuzzer's targets without the fuzzer: their seeds, seeded damage, and past findings."""

import random

import pytest

from tests.fuzz.mutate import mutate
from tests.fuzz.targets import FINDINGS, TARGETS
from tests.support import PATIENCE

ROUNDS = 150


@pytest.fixture
def target(name, tmp_path):
    with TARGETS[name](tmp_path) as target:
        yield target


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_are_valid(target):
    target.patience = PATIENCE
    for seed in target.seeds:
        target.feed(seed)


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_accepted_or_refused_with_our_error(target):
    dice = random.Random(0)
    refused = 0
    for _ in range(ROUNDS):
        refused += not target.accepts(mutate(dice.choice(target.seeds), dice, target.textual))
    assert refused > 0


@pytest.mark.parametrize(
    ("name", "finding"), [(path.parent.name, path.name) for path in sorted(FINDINGS.glob("*/*"))]
)
def test_what_once_broke_a_parser_is_now_handled(target, name, finding):
    target.patience = PATIENCE
    accepted = target.accepts((FINDINGS / name / finding).read_bytes())
    assert accepted == finding.startswith("valid-")
