"""Trains SmolLM2 with FSDP2, and updates a running vLLM server after each step.

VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 \\
    --dtype float32 --weight-transfer-config '{"backend": "tensorferry"}'
torchrun --nproc-per-node 2 -m examples.weight_sync.to_vllm

It checks the server's tokens against those of transformers with the same weights.
"""

import argparse
import json
import urllib.request
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer import (
    HTTPVLLMWeightSyncClient,
    ModuleSource,
    WeightTransferTrainerFactory,
)

from examples.weight_sync import smollm
from tensorferry.integrations.vllm.trainer import FerryTrainerInitInfo


def post(url: str, **body: object) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=300) as reply:
        return json.load(reply)


def checked_completion(server: str, name: str, weights: dict[str, Any]) -> str:
    options = {"temperature": 0, "max_tokens": 7, "return_token_ids": True}
    (served,) = post(f"{server}/v1/completions", prompt=smollm.PROMPT, **options)["choices"]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.load_state_dict(weights)
    prompt = torch.tensor([served["prompt_token_ids"]])
    tokens = model.generate(prompt, max_new_tokens=7, do_sample=False)
    expected = tokens[0, prompt.shape[1] :].tolist()
    if served["token_ids"] != expected:
        raise SystemExit(f"vLLM gave {served['token_ids']}, and transformers {expected}")
    return str(served["text"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=smollm.NAME)
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    learner, rank, server = smollm.Learner(arguments.model), dist.get_rank(), arguments.server

    sender = WeightTransferTrainerFactory.trainer_init(
        FerryTrainerInitInfo(rank=rank),
        client=HTTPVLLMWeightSyncClient(server),
        source=ModuleSource(learner.model),
    )
    for _ in range(arguments.steps):
        learner.step()
        # A pause lets running requests finish, and clears the old weights' prefix cache.
        if rank == 0:
            post(f"{server}/pause?mode=wait")
        sender.send_weights()
        if rank == 0:
            post(f"{server}/resume")

        # Only this check gathers the weights.
        weights = {name: shard.full_tensor() for name, shard in learner.model.state_dict().items()}
        if rank == 0:
            text = checked_completion(server, arguments.model, weights)
            print(f"version {sender.share.version}: {text!r}, as in transformers", flush=True)
    sender.shutdown()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
