"""Saves to places where a file can be written but not renamed."""

import errno
import os
import subprocess

import pytest

import tensorferry as ferry
from tests.storage.faults import refuse
from tests.storage.forms import firsts, write_shard
from tests.support import MiB, assert_same, pattern

OLD_COULD_BE_LOST = "so the old file could be lost on the way; save under a new name"


def save(site, path, **options):
    ferry.save({"w": pattern(40 * MiB).reshape(5, -1).T, "b": pattern(3)}, path, **options)


def assert_saved(site, path):
    assert_same(ferry.load(path, "numpy")["w"], pattern(40 * MiB).reshape(5, -1).T)


@pytest.fixture
def on_a_bucket(spawn):
    """A child whose kernel answers as a bucket's mount does, and refuses writes at an offset."""

    def restrict(site):
        os.O_TMPFILE = os.O_DIRECTORY
        refuse("renameat", errno.ENOSYS)
        refuse("pwritev", errno.EINVAL)

    child = spawn(fresh=True)
    child.call(restrict)
    return child


@pytest.mark.parametrize("options", [{}, {"max_shard_bytes": MiB}], ids=["file", "shards"])
def test_a_new_checkpoint_is_saved_and_an_old_one_is_kept(on_a_bucket, tmp_path, options):
    def listing():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    on_a_bucket.call(save, tmp_path / "model", **options)
    before = listing()
    assert len(before) == (3 if options else 1)
    with pytest.raises(ferry.FileError, match=f"cannot rename, {OLD_COULD_BE_LOST}"):
        on_a_bucket.call(save, tmp_path / "model", **options)
    assert listing() == before
    assert_saved(None, tmp_path / "model")


def test_a_failed_save_leaves_no_part_of_a_new_file(on_a_bucket, tmp_path):
    with pytest.raises(ferry.OutOfRangeError):
        on_a_bucket.call(lambda site: ferry.save({"w": ferry.Buffer(4096, 9)}, tmp_path / "model"))
    assert os.listdir(tmp_path) == []


def test_a_bind_mounted_file_is_written_only_while_it_is_empty(mounted):
    def bind(site):
        for name in ("outside", "model"):
            (folder / name).touch()
        subprocess.run(["mount", "--bind", folder / "outside", folder / "model"], check=True)

    child, folder = mounted("tmpfs")
    child.call(bind)
    child.call(save, folder / "model")
    with pytest.raises(ferry.FileError, match=f"mount point, {OLD_COULD_BE_LOST}"):
        child.call(save, folder / "model")
    child.call(assert_saved, folder / "outside")


@pytest.mark.parametrize(("mode", "cause"), [(0o755, "cannot be written"), (0o1777, "sticky bit")])
def test_a_writable_file_that_cannot_be_replaced(spawn, become_nobody, tmp_path, mode, cause):
    child = spawn(fresh=True)
    (tmp_path / "empty").touch()
    write_shard(tmp_path / "old", a=1)
    for path in tmp_path.iterdir():
        path.chmod(0o666)
    tmp_path.chmod(mode)
    child.call(lambda site: (os.chdir(tmp_path), become_nobody(site)))
    child.call(save, "empty")
    assert_saved(None, tmp_path / "empty")
    with pytest.raises(ferry.FileError, match=cause):
        child.call(save, "old")
    assert firsts(ferry.load(tmp_path / "old", "numpy")) == {"a": 1}
