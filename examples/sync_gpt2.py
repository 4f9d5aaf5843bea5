"""A trainer updates GPT-2, and a second process keeps its own copy in step, in place.

    python examples/sync_gpt2.py [--steps N] [--checkpoint FILE]

Needs torch and huggingface_hub. The trainer's step is a stand-in for an optimizer's:
it decays every weight. Both sides hash all their tensors after each step, to show that they agree.
"""

import argparse
import hashlib
import multiprocessing
import sys
import time
from multiprocessing.connection import Connection

import torch
from huggingface_hub import hf_hub_download

import tensorferry as ferry

Weights = dict[str, torch.Tensor]


def digest(weights: Weights) -> str:
    whole = hashlib.sha256()
    for name in sorted(weights):
        whole.update(weights[name].reshape(-1).view(torch.uint8).numpy())
    return whole.hexdigest()[:16]


def train(checkpoint: str, steps: int, rollout: Connection) -> None:
    with ferry.Engine() as engine:
        # Any tensors can be shared. Those from engine.empty are the fastest for local peers.
        weights = {
            name: engine.empty(tensor.shape, tensor.dtype).copy_(tensor)
            for name, tensor in ferry.load(checkpoint).items()
        }
        weights["lm_head.weight"] = weights["wte.weight"]  # Tied, as in the model: it moves once.
        shared = engine.share(weights)
        rollout.send(shared.ticket)
        for _ in range(steps):
            rollout.recv()  # The rollouts of the last version, which a real step would learn from.
            with shared.update():
                for name, tensor in weights.items():
                    if name != "lm_head.weight":
                        tensor.mul_(0.999)
            rollout.send(digest(weights))
        rollout.recv()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--checkpoint", help="default: download openai-community/gpt2")
    arguments = parser.parse_args()
    checkpoint = arguments.checkpoint or hf_hub_download(
        "openai-community/gpt2", "model.safetensors"
    )

    context = multiprocessing.get_context("spawn")
    trainer, theirs = context.Pipe()
    process = context.Process(target=train, args=(checkpoint, arguments.steps, theirs), daemon=True)
    process.start()
    theirs.close()

    with ferry.Engine() as engine:
        ticket = trainer.recv()
        weights: Weights = engine.fetch(ticket)  # A model would pass into=model.state_dict().
        tied = weights["lm_head.weight"].data_ptr() == weights["wte.weight"].data_ptr()
        print(f"version 0: {len(weights)} tensors, lm_head {'tied' if tied else 'NOT TIED'} to wte")
        for step in range(1, arguments.steps + 1):
            trainer.send("rollouts")
            expected = trainer.recv()
            start = time.perf_counter()
            engine.fetch(ticket, into=weights, min_version=step)
            seconds = time.perf_counter() - start
            if digest(weights) != expected:
                print(f"version {step}: the weights differ from the trainer's", file=sys.stderr)
                return 1
            print(f"version {step}: synced in place in {seconds * 1e3:.1f} ms, {expected} verified")
        trainer.send("done")
    process.join()
    return 0


if __name__ == "__main__":
    sys.exit(main())
