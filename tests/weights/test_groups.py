"""Ranks of torch.distributed that share or subscribe together."""

import math
import time
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import tensorferry as ferry
from tests.support import Loop, assert_same, promptly
from tests.weights.ranks import started
from tests.weights.stamps import advance, assert_at, bytes_read, start_sharing, tree_of


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with started(4, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


def network(seed):
    """Three rows leave one of four ranks with an empty shard, and 1,001 give uneven ones."""
    torch.manual_seed(seed)
    layers = {"embed": nn.Embedding(1001, 8), "up": nn.Linear(8, 16), "down": nn.Linear(16, 8)}
    model = nn.Sequential(OrderedDict(**layers, tiny=nn.Linear(8, 3), head=nn.Linear(8, 1001)))
    model.head.weight = model.embed.weight
    model.register_buffer("steps", torch.tensor(seed))
    return model


def laid_out(model, layout):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    if layout == "ddp":
        return model
    if layout == "tp":
        return parallel.parallelize_module(model, init_device_mesh("cpu", (4,)), plan)
    if layout == "fsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    if layout == "hsdp":
        return fully_shard(model, mesh=mesh)
    return fully_shard(parallel.parallelize_module(model, mesh["inner"], plan), mesh=mesh["outer"])


def gathered(model):
    state = model.state_dict().items()
    return {
        name: each.full_tensor() if hasattr(each, "placements") else each for name, each in state
    }


LAYOUTS = ["ddp", "tp", "fsdp", "hsdp", "fsdp+tp"]


@pytest.mark.parametrize(
    ("source", "target"), list(zip(LAYOUTS, [*LAYOUTS[1:], "fsdp"], strict=True))
)
def test_any_layout_fills_any_other(ranks, reader, source, target):
    def share_and_sync(site):
        model, replica = laid_out(network(1), source), laid_out(network(2).bfloat16(), target)
        site.shared = site.engine.share(model, group=dist.group.WORLD)
        with site.shared.update(), torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(2)
        options = {"into": replica, "cast": True, "group": dist.group.WORLD}
        with site.engine.subscribe(site.shared.ticket, **options) as subscription:
            assert subscription.sync() == 1
        torch.testing.assert_close(gathered(replica), doubled(torch.bfloat16), rtol=0, atol=0)
        return site.shared.ticket

    def doubled(dtype):
        state = network(1).state_dict().items()
        return {name: (each * 2).to(dtype) if each.ndim else each for name, each in state}

    (ticket,) = set(ranks.run(share_and_sync))
    whole = reader.fetch(ticket)
    torch.testing.assert_close(dict(whole), doubled(torch.float32), rtol=0, atol=0)
    assert whole["head.weight"] is whole["embed.weight"]
    assert bytes_read(reader) == sum(each.nbytes for each in network(1).parameters()) + 8
    ranks.run(lambda site: site.shared.close())


def test_an_fsdp2_replica_computes_with_each_version_whatever_its_into_is(ranks):
    def follow(site):
        from torch.distributed.fsdp import fully_shard

        replica = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 3, bias=False))
        fully_shard(replica[0]), fully_shard(replica)
        source = {name: torch.zeros(each.shape) for name, each in replica.state_dict().items()}
        share, outputs = site.engine.share(source), []
        for into in (replica, replica.state_dict(), dict(replica.named_parameters())) * 2:
            with share.update():
                torch._foreach_add_(list(source.values()), 1)
            site.engine.fetch(share.ticket, into=into)
            with torch.no_grad():
                outputs.append(replica(torch.ones(4))[0].item())
        with pytest.raises(ferry.InvalidArgumentError, match="FSDP2 has gathered"):
            site.engine.fetch(share.ticket, into=dict(replica.named_parameters()))
        return outputs

    assert ranks.run(follow) == [[16 * version**2 for version in range(1, 7)]] * 4


def test_the_arguments_of_every_subscribing_rank_count(ranks, owner):
    def follow(site):
        subscription = site.engine.subscribe(ticket, group=dist.group.WORLD)
        with pytest.raises(ferry.InvalidArgumentError, match=r"different versions: \[0, 1\]"):
            subscription.sync(version=site.rank % 2)
        with pytest.raises(ferry.TransferTimeoutError, match="not 99"):
            subscription.sync(min_version=33 * site.rank, timeout=0.3)
        assert subscription.sync(version=0 if site.rank == 2 else None) == 0
        staged = subscription.prefetch()
        if site.rank == 0:
            staged.commit()
        assert subscription.sync(newer=True) == 1
        waiting = subscription.start_prefetch(newer=True, timeout=math.inf)
        if site.rank == 1:
            time.sleep(0.3)
            return subscription.close()
        with pytest.raises(ferry.FerryError, match="rank 1"):
            waiting.wait(10)

    ticket = owner.call(start_sharing)
    owner.call(advance)
    ranks.run(follow)


