"""Each bad form raises `CheckpointError`, which names the file and the cause."""

import io
import os
import pickle
import tracemalloc
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorferry as ferry
from tests.storage.forms import entry, raw, write_index, write_shard
from tests.storage.seeded import SEEDED
from tests.support import MiB, promptly

PAIR = {"a": entry("F32", [2], 0, 8), "b": entry("U8", [3], 8, 11)}
GOOD = raw(PAIR, 11)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:248dfc\nsize 548105171\n"
INDEX = "model.safetensors.index.json"


def zipped_pickle():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return stream.getvalue()


BAD_FILES = {
    "Git LFS pointer": POINTER,
    "pickle from torch.save": zipped_pickle(),
    "is a pickle": pickle.dumps({"w": [0.5] * 9}, 2),
    "HTML": b"<!DOCTYPE html><title>Sign in</title>",
    "empty": b"",
    "truncated: it has only 5 bytes": GOOD[:5],
    "truncated in its header": GOOD[:30],
    "truncated, or tensor 'b'": GOOD[:-1],
    "2 trailing bytes": GOOD + b"xx",
    "'a' and 'b' overlap": raw(PAIR | {"b": entry("U8", [3], 7, 10)}, 10),
    "'b' is out of range": raw(PAIR | {"b": entry("U8", [2**40], 8, 8 + 2**40)}, 11),
    "invalid or out of range": raw({"a": entry("U8", [1], -1, 0)}, 1),
    "gap of 1 bytes": raw(PAIR | {"b": entry("U8", [3], 9, 12)}, 12),
    "disagrees with its shape": raw({"a": entry("F32", [2**40], 0, 8)}, 8),
    "invalid shape": raw({"a": entry("U8", [True], 0, 1)}, 1),
    "impossibly large shape": raw({"a": entry("U8", [0, 2**62, 4], 0, 0)}, 0),
    "over the limit of 100000000": (10**8 + 1).to_bytes(8, "little") + b"{}",
    "unknown dtype 'F128'": raw({"a": entry("F128", [1], 0, 16)}, 16),
    "dtype F6_E2M3": raw({"a": entry("F6_E2M3", [4], 0, 3)}, 3),
    "dtype F4, which numpy lacks": raw({"a": entry("F4", [4], 0, 2)}, 2),
    "not valid JSON": raw(b'{"a":' + b"[" * 100_000, 0),
    "UTF-8": raw(b'{"\xff":1}', 0),
    "not a JSON object": raw(b"[]", 0),
    "'a' twice": raw(b'{"a":1,"a":2}', 0),
}


def assert_refused(path, cause, named=None):
    __tracebackhide__ = True
    with promptly(), pytest.raises(ferry.CheckpointError) as caught:
        ferry.load(path, "numpy")
    message = str(caught.value)
    assert str(named or path) in message and cause in message.replace(str(path), "")


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file(tmp_path, cause):
    path = tmp_path / "model.safetensors"
    path.write_bytes(BAD_FILES[cause])
    assert_refused(path, cause)


@pytest.mark.parametrize("start", [b"{", b"\0"])
def test_a_huge_stated_header_is_not_read(tmp_path, start):
    path = tmp_path / "model.safetensors"
    path.write_bytes((10**8 + (start == b"{")).to_bytes(8, "little") + start)
    os.truncate(path, 2**30)
    tracemalloc.start()
    try:
        assert_refused(path, "header")
        assert tracemalloc.get_traced_memory()[1] < MiB
    finally:
        tracemalloc.stop()


def test_what_is_not_there(tmp_path):
    assert_refused(tmp_path / "absent", "no such file")
    assert_refused(tmp_path, "holds no safetensors file")
    (tmp_path / "pytorch_model.bin").write_bytes(zipped_pickle())
    assert_refused(tmp_path, "pickle")
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "pipe", "not a regular file")
    (tmp_path / "model.safetensors").symlink_to("../blobs/gone")
    assert_refused(tmp_path, "target ../blobs/gone is missing", tmp_path / "model.safetensors")


def test_a_folder_that_leaves_the_choice_open(tmp_path):
    write_shard(tmp_path / "one.safetensors", a=1)
    write_shard(tmp_path / "two.safetensors", a=1)
    assert_refused(tmp_path, "several checkpoints")
    write_shard(tmp_path / "model-00001-of-00002.safetensors", a=1)
    assert_refused(tmp_path, "index is missing")


def test_an_unusual_index_beside_a_file_that_it_does_not_list(tmp_path):
    write_shard(tmp_path / "1.safetensors", a=1)
    write_index(tmp_path / "old.safetensors.index.json", a="./1.safetensors")
    write_shard(tmp_path / "new.safetensors", a=2)
    assert_refused(tmp_path, "name one: old.safetensors.index.json, new.safetensors")


