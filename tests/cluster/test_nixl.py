"""Ray's own "nixl" transport, unchanged, on the drop-in."""

import ray
import torch


@ray.remote
class Actor:
    @ray.method(tensor_transport="nixl")
    def make(self, seed):
        return [torch.arange(100_000) + seed, torch.full((3, 2), seed / 2)]

    def describe(self, tensors):
        import nixl

        return nixl.__name__, int(tensors[0].sum()), tensors[1].unique().tolist()


def test_tensors_pass_between_actors(start_actor):
    sender, receiver = (start_actor(node, Actor, enable_tensor_transport=True) for node in (0, 1))
    for seed in range(5):
        described = ray.get(receiver.describe.remote(sender.make.remote(seed)), timeout=150)
        assert described == (
            "tensorferry.compat.nixl",
            sum(range(seed, 100_000 + seed)),
            [seed / 2],
        )
