import asyncio
from pathlib import Path

import pytest

from tests.support import Child
from tests.support.outside import confined, peer_python, wheel_ucx
from tests.ucxx_wire.lab import Original


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    """The variables for wire mode, with the libucx package as if it were installed."""
    folder = tmp_path_factory.mktemp("packages")
    (folder / "libucx").symlink_to(Path(wheel_ucx()).parents[1])
    return {"TENSORFERRY_UCXX_WIRE": "1", "PYTHONPATH": str(folder)}


@pytest.fixture(scope="session")
def labs():
    """Holds a child for as long as no test has failed in it."""
    held = []
    yield held
    for child in held:
        child.discard()


@pytest.fixture
def run(settings, labs):
    """Runs a coroutine function in the child, and gives it the real ucxx."""

    def set_up(site, python):
        site.original = Original(python)

    def run(test):
        if not labs:
            python = peer_python("ucxx")
            labs.append(Child([*confined(), "env", *map("=".join, settings.items())]))
            labs[0].call(set_up, python)
        try:
            labs[0].call(lambda site, test: asyncio.run(test(site.original)), test)
            assert labs[0].stderr() == ""
        except BaseException:
            labs.pop().discard()
            raise

    return run
