import contextlib

import pytest

from tests.support.relay import Relay


@pytest.fixture
def key_path(tmp_path, monkeypatch):
    """Where the key file will be, for a user who has none yet."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config/tensorferry/key"


@pytest.fixture
def relay():
    with contextlib.closing(Relay()) as relay:
        yield relay
