"""FSDP2 trainers on one node of a Ray cluster keep a tensor-parallel replica on another in step.

RAY_ADDRESS=auto python -m examples.weight_sync.on_ray

Every node needs torch and transformers. It runs on CPUs.
"""

import argparse
import socket
import sys
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import tensorferry as ferry
from examples.weight_sync import smollm

RANKS = 2


class Rank:
    def free_address(self) -> str:
        with socket.create_server((ip := ray.util.get_node_ip_address(), 0)) as probe:
            return f"tcp://{ip}:{probe.getsockname()[1]}"

    def join(self, address: str, rank: int) -> None:
        dist.init_process_group("gloo", address, rank=rank, world_size=RANKS)
        self.engine = ferry.Engine(f"{ray.util.get_node_ip_address()}:0")


class Trainer(Rank):
    def start(self, model: str) -> ferry.Ticket:
        self.learner = smollm.Learner(model)
        self.share = self.engine.share(
            self.learner.model, group=dist.group.WORLD, dtype=torch.bfloat16
        )
        return self.share.ticket

    def step(self) -> str:
        with self.share.update():
            self.learner.step()
        return smollm.checksum(self.learner.model)


class Replica(Rank):
    def start(self, model: str, ticket: ferry.Ticket) -> None:
        self.sampler = smollm.Sampler(model)
        self.weights = self.engine.subscribe(
            ticket, into=self.sampler.model, group=dist.group.WORLD
        )

    def step(self) -> tuple[int, str, str]:
        version = self.weights.sync(newer=True)
        return version, smollm.checksum(self.sampler.model), self.sampler.generate()


def start_ranks(kind: type[Rank], node: str) -> list[Any]:
    on_node = NodeAffinitySchedulingStrategy(node, soft=False)
    ranks = [ray.remote(kind).options(scheduling_strategy=on_node).remote() for _ in range(RANKS)]
    address = ray.get(ranks[0].free_address.remote())
    ray.get([rank.join.remote(address, number) for number, rank in enumerate(ranks)])
    return ranks


def on_all(ranks: list[Any], method: str, *arguments: object) -> Any:
    return ray.get([getattr(rank, method).remote(*arguments) for rank in ranks])[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=smollm.NAME)
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    ray.init()
    ray.cloudpickle.register_pickle_by_value(smollm)  # The nodes need no copy of this folder.
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    trainers, replica = start_ranks(Trainer, nodes[0]), start_ranks(Replica, nodes[-1])

    on_all(replica, "start", arguments.model, on_all(trainers, "start", arguments.model))
    for _ in range(arguments.steps):
        expected = on_all(trainers, "step")
        version, checksum, text = on_all(replica, "step")
        if checksum != expected:
            print(f"version {version}: the weights differ from the trainer's", file=sys.stderr)
            return 1
        print(f"version {version}: {checksum} verified, {text!r}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
