"""Every ordinary form of a checkpoint."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorferry as ferry
from tests.storage.faults import evict
from tests.storage.forms import entry, firsts, raw, write_index, write_shard
from tests.storage.seeded import SEEDED
from tests.support import MiB, assert_same, pattern, usage
from tests.support.outside import gpt2_checkpoint

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "model.safetensors"


def bytes_of(tensor):
    if isinstance(tensor, torch.Tensor):
        return tensor.reshape(-1).view(torch.uint8).numpy()
    return tensor.reshape(-1).view(np.uint8)


def numpy_dtype(code):
    return np.dtype(getattr(ml_dtypes, DTYPES[code], DTYPES[code]))


shapes = st.lists(st.sampled_from([0, 1, 3, 7, 40]), max_size=3)


@SEEDED
@given(
    tensors=st.dictionaries(st.text(max_size=5), st.tuples(st.sampled_from(list(DTYPES)), shapes)),
    padding=st.integers(0, 9),
    metadata=st.sampled_from([{}, *({"__metadata__": m} for m in ({}, None, {"step": 3}))]),
    framework=st.sampled_from(["torch", "numpy"]),
    cached=st.booleans(),
)
def test_any_valid_header_gives_aligned_writable_tensors(
    target, tensors, padding, metadata, framework, cached
):
    header, end = {}, 0
    for name, (code, shape) in tensors.items():
        start, end = end, end + int(np.prod(shape)) * numpy_dtype(code).itemsize
        header[name] = entry(code, shape, start, end)
    target.write_bytes(raw(dict(sorted(header.items())) | metadata, end, padding))
    if not cached:
        evict(target)
    loaded = ferry.load(target, framework)
    assert loaded.keys() == tensors.keys()
    for name, (code, shape) in tensors.items():
        tensor, stored = loaded[name], bytes_of(loaded[name])
        assert str(tensor.dtype).removeprefix("torch.") == DTYPES[code]
        assert list(tensor.shape) == shape
        assert_same(stored, pattern(end)[slice(*header[name]["data_offsets"])])
        assert stored.flags.writeable and stored.ctypes.data % tensor.itemsize == 0


def test_every_dtype_passes_both_ways_bit_for_bit(target, tmp_path):
    words = torch.from_numpy(pattern(96).copy() & 1).reshape(3, 32)
    names = [*DTYPES.values(), "float4_e2m1fn_x2"]
    tensors = {name: words.clone().view(getattr(torch, name)) for name in names}
    safetensors.torch.save_file(tensors, target, {"format": "pt"})
    loaded = ferry.load(target)
    assert {n: (t.dtype, t.shape) for n, t in loaded.items()} == {
        n: (t.dtype, t.shape) for n, t in tensors.items()
    }
    ferry.save(loaded, tmp_path / "ours", {"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == target.read_bytes()

    del tensors["float4_e2m1fn_x2"]
    ferry.save(ferry.load(target, "numpy", names=tensors), tmp_path / "ours")
    assert (tmp_path / "ours").read_bytes() == safetensors.torch.save(tensors)


@pytest.mark.slow
def test_the_real_gpt2_passes_both_ways(target):
    source = gpt2_checkpoint()
    ours = ferry.load(source)
    assert len(ours) == 160 and all(tensor.data_ptr() % 16 == 0 for tensor in ours.values())
    ferry.save(ours, target)
    for theirs in map(safetensors.torch.load_file, (source, target)):
        assert theirs.keys() == ours.keys()
        for name, tensor in theirs.items():
            assert torch.equal(tensor.view(torch.int32), ours[name].view(torch.int32))
    target.unlink()


@pytest.mark.slow
def test_a_tensor_over_two_gib_loads_whole(target):
    nbytes = 2**31 + 5
    with target.open("wb") as file:
        file.write(raw({"w": entry("U8", [nbytes], 0, nbytes)}, 100))
        file.seek(nbytes - 200, 1)
        file.write(pattern(100, 1))
    (tensor,) = ferry.load(target, "numpy").values()
    assert_same(tensor[:100], pattern(100))
    assert_same(tensor[-100:], pattern(100, 1))


def test_each_tensor_owns_its_memory(target):
    ferry.save({"large": pattern(48 * MiB), "kept": pattern(MiB + 1, 1)}, target)
    tensors = ferry.load(target)
    target.write_bytes(b"")
    before = usage().private_bytes
    del tensors["large"]
    assert before - usage().private_bytes > 40 * MiB
    assert_same(tensors["kept"].numpy(), pattern(MiB + 1, 1))


def test_a_folder_with_one_file(tmp_path):
    write_shard(tmp_path / "any.safetensors", a=1)
    (tmp_path / "._any.safetensors").write_bytes(b"a companion from macOS")
    assert firsts(ferry.load(tmp_path)) == {"a": 1}


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model", "other"])
def test_the_index_decides_which_shard_has_a_tensor(tmp_path, stem):
    write_shard(tmp_path / "1.safetensors", a=1, b=9, unlisted=9)
    write_shard(tmp_path / "2.safetensors", a=9, b=2)
    unlisted = "other-00001-of-00003" if stem == "other" else "consolidated"
    (tmp_path / f"{unlisted}.safetensors").write_bytes(b"never read")
    index = tmp_path / f"{stem}.safetensors.index.json"
    write_index(index, a="1.safetensors", b="2.safetensors")
    assert firsts(ferry.load(tmp_path)) == firsts(ferry.load(index)) == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("stem", "variant"),
    [("model", ""), ("diffusion_pytorch_model", ""), ("other", ""), ("model", ".fp16")],
)
def test_a_file_saved_beside_older_shards_wins(tmp_path, stem, variant):
    homes = {
        name: write_shard(tmp_path / f"{stem}-{n}-of-2{variant}.safetensors", **{name: 1}).name
        for n, name in enumerate("ab", 1)
    }
    index = write_index(tmp_path / f"{stem}.safetensors.index{variant}.json", **homes)
    assert firsts(ferry.load(tmp_path)) == {"a": 1, "b": 1}
    new = dict.fromkeys("ab", np.full(4, 2, np.uint8))
    ferry.save(new, tmp_path / f"{stem}{variant}.safetensors")
    assert firsts(ferry.load(tmp_path)) == {"a": 2, "b": 2}
    assert firsts(ferry.load(index)) == {"a": 1, "b": 1}
    index.unlink()
    assert firsts(ferry.load(tmp_path)) == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("stem", "neighbours"),
    [
        ("adapter_model", ["training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth"]),
        ("adapter_model", ["adapter_model.bin"]),
        ("model", ["pytorch_model.bin", "other.ckpt", "adapter_model.safetensors"]),
        ("model.fp16", ["pytorch_model-00001-of-00002.bin", "tf_model.h5", "flax_model.msgpack"]),
        ("model-00001-of-00001", []),
    ],
)
def test_files_that_leave_the_choice_clear(tmp_path, stem, neighbours):
    write_shard(tmp_path / f"{stem}.safetensors", a=1)
    for name in neighbours:
        (tmp_path / name).write_bytes(b"never read")
    assert firsts(ferry.load(tmp_path)) == {"a": 1}


def test_the_links_of_a_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    write_shard(blobs / "aa", a=1)
    write_index(blobs / "bb", a="1.safetensors")
    (snapshot / "1.safetensors").symlink_to("../../blobs/aa")
    (snapshot / INDEX).symlink_to("../../blobs/bb")
    for path in (snapshot, snapshot / INDEX, snapshot / "1.safetensors", blobs / "aa"):
        assert firsts(ferry.load(path)) == {"a": 1}


def test_a_file_system_without_direct_io(mounted):
    def round_trip(site):
        ferry.save({"w": pattern(33 * MiB)}, folder / "model.safetensors")
        assert_same(ferry.load(folder, "numpy")["w"], pattern(33 * MiB))

    child, folder = mounted("ramfs")
    child.call(round_trip)


def test_names_pick_tensors_and_spare_the_other_shards(tmp_path):
    write_shard(tmp_path / "1", **{"h.1.w": 1, "h.1.b": 2, "h.10.w": 3})
    write_index(tmp_path / INDEX, **dict.fromkeys(["h.1.w", "h.1.b", "h.10.w"], "1"), far="absent")
    assert firsts(ferry.load(tmp_path, names=["h.10.w"])) == {"h.10.w": 3}
    assert firsts(ferry.load(tmp_path, names="h.1")) == {"h.1.w": 1, "h.1.b": 2}
    assert ferry.load(tmp_path, names=[]) == {}
    with pytest.raises(ferry.InvalidArgumentError, match=r"no tensor named 'h.2'"):
        ferry.load(tmp_path, names=["h.2"])


def test_a_model_is_filled_in_place(target):
    def model():
        layers = torch.nn.Sequential(torch.nn.Embedding(9, 5), torch.nn.Linear(5, 9))
        layers[1].weight = layers[0].weight
        return layers.append(torch.nn.BatchNorm1d(9)).bfloat16()

    source = model()
    for save in (safetensors.torch.save_model, lambda m, path: ferry.save(m.state_dict(), path)):
        save(source, target)  # The library leaves the tied weight out, and we do not.
        copy = model()
        state = copy.state_dict()
        assert ferry.load(target, into=state) is state
        torch.testing.assert_close(copy.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_strided_and_chosen_tensors_are_filled(target):
    ferry.save({"a": pattern(12).reshape(3, 4), "b": pattern(4)}, target)
    into = {"a": np.zeros((4, 3), np.uint8).T, "b": np.zeros(4, np.uint8)}
    ferry.load(target, names=["a"], into=into)
    assert_same(into["a"], pattern(12).reshape(3, 4))
    assert not into["b"].any()


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        (lambda memory: {"b": memory[4:9]}, r"'b' is uint8\[4\] in the checkpoint and uint8\[5\]"),
        (lambda memory: {"b": memory[4:8].view(np.int8)}, "int8"),
        (lambda memory: {"b": np.frombuffer(bytes(4), np.uint8)}, "read-only"),
        (lambda memory: {"b": memory[2:6]}, "overlap"),
        (lambda memory: {"b": memory[:4]}, "tied in `into`, but differ"),
        (lambda memory: {"c": memory[4:8]}, "the checkpoint has no 'c'"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_left_alone(target, others, cause):
    write_shard(target, a=1, b=2)
    memory = np.zeros(16, np.uint8)
    with pytest.raises(ferry.InvalidArgumentError, match=cause):
        ferry.load(target, into={"a": memory[:4], **others(memory)})
    assert not memory.any()


def test_a_bad_tensor_for_a_later_shard_leaves_the_earlier_ones_alone(tmp_path):
    write_shard(tmp_path / "1", a=1), write_shard(tmp_path / "2", b=2)
    write_index(tmp_path / INDEX, a="1", b="2")
    first = np.zeros(4, np.uint8)
    for bad, kind, cause in [
        (np.ndarray(4, np.uint8, bytearray(1), strides=0), ValueError, "overlaps itself"),
        ("text", ValueError, "'b' is uint8.* and a plain value"),
        (object(), TypeError, "'b' is a object"),
    ]:
        with pytest.raises(kind, match=cause):
            ferry.load(tmp_path, into={"a": first, "b": bad})
        assert not first.any()


def test_a_module_is_filled_with_a_cast_and_a_prefix(target):
    stored = torch.nn.Linear(3, 2)
    ferry.save(stored.state_dict(), target)
    model = torch.nn.ModuleDict({"body": torch.nn.Linear(3, 2, dtype=torch.bfloat16)})
    with pytest.raises(ferry.InvalidArgumentError, match=r"match with prefix='body\.'"):
        ferry.load(target, into=model)
    with pytest.raises(ferry.InvalidArgumentError, match="pass cast=True"):
        ferry.load(target, into=model, prefix="body.")
    assert ferry.load(target, into=model, prefix="body.", cast=True) is model
    assert torch.equal(model["body"].weight, stored.weight.bfloat16())
    assert sorted(ferry.load(target, prefix="body.")) == ["body.bias", "body.weight"]


def test_a_filled_tensor_stays_resizable(target):
    write_shard(target, a=1)
    tensor = ferry.load(target, into={"a": torch.zeros(4, dtype=torch.uint8)})["a"]
    assert tensor.resize_(4096)[:4].tolist() == [1] * 4


def test_bad_arguments(target):
    write_shard(target, a=1)
    with pytest.raises(ferry.InvalidArgumentError, match="jax"):
        ferry.load(target, "jax")
    with pytest.raises(TypeError, match="dict of tensors"):
        ferry.load(target, into=[np.zeros(4, np.uint8)])
    with pytest.raises(ferry.InvalidArgumentError, match="meta"):
        ferry.load(target, device="meta")
