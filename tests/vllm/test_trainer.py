"""The trainer's half, on real ranks. Its client reads the share as a worker would."""

import functools
import importlib

import pytest
import torch
import torch.distributed as dist

import tensorferry as ferry
from tests.vllm.servers import PATIENCE
from tests.weights.ranks import started

pytestmark = pytest.mark.timeout(PATIENCE)


class Reader:
    """A `VLLMWeightSyncClient` that keeps what it is sent."""

    failure = None

    def init_weight_transfer_engine(self, init_info):
        pass

    def start_weight_update(self):
        if self.failure:
            raise self.failure

    def update_weights(self, update_info):
        self.source = update_info["source"]
        with ferry.Engine() as engine:
            self.tensors = engine.fetch(self.source, version=update_info["version"])

    def finish_weight_update(self, weight_version=None):
        self.version = weight_version


def start(source, client, **options):
    from vllm.distributed.weight_transfer import WeightTransferTrainerFactory

    from tensorferry.integrations.vllm.trainer import FerryTrainerInitInfo

    init_info = FerryTrainerInitInfo(**{"rank": 0} | options)
    return WeightTransferTrainerFactory.trainer_init(init_info, client=client, source=source)


def source_of(tensors, declared=None):
    """It has only whole tensors, and yields them all in one buffer."""
    from vllm.distributed.weight_transfer import ParamMeta, WeightSource

    class Whole(WeightSource):
        @functools.cached_property
        def metadata(self):
            return [ParamMeta(name, x.dtype, x.shape) for name, x in (declared or tensors).items()]

        def iter_full(self):
            buffer = torch.empty(100)
            for name, tensor in tensors.items():
                yield name, buffer[: len(tensor)].copy_(tensor)

    return Whole()


def test_a_source_of_whole_tensors_is_cast_and_sent_by_url(engine):
    tensors, reader = {"a": torch.arange(5.0), "b": -torch.arange(7.0)}, Reader()
    sender = start(source_of(tensors), reader, engine=engine, name="policy", dtype=torch.bfloat16)
    sender.send_weights()
    sender.shutdown()
    assert (reader.source, reader.version) == (f"ferry://{engine.address}/policy", "1")
    torch.testing.assert_close(reader.tensors, {name: x.bfloat16() for name, x in tensors.items()})
    assert not engine.closed


def test_bad_arguments_are_named():
    tensors = {"a": torch.ones(2)}
    with pytest.raises(TypeError, match=r"such as ModuleSource\(model\), not Linear"):
        start(torch.nn.Linear(2, 2), Reader())
    for source, options, cause in [
        (source_of(tensors), {"rank": 1}, "rank is 1, but this is rank 0 in a group of 1"),
        (source_of(tensors), {"max_bytes": 0}, "max_bytes in FerryTrainerInitInfo"),
        (source_of(tensors, tensors | {"b": torch.ones(1)}), {}, r"differ in \['b'\]"),
        (source_of(tensors, {"a": torch.ones(3)}), {}, r"a has the shape \[2\] on rank 0"),
    ]:
        with pytest.raises(ferry.InvalidArgumentError, match=cause):
            start(source, Reader(), **options)


def import_vllm(site):
    """On a busy machine this takes longer than a child may over one call."""
    importlib.import_module("tensorferry.integrations.vllm.trainer")


def send_shards(site):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from vllm.distributed.weight_transfer import ModuleSource

    line, grid = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (2, 1))
    layouts = {
        "uneven": ((5, 3), line, [Shard(0)]),
        "one_row": ((1, 3), line, [Shard(0)]),
        "columns": ((4, 7), line, [Shard(1)]),
        "replicated": ((3, 3), line, [Replicate()]),
        "twice": ((7, 2), grid, [Shard(0), Shard(0)]),
        "hybrid": ((4, 2), grid, [Replicate(), Shard(0)]),
    }
    torch.manual_seed(0)
    whole = {name: torch.randn(shape) for name, (shape, *_) in layouts.items()}
    shards = {name: distribute_tensor(whole[name], *layouts[name][1:]) for name in layouts}
    whole["plain"] = shards["plain"] = torch.randn(6)

    site.reader, source = Reader(), ModuleSource(torch.nn.ParameterDict(shards))
    site.sender = start(source, site.reader, rank=dist.get_rank())
    site.sender.send_weights()
    if site.rank == 0:
        torch.testing.assert_close(site.reader.tensors, whole, rtol=0, atol=0)


def send_again(site, failure):
    site.reader.failure = failure
    site.sender.send_weights()
    return site.sender.share.version


def test_ranks_send_their_shards_and_all_hear_of_a_failure(tmp_path):
    with started(2, tmp_path) as ranks:
        for rank in ranks:
            rank.begin(import_vllm)
        for rank in ranks:
            rank.result(PATIENCE)
        ranks.run(send_shards)
        first, second = ranks.attempt(send_again, OSError("the server is down"))
        assert isinstance(first, OSError)
        assert "rank 0 raised OSError: the server is down" in str(second)
        assert ranks.run(send_again, None) == [3, 3]
