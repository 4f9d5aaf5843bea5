"""Runs every test of this folder once for each case in tests/support/cases.py."""

import os
from pathlib import Path

import pytest

from tests.support import CASES
from tests.support.sample import is_drawn


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture(params=["read", "write"])
def verb(request):
    return request.param


@pytest.fixture(
    params=[pytest.param("read", marks=pytest.mark.needs(reads_need_owner=True)), "write"]
)
def stalling_verb(request):
    """Each verb that cannot finish while the owner is frozen."""
    return request.param


@pytest.fixture(params=["blocking", "started"])
def perform(request):
    """Calls a verb by name, in each of its two forms."""

    def perform(remote, verb, *args, **kwargs):
        if request.param == "blocking":
            return getattr(remote, verb)(*args, **kwargs)
        return getattr(remote, f"start_{verb}")(*args, **kwargs).wait()

    return perform


def pytest_collection_modifyitems(config, items):
    def applies(item):
        return all(
            getattr(item.callspec.params["case"], capability) == value
            for mark in item.iter_markers("needs")
            for capability, value in mark.kwargs.items()
        )

    def drawn(item):
        case = item.callspec.params["case"] if item.path.parent == Path(__file__).parent else None
        if case is None:
            return True
        other_parameters = f"-{item.callspec.id}-".replace(f"-{case.name}-", "-", 1)
        test = f"{item.path.name} {item.originalname} {other_parameters}"
        of_devices = None if case.on_host else config.getoption("spread_devices")
        spread = of_devices or config.getoption("spread")
        return is_drawn(os.environ["TEST_SAMPLE"], test, CASES.index(case), spread)

    items[:] = [item for item in items if applies(item) and drawn(item)]
