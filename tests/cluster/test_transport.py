"""What "FERRY" delivers, and by which route."""

import asyncio
import pickle

import pytest
import ray
import torch
from ray.experimental import set_target_for_ref, wait_tensor_freed

from tensorferry.integrations import ray as ferry_ray
from tests.cluster.peers import LARGE, numbers
from tests.cluster.versions import puts_in_the_driver
from tests.support import PATIENCE, SMALL, MiB
from tests.support.resources import status_bytes


@pytest.fixture(params=["near", "far"])
def consumer(request):
    return request.getfixturevalue(request.param)


def test_registering_again_is_harmless(producer, near):
    ferry_ray.register()
    near.call(lambda _: ferry_ray.register())
    near.expect(producer.offer_numbers(transport="ferry"))


@pytest.mark.parametrize("limits", [{"pool_bytes": -1}, {"pool_seconds": float("nan")}])
def test_impossible_limits_are_refused(limits):
    with pytest.raises(ValueError, match="must be 0 or more"):
        ferry_ray.register(**limits)


def test_the_node_maps_and_other_nodes_pull(producer, near, far):
    ref = producer.actor.numbers.remote(LARGE, 1)
    assert near.expect(ref, seed=1) == "shared"
    assert far.expect(ref, seed=1) == "tcp"
    assert far.stats()["why_not_shared"] == "the producer is on another node"
    assert torch.equal(ray.get(ref), numbers(seed=1))


def test_mapping_takes_no_memory_of_the_consumers(producer, near):
    before = near.call(lambda _: status_bytes("RssAnon"))
    ref = producer.offer_numbers(64 * MiB)
    after = near.call(lambda _, got: got.view(torch.int64).sum() and status_bytes("RssAnon"), ref)
    assert after - before < 16 * MiB


def test_a_node_that_keeps_to_tcp_does_not_map(far):
    assert far.call(
        lambda _: ray.get(ray.put(numbers(), _tensor_transport="FERRY")).equal(numbers())
    )
    assert "TENSORFERRY_TRANSPORTS" in far.stats()["why_not_shared"]


@pytest.mark.parametrize("nbytes", [0, SMALL])
def test_small_results_ride_in_rays_messages(producer, consumer, nbytes):
    assert consumer.expect(producer.offer_numbers(nbytes), nbytes) == "inline"


def test_a_result_needs_no_tensor(producer, consumer):
    ref = producer.offer(lambda _: {"step": 3, "names": {"a"}})
    assert consumer.call(lambda _, got: got, ref) == ray.get(ref) == {"step": 3, "names": {"a"}}


@puts_in_the_driver
def test_puts_work_from_the_driver_and_from_actors(producer, consumer):
    consumer.expect(ray.put(numbers(seed=2), _tensor_transport="FERRY"), seed=2)
    refs = producer.call(lambda _: [ray.put(numbers(seed=3), _tensor_transport="FERRY")])
    assert consumer.call(lambda _, refs: torch.equal(ray.get(refs[0]), numbers(seed=3)), refs)


def test_one_get_takes_many_objects(far):
    refs = [far.offer_numbers(seed=seed) for seed in range(8)]
    for seed, got in enumerate(ray.get(refs)):
        assert torch.equal(got, numbers(seed=seed))


@pytest.mark.parametrize("nbytes", [SMALL, LARGE])
def test_a_result_is_a_snapshot(producer, near, far, nbytes):
    ref = producer.offer(lambda kept: kept.setdefault("weights", numbers(nbytes)))
    producer.call(lambda kept: wait_tensor_freed(kept["weights"].zero_(), timeout=0))
    with pytest.warns(UserWarning, match="passed back"):
        for peer in (near, far, producer):
            peer.expect(ref, nbytes)
    assert torch.equal(ray.get(ref, _use_object_store=True, timeout=PATIENCE), numbers(nbytes))


@pytest.mark.parametrize("nbytes", [SMALL, LARGE])
def test_a_change_in_place_shows_in_no_other_tensor(producer, near, far, nbytes):
    ref = producer.offer_numbers(nbytes)
    earlier = ray.get(ref)
    for peer in (near, far):
        assert peer.call(lambda kept, got: not kept.setdefault("got", got).zero_().any(), ref)
    for peer in (near, far):
        peer.expect(ref, nbytes)
        assert peer.call(lambda kept: not kept["got"].any())
    assert torch.equal(earlier, numbers(nbytes))


@pytest.mark.parametrize("nbytes", [SMALL, LARGE])
@puts_in_the_driver
def test_the_process_that_put_it_gets_snapshots_too(cluster, nbytes):
    original = numbers(nbytes)
    ref = ray.put([original, original[1:]], _tensor_transport="FERRY")
    original.zero_()
    first, second = ray.get(ref), ray.get(ref)
    first[0].zero_()
    assert not first[1].any()
    assert torch.equal(second[0], numbers(nbytes))


def test_a_model_arrives_with_its_ties(producer, consumer):
    def model(_):
        torch.manual_seed(0)
        made = torch.nn.Sequential(torch.nn.Embedding(500, 64), torch.nn.Linear(64, 500))
        made[1].weight = made[0].weight
        return made

    def check(_, state, module):
        expected = model(None).state_dict()
        torch.testing.assert_close(state, expected, rtol=0, atol=0)
        assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
        assert len(pickle.dumps(state["1.bias"])) < 2 * state["1.bias"].nbytes
        module(torch.tensor([1])).sum().backward()
        return module[1].weight is module[0].weight and module[0].weight.grad is not None

    state = producer.offer(lambda kept: model(kept).state_dict())
    assert consumer.call(check, state, producer.offer(model))


@pytest.mark.parametrize("source", ["producer", "far"])
def test_a_get_fills_its_targets(request, source):
    ref = request.getfixturevalue(source).offer(lambda _: [torch.arange(LARGE / 4), numbers(9)])
    targets = [torch.nn.Parameter(torch.zeros(LARGE // 4)), torch.zeros(9, dtype=torch.uint8)]
    set_target_for_ref(ref, targets)
    assert all(got is target for got, target in zip(ray.get(ref), targets, strict=True))
    assert torch.equal(targets[0], torch.arange(LARGE / 4))
    assert torch.equal(targets[1], numbers(9))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda _: [numbers(), torch.eye(3).to_sparse()], "tensor 1 of the result .* a sparse"),
        (lambda _: torch.empty(3, device="meta"), "has a tensor on meta"),
    ],
)
def test_what_cannot_travel_fails_its_task_alone(producer, near, make, cause):
    with pytest.raises(ValueError, match=cause):
        near.call(lambda _, got: None, producer.offer(make))
    near.expect(producer.offer_numbers())
    producer.wait_until_nothing_is_offered()


def test_async_actors_and_event_loops_get_results_too(start_actor, far):
    @ray.remote(enable_tensor_transport=True)
    class Relay:
        def __init__(self):
            ferry_ray.register()

        async def invert(self, tensor):
            await asyncio.sleep(0)
            return ~tensor

    relay = start_actor(0, Relay)
    ref = relay.invert.options(tensor_transport="FERRY").remote(far.offer_numbers())
    assert torch.equal(asyncio.run(asyncio.to_thread(ray.get, ref, timeout=PATIENCE)), ~numbers())


def test_an_engines_ticket_passes_through_ray(engine, far):
    ticket = engine.register(numbers()).ticket
    assert far.call(lambda _, ticket: ticket, ticket) == ticket
