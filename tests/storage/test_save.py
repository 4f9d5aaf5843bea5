"""`save` writes what it is given, and never harms the old file."""

import errno
import os
import socket
import threading
import time
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

import tensorferry as ferry
from tests.storage.faults import Stall, refuse
from tests.storage.forms import firsts, write_shard
from tests.support import BIG, MiB, pattern


@pytest.fixture
def old(tmp_path):
    return write_shard(tmp_path / "model.safetensors", old=1)


def assert_untouched(path):
    assert firsts(ferry.load(path, "numpy")) == {"old": 1}
    assert os.listdir(path.parent) == [path.name]


def test_each_name_gets_its_values_in_c_order(old):
    base = torch.arange(24.0).reshape(4, 6).requires_grad_()
    tensors = {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "stepped": base[1:, ::2],
        "expanded": base[0].expand(3, 6),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
    }
    arrays = {"reversed": np.arange(5)[::-1], "big-endian": np.arange(5, dtype=">i4")}
    ferry.save(tensors | arrays, old, {"é": "ü"})
    with safetensors.safe_open(old, "pt") as file:
        assert file.metadata() == {"é": "ü"}
        for name, tensor in (tensors | arrays).items():
            assert file.get_tensor(name).tolist() == tensor.tolist()


def test_no_tensors_make_a_valid_file(old):
    ferry.save({}, old)
    assert safetensors.torch.load_file(old) == ferry.load(old) == {}


def test_the_mode_is_kept_and_a_link_is_replaced(old, tmp_path):
    old.chmod(0o640)
    link = tmp_path / "link"
    link.symlink_to(old)
    ferry.save({"new": pattern(4)}, link)
    assert not link.is_symlink() and link.stat().st_mode & 0o777 == 0o640
    assert list(ferry.load(old)) == ["old"]


@pytest.mark.parametrize(
    ("tensors", "metadata", "kind", "cause"),
    [
        ([np.zeros(1)], None, TypeError, "dict of tensors"),
        ({1: np.zeros(1)}, None, TypeError, "name is text"),
        ({"w": {"nested": np.zeros(1)}}, None, TypeError, "'w' cannot be saved"),
        ({"w": np.zeros(1, np.complex128)}, None, ferry.InvalidArgumentError, "format lacks"),
        ({"w": torch.eye(2).to_sparse()}, None, ferry.InvalidArgumentError, "'w'.*sparse"),
        ({"__metadata__": np.zeros(1)}, None, ferry.InvalidArgumentError, "reserves"),
        ({"w": torch.empty([1] * 65)}, None, ferry.InvalidArgumentError, "65 dimensions"),
        ({}, {"step": 3}, TypeError, "text to text"),
    ],
)
def test_bad_arguments_leave_the_old_file(old, tensors, metadata, kind, cause):
    with pytest.raises(kind, match=cause):
        ferry.save(tensors, old, metadata)
    assert_untouched(old)


def test_more_tensors_than_could_be_loaded_are_refused(old):
    with pytest.raises(ferry.InvalidArgumentError, match="over the limit of 1000000"):
        ferry.save(dict.fromkeys(range(1_000_001)), old)
    assert_untouched(old)


def test_a_bad_path_is_named(tmp_path):
    for path, kind in [(tmp_path, IsADirectoryError), (tmp_path / "no/file", FileNotFoundError)]:
        with pytest.raises(kind, match=f"saving {path} failed"):
            ferry.save({}, path)


def test_a_kill_leaves_the_old_file_and_nothing_else(spawn, old, stall):
    def save_half(site):
        site.stuck = Stall(MiB)
        tensors = {"first": pattern(BIG), "second": site.stuck.array}
        threading.Thread(target=ferry.save, args=(tensors, old)).start()
        site.stuck.wait_until_hit()

    stall(4096)  # Skips where the child could not make one.
    child = spawn(fresh=True)
    child.call(save_half)
    child.kill()
    assert_untouched(old)


def test_a_full_disk_leaves_the_old_file(mounted):
    def save(site):
        path = write_shard(folder / "model.safetensors", old=1)
        try:
            ferry.save({"w": pattern(BIG)}, path)
        finally:
            assert_untouched(path)

    child, folder = mounted("tmpfs", "size=1m")
    with pytest.raises(ferry.FileError, match=r"model.safetensors failed: No space"):
        child.call(save)


def test_the_old_file_is_replaced_only_once_the_new_one_is_on_the_disk(spawn, old):
    child = spawn(fresh=True)
    child.call(lambda site: refuse("fsync", errno.EIO))
    with pytest.raises(ferry.FileError, match="sync of"):
        child.call(lambda site: ferry.save({"w": pattern(4)}, old))
    assert_untouched(old)


def test_a_file_system_without_nameless_files(old, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # As a kernel that lacks it reads it.
    with pytest.raises(ferry.OutOfRangeError):
        ferry.save({"w": ferry.Buffer(4096, 10)}, old)
    assert_untouched(old)
    ferry.save({"new": pattern(4)}, old)
    assert list(ferry.load(old)) == ["new"] and os.listdir(old.parent) == [old.name]


@pytest.fixture
def half_saved(spawn, stall, monkeypatch):
    """Makes a child that is stuck in a save, where the file system has no nameless files."""

    def save_half(site, path, host):
        os.O_TMPFILE = os.O_DIRECTORY
        site.stuck = Stall(MiB)
        tensors = {"first": pattern(MiB), "second": site.stuck.array}
        with mock.patch("socket.gethostname", lambda: host):
            threading.Thread(target=ferry.save, args=(tensors, path)).start()
            site.stuck.wait_until_hit()

    def half_saved(path, host=None):
        before = set(path.parent.iterdir())
        child = spawn(fresh=True)
        child.call(save_half, path, host or socket.gethostname())
        (draft,) = set(path.parent.iterdir()) - before
        return child, draft

    stall(4096)  # Skips where the child could not make one.
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    return half_saved


def test_a_save_removes_the_drafts_of_killed_saves_and_no_live_one(old, half_saved):
    (first, _), (second, _), (last, live) = (half_saved(old) for _ in range(3))
    first.kill()
    second.kill()
    ferry.save({"new": pattern(4)}, old)
    assert set(old.parent.iterdir()) == {old, live}
    last.kill()
    ferry.save({"newer": pattern(4)}, old)
    assert list(ferry.load(old)) == ["newer"] and os.listdir(old.parent) == [old.name]


def test_the_draft_of_another_host_must_also_have_lain_still(old, half_saved):
    child, draft = half_saved(old, "elsewhere")
    child.kill()
    ferry.save({}, old)
    assert draft.exists()
    os.utime(draft, (time.time() - 601,) * 2)
    ferry.save({}, old)
    assert not draft.exists()


def test_saves_of_one_path_at_once_all_succeed(spawn, old):
    def save_often(site):
        with mock.patch("os.O_TMPFILE", os.O_DIRECTORY):
            for _ in range(100):
                ferry.save({"w": pattern(4)}, old)

    children = [spawn() for _ in range(3)]
    for child in children:
        child.begin(save_often)
    for child in children:
        child.result()
    assert list(ferry.load(old)) == ["w"] and os.listdir(old.parent) == [old.name]
