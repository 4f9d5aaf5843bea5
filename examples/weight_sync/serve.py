"""A tensor-parallel replica, which generates with each version that `train` publishes."""

import argparse

import torch.distributed as dist

import tensorferry as ferry
from examples.weight_sync import smollm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=smollm.NAME)
    parser.add_argument("--url", default="ferry://127.0.0.1:7000/policy")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    sampler = smollm.Sampler(arguments.model)

    engine = ferry.Engine(timeout=300)
    weights = engine.subscribe(arguments.url, into=sampler.model, group=dist.group.WORLD)
    while weights.version != arguments.steps:
        version = weights.sync(newer=True)
        text, checksum = sampler.generate(), smollm.checksum(sampler.model)
        if dist.get_rank() == 0:
            print(f"version {version}: {checksum} {text!r}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
