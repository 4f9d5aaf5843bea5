"""Trains SmolLM2 with FSDP2, and publishes each step. Start `serve` beside it, in either order.

torchrun --nproc-per-node 2 --master-port 29500 -m examples.weight_sync.train
torchrun --nproc-per-node 2 --master-port 29501 -m examples.weight_sync.serve

It needs torch and transformers, and runs on CPUs.
"""

import argparse
import time

import torch
import torch.distributed as dist

import tensorferry as ferry
from examples.weight_sync import smollm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=smollm.NAME)
    parser.add_argument("--host", default="127.0.0.1", help="an address that the replicas reach")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--readers", type=int, default=2, help="the ranks of all replicas")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    learner, rank = smollm.Learner(arguments.model), dist.get_rank()

    engine = ferry.Engine(f"{arguments.host}:{7000 if rank == 0 else 0}")
    share = engine.share(learner.model, name="policy", group=dist.group.WORLD, dtype=torch.bfloat16)
    for step in range(arguments.steps + 1):
        if step > 0:
            with share.update():
                learner.step()
        checksum = smollm.checksum(learner.model)
        if rank == 0:
            print(f"version {share.version}: {checksum}", flush=True)
            # On-policy training waits for rollouts of this version. Publishing never has to wait.
            while [each.version for each in share.readers()].count(step) < arguments.readers:
                time.sleep(0.01)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
