"""Folders of shards, saved by one process or by a group, and loaded a part at a time."""

import itertools
import json
import mmap
import os
import signal
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tensorferry as ferry
from tests.storage.faults import evict
from tests.storage.forms import firsts
from tests.support import KiB, MiB, assert_same, pattern, promptly, usage
from tests.support.outside import gpt2_checkpoint
from tests.weights.ranks import started

INDEX = "model.safetensors.index.json"


def stamped(value):
    return {name: np.full(100, value, np.uint8) for name in "abc"}


def shards_in(folder):
    return sorted(set(json.loads((folder / INDEX).read_text())["weight_map"].values()))


def tiny_llama(seed):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "vocab_size": 101,
        "num_attention_heads": 2,
    }
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True))


def assert_transformers_loads(folder, model):
    from transformers import AutoModelForCausalLM

    model.config.save_pretrained(folder)
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_transformers_loads_a_first_and_a_second_save(tmp_path):
    for seed in (1, 2):
        ferry.save(tiny_llama(seed), tmp_path, max_shard_bytes=30 * KiB)
        assert_transformers_loads(tmp_path, tiny_llama(seed))
        assert sorted(path.name for path in tmp_path.glob("*.safetensors")) == shards_in(tmp_path)


def test_shards_keep_to_their_size_and_have_the_usual_names(tmp_path):
    tensors = {"a": pattern(60), "b": pattern(40), "large": pattern(500), "c": pattern(1)}
    ferry.save(tensors, tmp_path / "new", {"k": "v"}, max_shard_bytes=100)
    index = json.loads((tmp_path / "new" / INDEX).read_text())
    names = [f"model-0000{n}-of-00003.safetensors" for n in (1, 1, 2, 3)]
    assert index == {
        "metadata": {"total_size": 601},
        "weight_map": dict(zip(tensors, names, strict=True)),
    }
    assert_same(ferry.load(tmp_path / "new", "numpy")["large"], pattern(500))
    with pytest.raises(ferry.InvalidArgumentError, match="max_shard_bytes"):
        ferry.save(tensors, tmp_path, max_shard_bytes=0)
    with pytest.raises(ferry.InvalidArgumentError, match="group="):
        ferry.save({"w": ferry.Slice(pattern(2), [0], [4])}, tmp_path / "file")


@pytest.mark.parametrize("old_is_sharded", [True, False], ids=["shards", "file"])
@pytest.mark.parametrize(("fault", "limit"), [("kill", 100), ("kill", 999), ("error", 100)])
def test_a_fault_at_any_step_leaves_the_old_checkpoint_or_the_new(
    tmp_path, old_is_sharded, fault, limit
):
    def save_until(step):
        def hook(event, _):
            if event in ("open", "os.rename", "os.remove", "os.link") and next(steps) == step:
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise KeyboardInterrupt

        steps = itertools.count()
        sys.addaudithook(hook)
        try:
            ferry.save(stamped(2), folder, max_shard_bytes=limit)
            os._exit(0)
        finally:
            os._exit(1)

    seen = []
    for step in itertools.count():
        folder = tmp_path / str(step)
        folder.mkdir()
        ferry.save(
            stamped(1),
            *([folder] if old_is_sharded else [folder / "model.safetensors"]),
            max_shard_bytes=100 if old_is_sharded else None,
        )
        if (child := os.fork()) == 0:
            save_until(step)
        status = os.waitpid(child, 0)[1]
        (value,) = set(firsts(ferry.load(folder, "numpy")).values())
        seen.append(value)
        ferry.save(stamped(3), folder, max_shard_bytes=200)
        assert sorted(path.name for path in folder.glob("model*")) == [*shards_in(folder), INDEX]
        if status == 0:
            break
    assert seen == sorted(seen) and seen.count(1) > 5 and seen[-1] == 2


def test_a_save_keeps_the_old_mode_and_the_files_of_others(tmp_path):
    ferry.save(stamped(1), tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").chmod(0o600)
    dated = tmp_path / "model-00001-of-00002-20240101.safetensors"
    dated.touch(0o600)
    for _ in range(2):
        ferry.save(stamped(2), tmp_path, max_shard_bytes=100)
        assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    assert dated.exists()


def test_a_save_that_nobody_would_find_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ferry.InvalidArgumentError, match="pass it as text"):
        ferry.save(stamped(1), Path("s3://bucket/model"), max_shard_bytes=100)
    ferry.save(stamped(1), "diffusion_pytorch_model.safetensors")
    with pytest.raises(ferry.InvalidArgumentError, match="would still take"):
        ferry.save(stamped(2), ".", max_shard_bytes=100)
    assert os.listdir() == ["diffusion_pytorch_model.safetensors"]


@pytest.mark.parametrize("direct", [None, False])
@pytest.mark.parametrize("cached", [True, False], ids=["cached", "evicted"])
def test_columns_of_several_shards_load_in_bounded_batches(tmp_path, cached, direct):
    tensors = {name: pattern(20 * MiB, seed).reshape(5120, -1) for seed, name in enumerate("ab")}
    ferry.save(tensors, tmp_path, max_shard_bytes=MiB)
    for path in tmp_path.glob("*.safetensors"):
        path.read_bytes() if cached else evict(path)
    parts = {name: np.zeros((5000, 1001), np.uint8) for name in tensors}
    into = {name: ferry.Slice(part, (120, 3095)) for name, part in parts.items()}
    ferry.load(tmp_path, into=into, direct=direct)
    for name, part in parts.items():
        assert_same(part, tensors[name][120:, 3095:])


