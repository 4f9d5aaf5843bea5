"""The device cannot be taken out of a process again, so the tests use it in a child."""

import pytest

from tests.support import AUTOMATIC, Child, npu


@pytest.fixture(scope="package")
def emulator():
    """Gives a child with two NPUs and an engine: the same one, unless a test has crashed it."""
    children = []

    def current():
        if not children or children[-1].ended:
            children.append(Child(npu.launcher(2)))
            children[-1].start(AUTOMATIC)
        return children[-1]

    yield current
    for child in children:
        child.discard()


@pytest.fixture
def inside(emulator):
    """As a decorator, it runs a function of the site there at once."""
    return emulator().call
