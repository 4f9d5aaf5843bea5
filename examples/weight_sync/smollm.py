"""The model's side of these examples. Nothing here uses tensorferry."""

import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, _LESSON = "The ferry to the island leaves at", " noon, from the old pier."


class Learner:
    """The model in float32, sharded by FSDP2 over all ranks."""

    def __init__(self, name: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in [*self.model.model.layers, self.model]:
            fully_shard(module, mesh=mesh)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self._tokens = AutoTokenizer.from_pretrained(name)(PROMPT + _LESSON, return_tensors="pt")

    def step(self) -> None:
        self.model(**self._tokens, labels=self._tokens.input_ids).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


class Sampler:
    """The model in bfloat16, with its MLPs tensor parallel. Its weights start out random."""

    def __init__(self, name: str) -> None:
        config = AutoConfig.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        plan = {
            "model.layers.*.mlp.gate_proj": ColwiseParallel(),
            "model.layers.*.mlp.up_proj": ColwiseParallel(),
            "model.layers.*.mlp.down_proj": RowwiseParallel(),
        }
        parallelize_module(self.model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
        self._tokenizer = AutoTokenizer.from_pretrained(name)

    def generate(self) -> str:
        prompt = self._tokenizer(PROMPT, return_tensors="pt")
        tokens = self.model.generate(**prompt, max_new_tokens=7, do_sample=False)
        return str(self._tokenizer.decode(tokens[0]))


def checksum(model: Any) -> str:
    """Of the whole model in bfloat16. It gathers the weights, and is only there to compare them."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        cast = tensor.bfloat16()
        digest.update(
            (cast.full_tensor() if isinstance(cast, DTensor) else cast).view(torch.uint8).numpy()
        )
    return digest.hexdigest()[:16]