def test_a_partial_sum_is_refused_on_every_rank(ranks):
    def share(site):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Partial

        tensor = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (4,)), [Partial()])
        with pytest.raises(ferry.InvalidArgumentError, match="partial sum"):
            site.engine.share({"w": tensor}, group=dist.group.WORLD)

    ranks.run(share)


def share_rows(site):
    size = dist.get_world_size()
    site.rows = np.zeros((2, 1 << 16))
    site.tree = {"w": ferry.Slice(site.rows, (2 * site.rank, 0), (2 * size, 1 << 16))}
    site.tree[f"stage{site.rank}"] = {"bias": np.full(2, site.rank), "rank": site.rank}
    site.shared = site.engine.share(site.tree, group=dist.group.WORLD)
    return site.shared.ticket


def step(site):
    with site.shared.update():
        site.rows[:] = site.shared.version + 1


def test_no_fetch_mixes_the_steps_of_two_ranks(ranks, reader):
    def train(site):
        for _ in range(60):
            time.sleep(0.002 * site.rank)
            step(site)

    subscription = reader.subscribe(ranks.run(share_rows)[0])
    ranks.begin(train)
    while subscription.version != 60:
        version = subscription.sync(newer=True)
        assert_same(np.unique(subscription.tree["w"]), np.array([float(version)]))
    assert ranks.outcomes() == [None] * 4
    assert [subscription.tree[f"stage{rank}"]["rank"] for rank in range(4)] == [0, 1, 2, 3]
    assert ranks.run(lambda site: len(site.shared.readers())) == [1] * 4


def other_shape(site):
    site.tree["w"] = ferry.Slice(site.rows, (2 * site.rank, 0), (9, 1 << 16))


def overlapping(site):
    site.tree["w"] = ferry.Slice(site.rows, (1, 0), (8, 1 << 16))


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (other_shape, r"float64\[9, 65536\] on rank"),
        (overlapping, "overlap without being equal"),
        (lambda site: 7, "version 7"),
        (lambda site: 1 / 0, "division by zero"),
    ],
    ids=["shape", "overlap", "version", "exception"],
)
def test_one_ranks_mistake_raises_on_all_and_publishes_nothing(
    ranks, engine, culprit, mistake, cause
):
    def publish(site):
        good = site.tree["w"]
        errs = site.rank == culprit
        with (
            pytest.raises((ferry.FerryError, ZeroDivisionError), match=cause),
            site.shared.update(7 if errs and cause == "version 7" else None),
        ):
            site.rows[:] = -1
            if errs:
                mistake(site)
        site.tree["w"] = good

    ticket = ranks.run(share_rows)[0]
    with promptly():
        ranks.run(publish)
    assert not engine.fetch(ticket, version=0)["w"].any()
    ranks.run(step)
    assert (engine.fetch(ticket, version=1)["w"] == 1).all()


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_rank_that_is_lost_raises_on_the_others(tmp_path, fault, victim):
    with started(3, tmp_path, timeout=2) as ranks:
        ranks.run(share_rows)
        getattr(ranks[victim], fault)()
        with promptly(20):
            errors = ranks.without(victim).attempt(step)
        for error in errors:
            assert isinstance(error, ferry.PeerLostError | ferry.TransferTimeoutError)
            assert f"rank {victim} is lost" in str(error)


def test_subscribing_ranks_get_one_version_or_none(ranks, owner):
    def follow(site):
        site.into = tree_of(0)
        site.subscription = site.engine.subscribe(ticket, into=site.into, group=dist.group.WORLD)
        versions = []
        for _ in range(10):
            time.sleep(0.005 * site.rank)
            versions.append(site.subscription.sync(newer=True))
            assert_at(site.into, versions[-1])
        return tuple(versions)

    def fail_on_one(site):
        if site.rank == 3:
            site.into["extra"] = np.zeros(1)
        with pytest.raises(ferry.InvalidArgumentError, match="no 'extra'"):
            site.subscription.sync(newer=True)
        site.into.pop("extra", None)
        assert_at(site.into, versions[-1])
        waiting = site.subscription.start_prefetch(min_version=1 << 40, timeout=60)
        if site.rank == 0:
            time.sleep(0.3)
            waiting.cancel()
        with promptly(), pytest.raises(ferry.TransferCancelledError):
            waiting.wait()
        return site.subscription.start_prefetch().wait().commit()

    ticket = owner.call(start_sharing)
    owner.call(lambda site: setattr(site, "loop", Loop(lambda: advance(site))))
    (versions,) = set(ranks.run(follow))
    assert len(set(ranks.run(fail_on_one))) == 1
    owner.call(lambda site: site.loop.stop())
