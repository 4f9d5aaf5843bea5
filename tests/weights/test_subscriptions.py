"""Prefetching, streaming, names, and trainers that restart."""

import asyncio
import gc
import socket
import tracemalloc
import weakref

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BRIEF, KiB, MiB, assert_same, eventually, promptly, settle
from tests.weights.stamps import advance, assert_at, bytes_read, start_sharing, tensors_of, tree_of


def test_a_prefetch_leaves_into_alone_and_outlives_the_trainer(owner, reader):
    into = tree_of(9)
    subscription = reader.subscribe(owner.call(start_sharing), into=into)
    staged = subscription.prefetch()
    assert_at(into, 9)
    assert (staged.version, subscription.version) == (0, None)
    owner.call(advance, 6)
    owner.kill()
    assert staged.commit() == subscription.version == 0
    assert_at(into, 0)
    with pytest.raises(ferry.ClosedError, match="committed already"):
        staged.commit()


def test_the_next_version_can_arrive_before_one_is_committed(owner, reader):
    subscription = reader.subscribe(owner.call(start_sharing), into=tree_of(9))
    first, waiting = subscription.prefetch(), subscription.start_prefetch(min_version=1)
    with pytest.raises(ferry.TransferTimeoutError, match="still running"):
        waiting.wait(BRIEF)
    with promptly(), pytest.raises(ferry.TransferTimeoutError, match="earlier sync or prefetch"):
        subscription.sync(timeout=BRIEF)
    owner.call(advance)
    second = waiting.wait()
    owner.call(advance, 4)
    subscription.sync()
    for staged in (first, second):
        staged.commit()
        assert_at(subscription.tree, staged.version)


def test_a_commit_fills_the_tensors_that_into_has_by_then(owner, reader):
    into = tree_of(9)
    staged = reader.subscribe(owner.call(start_sharing), into=into).prefetch()
    into["a"] = np.zeros(3, np.int32)
    with pytest.raises(ferry.InvalidArgumentError, match="'a'"):
        staged.commit()
    assert_same(into["b"], tensors_of(9)["b"])
    into["a"] = np.zeros_like(into["b"], order="F")
    staged.commit()
    assert_at(into, 0)


def test_a_commit_refuses_a_slice_that_was_not_prefetched(owner, new_site):
    into = {"a": ferry.Slice(rows := np.zeros((8, 64), np.int32), (0, 0))}
    engine = new_site(transports=["tcp"]).engine
    staged = engine.subscribe(owner.call(start_sharing), into=into, names=["a"]).prefetch()
    into["a"] = ferry.Slice(rows, (8, 0))
    with pytest.raises(ferry.InvalidArgumentError, match="prefetch again"):
        staged.commit()
    assert not rows.any()


def test_a_sync_repairs_into_without_reading_the_version_again(owner, new_site):
    engine, into = new_site(transports=["tcp"]).engine, tree_of(9)
    subscription = engine.subscribe(owner.call(start_sharing), into=into)
    subscription.sync()
    into["a"][:] = 0
    before = bytes_read(engine)
    assert subscription.sync() == 0
    assert_at(into, 0)
    assert bytes_read(engine) == before


def test_newer_waits_for_a_version_that_into_has_not_had(owner, reader):
    subscription = reader.subscribe(owner.call(start_sharing), into=tree_of(9))
    assert subscription.sync(newer=True) == 0
    with pytest.raises(ferry.TransferTimeoutError):
        subscription.sync(newer=True, timeout=BRIEF)
    owner.begin(lambda site: (settle(), advance(site)))
    assert subscription.sync(newer=True) == 1
    owner.result()


@pytest.mark.parametrize("end", ["cancel", "close", "close_engine"])
def test_a_waiting_prefetch_can_be_ended(owner, reader, end):
    subscription = reader.subscribe(owner.call(start_sharing), into=tree_of(9))
    waiting = subscription.start_prefetch(min_version=1)
    settle()
    {"cancel": waiting.cancel, "close": subscription.close, "close_engine": reader.close}[end]()
    with promptly(), pytest.raises((ferry.TransferCancelledError, ferry.ClosedError)):
        waiting.wait()
    if end == "cancel":
        with promptly():
            assert subscription.sync() == 0
    else:
        with pytest.raises(ferry.ClosedError):
            subscription.sync()


def test_a_dropped_subscription_lets_go_of_everything(here, reader):
    into = tree_of(9)
    subscription = reader.subscribe(start_sharing(here), into=into)
    subscription.sync()
    tensor = weakref.ref(into["a"])
    gc.disable()
    try:
        del subscription, into
        assert tensor() is None
    finally:
        gc.enable()
    assert reader.stats()["regions"] == 0
    eventually(lambda: here.shared.readers() == [])


