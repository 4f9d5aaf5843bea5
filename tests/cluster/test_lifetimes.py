"""Memory that must last, memory that must go, and producers that fail."""

import copy
import dataclasses
import gc
import os
import resource
import signal

import numpy as np
import pytest
import ray
import torch
from ray._private.worker import global_worker
from ray.exceptions import GetTimeoutError
from ray.experimental.rdt.rdt_store import __ray_free__
from ray.experimental.rdt.util import get_tensor_transport_manager

import tensorferry as ferry
from tensorferry.integrations import ray as ferry_ray
from tests.cluster.peers import LARGE, numbers, shipment_of, slabs_of
from tests.cluster.versions import puts_in_the_driver
from tests.support import SMALL, KiB, MiB, eventually, promptly, usage

BATCH = 50


def keep(kept, got):
    kept["got"] = got


def kept_is_intact(kept):
    return torch.equal(kept["got"], numbers())


def receive(metadata):
    transport = get_tensor_transport_manager("FERRY")
    attempt = transport.get_communicator_metadata(None, None)
    return transport.recv_multiple_tensors("test", metadata, attempt)[0]


@pytest.fixture
def limit_pool(producer):
    """Starts with an empty pool."""

    def limit_pool(nbytes=2 << 30, seconds=30):
        producer.call(lambda _: ferry_ray.register(pool_bytes=nbytes, pool_seconds=seconds))

    gc.collect()
    producer.wait_until_nothing_is_offered()
    limit_pool(0)
    eventually(lambda pid=producer.pid: not slabs_of(pid))
    limit_pool()
    yield limit_pool
    limit_pool()


def test_a_held_result_outlasts_its_ref_and_then_its_memory_is_reused(producer, near, limit_pool):
    near.call(keep, producer.offer_numbers())
    for seed in (1, 2, 3):
        producer.wait_until_nothing_is_offered()
        near.expect(producer.offer_numbers(seed=seed), seed=seed)
    assert near.call(kept_is_intact)
    assert len(slabs_of(producer.pid)) == 2

    near.call(lambda kept: kept.clear())
    producer.wait_until_nothing_is_offered()
    refs = [producer.offer_numbers(seed=seed) for seed in (4, 5)]
    assert len(slabs_of(producer.pid)) == len(refs)


def test_a_released_object_is_never_taken_for_its_successor(producer, limit_pool):
    ref = producer.offer_numbers()
    released = shipment_of(ref)
    del ref
    producer.wait_until_nothing_is_offered()
    successor = producer.offer_numbers(seed=1)
    slabs = [
        each.packed_buffers["cpu"].contents.slab for each in (released, shipment_of(successor))
    ]
    assert slabs[0].fd == slabs[1].fd
    with pytest.raises(ferry.StaleTicketError):
        receive(released)


def test_memory_that_cannot_be_mapped_is_pulled(producer):
    ref = producer.offer_numbers()
    metadata = copy.deepcopy(shipment_of(ref))
    source = metadata.packed_buffers["cpu"].contents
    # As from another pid namespace, where the numbers mean some other process's pipe.
    reader, writer = os.pipe()
    with open(reader), open(writer, "w"):
        slab = dataclasses.replace(source.slab, pid=os.getpid(), fd=reader)
        metadata.packed_buffers["cpu"].contents = dataclasses.replace(source, slab=slab)
        assert torch.equal(receive(metadata), numbers())
    assert "another pid namespace" in ferry_ray.stats()["why_not_shared"]


def test_a_forked_child_can_read_a_result(producer, near):
    def read_in_child(_, got):
        expected = numbers().numpy().tobytes()
        if (pid := os.fork()) == 0:
            os._exit(got.numpy().tobytes() != expected)
        return os.waitpid(pid, 0)[1]

    assert near.call(read_in_child, producer.offer_numbers()) == 0


@pytest.mark.slow
@puts_in_the_driver
def test_a_result_above_2_gib(cluster):
    sent = torch.from_numpy(np.zeros((1 << 31) + SMALL, np.uint8))
    sent[-2 * SMALL :] = numbers(2 * SMALL)
    got = ray.get(ray.put(sent, _tensor_transport="FERRY"))
    assert got.shape == sent.shape
    assert torch.equal(got[-MiB:], sent[-MiB:])


def test_the_pool_keeps_no_more_than_its_cap_and_never_blocks(producer, near, limit_pool):
    limit_pool(8 * MiB)
    refs = [producer.offer_numbers(seed=seed) for seed in range(6)]
    assert [near.expect(ref, seed=seed) for seed, ref in enumerate(refs)] == ["shared"] * 6
    del refs
    producer.wait_until_nothing_is_offered()
    assert 0 < producer.stats()["pool_bytes"] <= 8 * MiB
    eventually(lambda: LARGE <= sum(slabs_of(producer.pid)) <= 8 * MiB)


