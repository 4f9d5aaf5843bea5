"""The private file that holds the default key."""

import os
import stat
import subprocess
import sys

import pytest

import tensorferry as ferry
from tensorferry._engine import key_file
from tests.support import in_threads
from tests.support.channels import connected


def write(path, contents, mode=0o600):
    path.parent.mkdir(parents=True)
    path.write_bytes(contents)
    path.chmod(mode)


def test_tickets_make_no_file_and_a_channel_makes_a_private_one(key_path, new_site):
    here, there = new_site(transports=["tcp"]), new_site()
    here.check_round_trip(here.engine.open(there.serve()))
    assert not key_path.parent.exists()
    connected(here, there)
    assert os.listdir(key_path.parent) == ["key"]
    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600
    assert stat.S_IMODE(key_path.parent.stat().st_mode) == 0o700
    assert len(bytes.fromhex(key_path.read_text())) == 32


@pytest.mark.parametrize("options", [{"key": "given"}, {"security": "none"}], ids=str)
def test_an_engine_that_needs_no_default_key_makes_no_file(key_path, new_site, options):
    connected(new_site(**options), new_site(**options))
    assert not key_path.parent.exists()


def test_those_who_start_together_get_one_key(key_path):
    assert set(in_threads(16, lambda _: key_file.read_or_make())) == {key_path.read_bytes().strip()}


@pytest.mark.parametrize("config", [None, "", "relative"])
def test_without_an_absolute_config_folder_it_is_under_the_home(monkeypatch, tmp_path, config):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME")
    if config is not None:
        monkeypatch.setenv("XDG_CONFIG_HOME", config)
    assert key_file.read_or_make() + b"\n" == (tmp_path / ".config/tensorferry/key").read_bytes()


def of_another_user(path):
    if os.geteuid() != 0:
        pytest.skip("giving a file away needs root")
    write(path, b"key")
    os.chown(path, 65534, 65534)


def as_node(make):
    return lambda path: (path.parent.mkdir(parents=True), make(path))


BAD_FILES = {
    "open to the group": (lambda path: write(path, b"key", 0o640), "chmod 600"),
    "another user's": (of_another_user, "belongs to another user"),
    "empty": (lambda path: write(path, b" \n"), "holds no key"),
    "huge": (lambda path: write(path, b"k" * 5000), "holds no key"),
    "a FIFO": (as_node(lambda path: os.mkfifo(path, 0o600)), "holds no key"),
    "a folder": (as_node(lambda path: path.mkdir(0o700)), "Is a directory"),
    "a broken link": (as_node(lambda path: path.symlink_to("absent")), "link to nothing"),
    "under a file": (lambda path: path.parents[1].touch(), "set TENSORFERRY_KEY"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_when_it_is_needed_and_not_before(key_path, new_site, name):
    spoil, cause = BAD_FILES[name]
    spoil(key_path)
    site = new_site(transports=["tcp"])
    site.check_round_trip(site.engine.open(site.serve()))
    with pytest.raises(ferry.FerryError, match=cause) as caught:
        site.engine.listen_blocking()
    assert str(key_path) in str(caught.value)


def printed_key(**environment):
    command = [sys.executable, "-m", "tensorferry", "key"]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


def test_the_printed_key_lets_an_engine_with_no_file_in(key_path, new_site):
    key = printed_key()
    by_file, by_hand = new_site(), new_site(key=key)
    for here, there in ((by_file, by_hand), (by_hand, by_file)):
        connected(here, there)
        here.check_round_trip(here.engine.open(there.serve()))
    assert key == printed_key() == key_path.read_text().strip()
    assert printed_key(TENSORFERRY_KEY="given") == "given"