@pytest.mark.parametrize(
    "stems",
    [
        ["model-00001-of-00002"],
        ["model-00001-of-00002.fp16"],
        ["model.fp16-00002-of-00002"],
        ["model_00001_of_00002"],
        ["model-1of2"],
        ["model-00000-of-00001"],
        ["model-00000-of-00001", "model-00001-of-00001"],
    ],
    ids="+".join,
)
def test_a_shard_loads_only_by_its_name(tmp_path, stems):
    shards = [write_shard(tmp_path / f"{stem}.safetensors", a=1) for stem in stems]
    assert_refused(tmp_path, "index is missing")
    assert list(ferry.load(shards[0], "numpy")) == ["a"]


@pytest.mark.parametrize(
    "model",
    [
        "pytorch_model.bin",
        "pytorch_model-00001-of-00002.bin",
        "pytorch_model.bin.index.json",
        "consolidated.00.pth",
        "tf_model.h5",
        "flax_model.msgpack",
        "model.gguf",
        "model.onnx",
    ],
)
def test_an_adapter_is_not_taken_for_the_model_beside_it(tmp_path, model):
    adapter = write_shard(tmp_path / "adapter_model.safetensors", a=1)
    for name in (model, "adapter_model.bin"):
        (tmp_path / name).write_bytes(zipped_pickle())
    assert_refused(tmp_path, f"beside {model}")
    assert list(ferry.load(adapter, "numpy")) == ["a"]


@pytest.mark.parametrize("sharded", [False, True])
def test_the_same_tensors_under_another_name_make_a_folder_ambiguous(tmp_path, sharded):
    old = write_shard(tmp_path / f"model{'-00001-of-00001' * sharded}.safetensors", a=1)
    if sharded:
        write_index(tmp_path / INDEX, a=old.name)
    write_shard(tmp_path / "model.fp16.safetensors", a=2)
    write_shard(tmp_path / "consolidated.safetensors", other=2)
    assert list(ferry.load(tmp_path, "numpy")) == ["a"]
    write_shard(tmp_path / "weights.safetensors", a=2)
    assert_refused(tmp_path, "weights.safetensors both hold 'a', so name one")


def test_a_single_file_that_its_index_lists_as_one_of_several(tmp_path):
    write_shard(tmp_path / "model.safetensors", a=1)
    write_shard(tmp_path / "head.safetensors", b=1)
    write_index(tmp_path / INDEX, a="model.safetensors", b="head.safetensors")
    assert_refused(tmp_path, "name one")
    (tmp_path / INDEX).write_bytes(POINTER)
    assert list(ferry.load(tmp_path, "numpy")) == ["a"]


def test_a_stale_or_damaged_index(tmp_path):
    index, shard = tmp_path / INDEX, write_shard(tmp_path / "1.safetensors", a=1)
    assert_refused(write_index(index, a=shard.name, b="2.safetensors"), "2.safetensors is missing")
    assert_refused(write_index(index, b=shard.name), "1.safetensors lacks the tensor 'b'")
    assert_refused(write_index(index, a=3), "no file name")
    shard.write_bytes(POINTER)
    assert_refused(write_index(index, a=shard.name), "Git LFS pointer", shard)
    for contents, cause in [(POINTER, "LFS"), (b"{}", "no weight_map"), (b'{"wei', "not valid")]:
        index.write_bytes(contents)
        assert_refused(index, cause)


def test_an_index_cannot_leave_its_folder(tmp_path):
    outside = write_shard(tmp_path / "outside.safetensors", a=1)
    (tmp_path / "model/inner").mkdir(parents=True)
    for name in ("../outside.safetensors", "inner/../../outside.safetensors", str(outside)):
        assert_refused(write_index(tmp_path / "model" / INDEX, a=name), "outside the folder")


def loads_whole_or_is_refused(path, contents):
    path.write_bytes(contents)
    try:
        tensors = ferry.load(path, "numpy")
    except ferry.CheckpointError as error:
        assert str(path) in str(error)
    else:
        data = contents[8 + int.from_bytes(contents[:8], "little") :]
        assert sorted(b"".join(each.tobytes() for each in tensors.values())) == sorted(data)


@settings(SEEDED, max_examples=200)
@given(at=st.integers(0, len(GOOD)), cut=st.integers(0, 3), new=st.binary(max_size=3))
def test_damage_anywhere_is_noticed_or_harmless(tmp_path, at, cut, new):
    loads_whole_or_is_refused(tmp_path / "file", GOOD[:at] + new + GOOD[at + cut :])


numbers = st.integers(-1, 12) | st.sampled_from([2**31, 2**63, 2**64, 10**400])
values = st.recursive(
    numbers | st.none() | st.booleans() | st.floats() | st.sampled_from(["U8", "F4", "F64", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=4,
)


@settings(SEEDED, max_examples=200)
@given(
    name=st.sampled_from(["a", "b", "c", "__metadata__"]),
    fields=st.dictionaries(
        st.sampled_from(list(PAIR["b"])), values | st.lists(numbers, max_size=2)
    ),
)
def test_any_value_in_a_header_is_noticed_or_harmless(tmp_path, name, fields):
    loads_whole_or_is_refused(tmp_path / "file", raw(PAIR | {name: PAIR["b"] | fields}, 11))
