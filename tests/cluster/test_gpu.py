"""CUDA tensors between actors that share one real GPU."""

import pytest
import ray
import torch

from tests.cluster.peers import LARGE, Host, Peer, numbers
from tests.support import SMALL
from tests.support.drivers import REAL_GPU

pytestmark = pytest.mark.skipif(
    not (REAL_GPU and torch.cuda.is_available()), reason="needs a GPU: run `make test-gpu` on one"
)


@pytest.fixture(scope="module")
def peers(cluster):
    places = [(0, {}), (0, {}), (1, {"TENSORFERRY_TRANSPORTS": "tcp"})]
    hosts = [cluster.on(node, Host, num_gpus=0.25).remote(variables) for node, variables in places]
    yield [Peer(host) for host in hosts]
    for host in hosts:
        ray.kill(host)


@pytest.mark.parametrize(
    ("nbytes", "routes"), [(SMALL, ["inline", "inline"]), (LARGE, ["mapped", "tcp"])]
)
def test_a_cuda_tensor_arrives_on_the_gpu(peers, nbytes, routes):
    producer, *consumers = peers
    ref = producer.offer_numbers(nbytes, device="cuda")
    assert [consumer.expect(ref, nbytes) for consumer in consumers] == routes
    assert all(consumer.call(lambda _, got: got.is_cuda, ref) for consumer in consumers)
    assert torch.equal(ray.get(ref), numbers(nbytes).cuda())


def test_the_snapshot_follows_running_kernels_and_keeps_ties(peers):
    def produce(kept):
        kept["weight"] = weight = numbers().cuda()
        torch.cuda._sleep(1 << 29)
        weight.bitwise_not_()
        return {"in": weight, "out": weight, "step": torch.tensor(3)}

    def check(_, got):
        tied = got["in"].data_ptr() == got["out"].data_ptr()
        return tied and got["step"].is_cpu and torch.equal(got["in"], ~numbers().cuda())

    producer, *consumers = peers
    ref = producer.offer(produce)
    producer.call(lambda kept: kept["weight"].zero_().sum().item())
    assert all(consumer.call(check, ref) for consumer in consumers)


def test_ferry_reduces_cuda_tensors(peers):
    def reduce(_, rank):
        from ray.util import collective

        collective.init_collective_group(3, rank, "FERRY", "on-gpu")
        tensor = torch.arange(LARGE, device="cuda")
        torch.cuda._sleep(1 << 28)
        collective.allreduce(tensor.add_(rank), "on-gpu")
        collective.destroy_collective_group("on-gpu")
        return torch.equal(tensor.cpu(), 3 * torch.arange(LARGE) + 3)

    assert all(ray.get([peer.actor.run.remote(reduce, rank) for rank, peer in enumerate(peers)]))