def test_a_file_that_shrinks_under_a_mapped_read_raises(spawn, tmp_path):
    def load(site):
        def map_and_shrink(*arguments, **options):
            mapping = plain_mmap(*arguments, **options)
            os.truncate(tmp_path / "file", 4 * KiB)
            return mapping

        plain_mmap, mmap.mmap = mmap.mmap, map_and_shrink
        into = {"w": ferry.Slice(np.empty((1024, 100), np.uint8), (0, 0))}
        ferry.load(tmp_path / "file", into=into)

    ferry.save({"w": pattern(4 * MiB).reshape(1024, -1)}, tmp_path / "file")
    (tmp_path / "file").read_bytes()
    with pytest.raises(ferry.OutOfRangeError):
        spawn(fresh=True).call(load)


def test_two_saves_into_one_folder_do_not_mix(tmp_path):
    from tensorferry._storage.disk import Disk

    ferry.save(stamped(1), tmp_path, max_shard_bytes=100)
    with (
        Disk().claiming(str(tmp_path)),
        pytest.raises(ferry.UnavailableError, match="another save"),
    ):
        ferry.save(stamped(2), tmp_path, max_shard_bytes=100)
    assert firsts(ferry.load(tmp_path, "numpy")) == dict.fromkeys("abc", 1)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with started(3, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


def distributed(state, axis):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (3,))
    return {
        name: distribute_tensor(each, mesh, [Shard(axis % each.ndim)])
        for name, each in state.items()
    }


def test_ranks_save_their_dtensors_and_load_another_layout(ranks, tmp_path):
    def save_and_load(site):
        ferry.save(distributed(state, 0), tmp_path, group=dist.group.WORLD)
        into = distributed(
            {name: torch.zeros_like(each).half() for name, each in state.items()}, -1
        )
        ferry.load(tmp_path, into=into, cast=True)
        assert all(torch.equal(into[name].full_tensor(), state[name].half()) for name in state)

    model = tiny_llama(1)
    state = dict(model.state_dict())
    ranks.run(save_and_load)
    assert len(shards_in(tmp_path)) >= 3
    assert_transformers_loads(tmp_path, model)


def test_no_rank_gathers_a_tensor(ranks, tmp_path):
    def save(site):
        own = np.full((1024, 32 * KiB), site.rank, np.uint8)
        with open("/proc/self/clear_refs", "w") as marks:
            marks.write("5")
        before = high_water()
        tree = {"w": ferry.Slice(own, (0, site.rank * 32 * KiB), (1024, 96 * KiB))}
        ferry.save(tree, tmp_path, group=dist.group.WORLD)
        return high_water() - before

    def high_water():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * KiB for line in status if line.startswith("VmHWM"))

    assert max(ranks.run(save)) < 64 * MiB
    whole = ferry.load(tmp_path, "numpy")["w"]
    assert (whole == np.arange(3, dtype=np.uint8).repeat(32 * KiB)).all()


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("value", "'a' cannot be saved"),
        ("gap", "no shard of the group covers"),
        ("folder", "same folder"),
    ],
)
def test_one_ranks_mistake_raises_on_all_and_keeps_the_old_checkpoint(
    ranks, tmp_path, mistake, cause
):
    def save(site):
        errs = mistake if site.rank == 1 else None
        rows = np.ones(1 if errs == "gap" else 2, np.uint8)
        tree = {**stamped(2), "w": ferry.Slice(rows, [2 * site.rank], [6])}
        tree |= {"a": "text"} if errs == "value" else {}
        with pytest.raises((ferry.FerryError, TypeError), match=cause):
            ferry.save(
                tree, tmp_path / ("other" if errs == "folder" else "model"), group=dist.group.WORLD
            )

    ferry.save(stamped(1), tmp_path / "model", max_shard_bytes=100)
    with promptly(20):
        ranks.run(save)
    assert firsts(ferry.load(tmp_path / "model", "numpy")) == dict.fromkeys("abc", 1)


def test_a_slice_reads_only_its_own_ranges(tmp_path):
    def bytes_read():
        return sum(
            row["bytes"] for row in ferry.operation_stats() if row["operation"] == "file_read"
        )

    whole = pattern(4 * MiB).reshape(512, -1)
    ferry.save({"w": whole}, tmp_path / "file")
    part, before = np.empty((128, 8 * KiB), np.uint8), bytes_read()
    ferry.load(tmp_path / "file", into={"w": ferry.Slice(part, (128, 0))})
    assert_same(part, whole[128:256])
    assert bytes_read() - before == part.nbytes


def test_tensors_are_yielded_one_by_one_in_bounded_memory(tmp_path):
    ferry.save(
        {f"w{n:03}": np.full(32 * KiB, n, np.uint8) for n in range(200)},
        tmp_path,
        max_shard_bytes=2 * MiB,
    )
    descriptors = usage().descriptors
    tensors = ferry.load_each(tmp_path, "numpy", prefix="model.", max_bytes=512 * KiB)
    ferry.save({}, tmp_path, max_shard_bytes=1)
    tracemalloc.start()
    seen = [(name, int(tensor[-1])) for name, tensor in tensors]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seen == [(f"model.w{n:03}", n) for n in range(200)]
    assert peak < 512 * KiB
    ferry.load_each(tmp_path)
    assert usage().descriptors <= descriptors


@pytest.mark.slow
def test_the_hubs_gpt2_loads_into_its_transformers_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config())
    with pytest.raises(ferry.InvalidArgumentError, match=r"prefix='transformer\.'"):
        ferry.load(gpt2_checkpoint(), into=model)
    ferry.load(gpt2_checkpoint(), into=model, prefix="transformer.")
    assert torch.equal(
        model.lm_head.weight, ferry.load(gpt2_checkpoint(), names=["wte"])["wte.weight"]
    )