def test_tensors_come_from_one_version_in_bounded_memory(here, reader):
    tree = {f"w{n}": np.full(16 * KiB, n, np.int32) for n in range(128)}
    share = here.engine.share({**tree, "step": 1})
    names = []
    tracemalloc.start()
    for name, tensor in reader.subscribe(share.ticket).tensors(max_bytes=MiB):
        assert (tensor == int(name[1:])).all()
        names.append(name)
        with share.update():
            for each in tree.values():
                each += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert names == list(tree)
    assert peak < 1.2 * MiB


def test_a_finished_stream_counts_as_the_subscriptions_version(here, reader):
    subscription = reader.subscribe(start_sharing(here))
    assert len(list(subscription.tensors(newer=True))) == 4
    assert subscription.version == 0
    with pytest.raises(ferry.TransferTimeoutError):
        next(subscription.tensors(newer=True, timeout=BRIEF))


def test_a_stream_whose_version_is_dropped_raises(here, new_site):
    subscription = new_site(transports=["tcp"]).engine.subscribe(start_sharing(here, keep=1))
    tensors = subscription.tensors(max_bytes=MiB)
    next(tensors)
    advance(here)
    with pytest.raises(ferry.VersionDroppedError, match="higher keep"):
        next(tensors)


def test_asyncio_forms_wait_without_blocking_and_cancel_cleanly(owner, reader):
    async def main():
        subscription = reader.subscribe(ticket, into=tree_of(9))
        into = tree_of(9)
        for waiting in (
            subscription.sync_async(min_version=1),
            reader.fetch_async(ticket, into=into, min_version=1),
        ):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waiting, BRIEF)
        owner.call(advance)
        await asyncio.sleep(BRIEF)
        assert_at(into, 9), assert_at(subscription.tree, 9)
        assert await subscription.sync_async() == (await subscription.start_prefetch()).version == 1
        assert_at(subscription.tree, 1)
        assert_at(await reader.fetch_async(ticket, into=into), 1)
        assert_at(await reader.fetch_async(ticket), 1)
        names = [name async for name, _ in subscription.tensors_async(max_bytes=2 * MiB)]
        assert names == list(tensors_of(1))

    ticket = owner.call(start_sharing)
    with promptly(10):
        asyncio.run(main())


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_a_name_finds_a_share_until_it_is_closed(owner, reader):
    url = owner.call(start_sharing, name="runs/policy 1")
    assert url == f"ferry://{owner.address}/runs/policy%201"
    assert_at(reader.fetch(f" {url}\n"), 0)
    with pytest.raises(ferry.InvalidArgumentError, match="policy 1"):
        owner.call(lambda site: site.engine.share({}, name="runs/policy 1"))
    with pytest.raises(ferry.StaleTicketError, match="no share named 'other'"):
        reader.fetch(f"ferry://{owner.address}/other")
    with pytest.raises(ferry.InvalidArgumentError, match="names no share"):
        reader.fetch(f"ferry://{owner.address}")
    owner.call(lambda site: site.shared.close())
    with pytest.raises(ferry.StaleTicketError):
        reader.fetch(url)


def test_a_name_needs_the_key(spawn, new_site):
    url = spawn(key="right").call(start_sharing, name="policy")
    assert_at(new_site(key="right").engine.fetch(url), 0)
    for key in ("wrong", None):
        with promptly(), pytest.raises(ferry.AccessDeniedError):
            new_site(key=key).engine.subscribe(url).sync()


def test_a_subscription_waits_for_its_trainer_and_outlives_it(spawn, reader, address):
    subscription = reader.subscribe(f"ferry://{address}/policy", into=tree_of(9))
    with promptly(), pytest.raises(ferry.PeerLostError):
        subscription.sync(timeout=BRIEF)
    for contents in (100, 200, 300):
        waiting = subscription.start_prefetch(newer=True)
        settle()
        trainer = spawn(address=address)
        trainer.call(start_sharing, first=contents, name="policy", version=5)
        assert waiting.wait(10).commit() == 5
        assert_at(subscription.tree, contents)
        trainer.kill()


def test_a_subscription_by_ticket_ends_with_its_trainer(owner, reader):
    subscription = reader.subscribe(owner.call(start_sharing), into=tree_of(9))
    subscription.sync()
    owner.kill()
    with promptly(), pytest.raises(ferry.PeerLostError):
        subscription.sync()
    assert_at(subscription.tree, 0)
