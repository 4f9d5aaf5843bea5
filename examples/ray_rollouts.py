"""A trainer actor teaches GPT-2 by policy gradient, and updates two rollout actors on every step.

    python examples/ray_rollouts.py [--steps N] [--model FOLDER]

Needs ray, torch, safetensors and huggingface_hub. The reward is for long words. Rollout
actors on the trainer's node compute straight from one shared snapshot of its weights.
"""

import argparse
import json
import re
import sys
import time
from pathlib import Path

import ray
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch.nn import functional

from tensorferry.integrations.ray import register

Weights = dict[str, torch.Tensor]

# Each word is one token.
PROMPTS = ["The ferry left the harbour and", "My favourite thing about winter is"]
LAYERS, HEADS, SAMPLES, NEW_TOKENS = 12, 12, 2, 6

register()


def gpt2(weights: Weights, tokens: torch.Tensor, last: int) -> torch.Tensor:
    """The log-probabilities of the token after each of the last few."""

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        gain, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return functional.layer_norm(x, gain.shape, gain, bias)

    def dense(x: torch.Tensor, name: str) -> torch.Tensor:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{layer}" for layer in range(LAYERS)):
        qkv = dense(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn").unflatten(-1, (3, HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + dense(heads.transpose(1, 2).flatten(2), f"{block}.attn.c_proj")
        wide = dense(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        x = x + dense(functional.gelu(wide, approximate="tanh"), f"{block}.mlp.c_proj")
    return (norm(x[:, -last:], "ln_f") @ weights["lm_head.weight"].T).log_softmax(-1)


def checksum(weights: Weights) -> int:
    return sum(int(each.view(-1).view(torch.int64).sum()) for each in weights.values()) % 2**64


class Trainer:
    def __init__(self, model: Path) -> None:
        register()
        self.model = {
            name: tensor.requires_grad_()
            for name, tensor in load_file(model / "model.safetensors").items()
            if not name.endswith(".attn.bias")  # The causal mask.
        }
        self.parameters = list(self.model.values())
        self.model["lm_head.weight"] = self.model["wte.weight"]

    @ray.method(tensor_transport="FERRY")  # type: ignore[untyped-decorator]
    def weights(self) -> Weights:
        return {name: tensor.detach() for name, tensor in self.model.items()}

    def checksum(self) -> int:
        return checksum(self.model)

    def learn(self, batches: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        losses = []
        for tokens, rewards in batches:
            chances = gpt2(self.model, tokens[:, :-1], NEW_TOKENS)
            chosen = chances.gather(-1, tokens[:, -NEW_TOKENS:, None]).sum((1, 2))
            losses.append(-((rewards - rewards.mean()) * chosen).mean())
        gradients = torch.autograd.grad(sum(losses), self.parameters)
        with torch.no_grad():
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.sub_(gradient, alpha=1e-4)


class Rollout:
    def __init__(self, model: Path, seed: int) -> None:
        register()
        torch.manual_seed(seed)
        vocabulary = json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]
        self.numbers = {piece.replace("Ġ", " "): number for piece, number in vocabulary.items()}
        self.pieces = {number: piece.replace("Ċ", "\n") for piece, number in self.numbers.items()}

    def update(self, weights: Weights) -> None:
        self.model = weights  # No copy. A module would call load_state_dict(weights, assign=True).

    def checksum(self) -> int:
        assert self.model["lm_head.weight"].data_ptr() == self.model["wte.weight"].data_ptr()
        return checksum(self.model)

    def sample(self, prompt: str) -> tuple[torch.Tensor, torch.Tensor, str]:
        tokens = torch.tensor(
            [[self.numbers[word] for word in re.findall(r" ?\w+", prompt)]] * SAMPLES
        )
        for _ in range(NEW_TOKENS):
            chances = gpt2(self.model, tokens, 1)[:, 0].exp()
            tokens = torch.cat([tokens, torch.multinomial(chances, 1)], dim=1)
        texts = ["".join(self.pieces[number] for number in row) for row in tokens.tolist()]
        rewards = torch.tensor([(len(text) - len(prompt)) / NEW_TOKENS for text in texts])
        return tokens, rewards, max(texts, key=len)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--model", help="default: download openai-community/gpt2")
    arguments = parser.parse_args()
    files = ["model.safetensors", "tokenizer.json"]
    folder = arguments.model or snapshot_download("openai-community/gpt2", allow_patterns=files)
    model = Path(folder).resolve()

    ray.init()
    # Both ends of a transfer need `enable_tensor_transport`.
    actor = ray.remote(enable_tensor_transport=True, num_cpus=0)
    trainer = actor(Trainer).remote(model)
    rollouts = [actor(Rollout).remote(model, seed) for seed in range(len(PROMPTS))]
    ray.get([each.__ray_ready__.remote() for each in (trainer, *rollouts)])

    for step in range(arguments.steps + 1):
        start = time.perf_counter()
        weights = trainer.weights.remote()
        ray.get([rollout.update.remote(weights) for rollout in rollouts])
        seconds = time.perf_counter() - start
        ours, *theirs = ray.get([each.checksum.remote() for each in (trainer, *rollouts)])
        if set(theirs) != {ours}:
            print(f"version {step}: the weights differ from the trainer's", file=sys.stderr)
            return 1
        print(f"version {step}: both rollouts updated in {seconds * 1e3:.0f} ms, {ours:x} verified")
        if step < arguments.steps:
            work = zip(rollouts, PROMPTS, strict=True)
            samples = ray.get([rollout.sample.remote(prompt) for rollout, prompt in work])
            for _, rewards, text in samples:
                print(f"  reward {rewards.max():.1f}: {text!r}")
            ray.get(trainer.learn.remote([(tokens, rewards) for tokens, rewards, _ in samples]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