def test_live_results_never_use_up_the_producers_descriptors(producer, near, limit_pool):
    def set_limit(_, descriptors):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, hard))
        return soft

    usual = producer.call(set_limit, 300)
    try:
        batch = producer.call(offer_batch, 0, 400)
        near.call(receive_batch, batch)
        assert "ulimit" in near.stats()["why_not_shared"]
    finally:
        producer.call(free_batch)
        producer.call(set_limit, usual)


def test_the_pool_gives_unused_memory_back(producer, near, limit_pool):
    limit_pool(seconds=0.1)
    near.call(keep, producer.offer_numbers())
    eventually(lambda pid=producer.pid: not slabs_of(pid))
    assert near.call(kept_is_intact)


def free_batch(kept):
    for name, metadata in kept.pop("batch", []):
        __ray_free__(None, name, "FERRY", metadata)


def offer_batch(kept, first, count=BATCH):
    """These are Ray's own calls, without the milliseconds that it adds to each object."""
    free_batch(kept)
    data, store = numbers(65 * KiB), global_worker.rdt_manager.rdt_store
    for index in range(first, first + count):
        data[0] = index % 256
        metadata = store.add_object_primary(str(index), [data], "FERRY")
        kept.setdefault("batch", []).append((str(index), metadata))
    return kept["batch"]


def receive_batch(_, batch):
    for name, metadata in batch:
        assert receive(metadata)[0] == int(name) % 256


@pytest.mark.slow
def test_memory_is_flat_over_ten_thousand_objects(producer, near, far):
    def run(objects):
        for number, first in enumerate(objects[::BATCH]):
            consumer = near if number % 4 else far
            consumer.call(receive_batch, producer.call(offer_batch, first))
            ref = producer.actor.numbers.remote(65 * KiB, first)
            ray.get(consumer.actor.run.remote(keep, ref))
        return [peer.call(lambda _: usage()) for peer in (producer, near, far)]

    usages = run(range(500)), run(range(500, 10_500))
    producer.call(free_batch)
    producer.wait_until_nothing_is_offered()
    for before, after in zip(*usages, strict=True):
        # A leak of every object would be 650 MB and 10,000 descriptors.
        assert after.private_bytes - before.private_bytes < 8 * MiB
        assert after.descriptors - before.descriptors <= 8
        assert after.shared_mappings - before.shared_mappings <= 8
        assert after.threads - before.threads <= 4


def test_a_frozen_producer_holds_up_only_those_who_pull_from_it(producer, near, far):
    mapped, pulled = producer.offer_numbers(), far.offer_numbers()
    with producer.frozen():
        assert near.expect(mapped) == "shared"
    with far.frozen(), promptly():
        with pytest.raises(GetTimeoutError):
            ray.get(pulled, timeout=0.3)
        assert torch.equal(ray.get(mapped), numbers())
    assert torch.equal(ray.get(pulled), numbers())


def test_ray_can_abort_a_transfer(producer, far, monkeypatch):
    ref = producer.offer_numbers()
    far.expect(ref)
    # After this long, the driver has the consumer abort.
    monkeypatch.setattr("ray._private.ray_constants.RDT_FETCH_FAIL_TIMEOUT_SECONDS", 0.1)
    with producer.frozen(), promptly(15), pytest.raises(RuntimeError, match="was aborted"):
        far.call(keep, ref)
    monkeypatch.undo()
    far.expect(ref)


def test_a_transfer_that_was_aborted_in_the_queue_never_waits(far):
    ref = far.offer_numbers()
    metadata = shipment_of(ref)
    transport = get_tensor_transport_manager("FERRY")
    attempt = transport.get_communicator_metadata(None, None)
    transport.abort_transport(ref.hex(), attempt)
    with far.frozen(), promptly(), pytest.raises(ferry.TransferCancelledError):
        transport.recv_multiple_tensors(ref.hex(), metadata, attempt)


def test_consumers_outlive_a_killed_producer_and_its_restart_works(producer, near, far):
    consumers = {peer: peer.pid for peer in (near, far)}
    held, small, lost = (producer.offer_numbers(nbytes) for nbytes in (LARGE, SMALL, LARGE))
    for peer in consumers:
        peer.call(keep, held)

    with producer.frozen() as pid:
        under_way = far.actor.run.remote(keep, lost)
        assert not ray.wait([under_way], timeout=0.3)[0]
        os.kill(pid, signal.SIGKILL)
    with promptly(), pytest.raises(ferry.PeerLostError, match=f"receiving Ray object {lost.hex()}"):
        ray.get(under_way)

    for peer, pid in consumers.items():
        with pytest.raises(ferry.PeerLostError, match="receiving Ray object"):
            peer.call(keep, lost)
        peer.expect(small, SMALL)
        assert peer.call(kept_is_intact)
        assert peer.pid == pid

    producer.wait_for_restart()
    fresh = producer.offer_numbers(seed=9)
    assert [peer.expect(fresh, seed=9) for peer in consumers] == ["shared", "tcp"]
    with pytest.raises(ferry.PeerLostError):
        near.call(keep, lost)
