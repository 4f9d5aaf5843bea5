"""A Llama with random weights, small enough that vLLM starts it in this process at once."""

import contextlib

import torch

PROMPT = [5, 17, 101, 33, 8, 250, 64]
_TOKENS = 12


def llama(seed, **changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    # The vocabulary is not a multiple of 64, so vLLM pads it.
    config = LlamaConfig(
        **sizes | {"tie_word_embeddings": True} | changes,
        vocab_size=301,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
        eos_token_id=None,
        architectures=["LlamaForCausalLM"],
    )
    torch.manual_seed(seed)
    model = LlamaForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:  # These start out equal in every model.
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def tokens_of_transformers(model):
    tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=_TOKENS, do_sample=False)
    return tokens[0, len(PROMPT) :].tolist()


def tokens_of_vllm(llm):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=_TOKENS)
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False)
    return list(result.outputs[0].token_ids)


@contextlib.contextmanager
def running(folder, loader_options=None, **options):
    """A vLLM with both plug-ins."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(cleanup_dist_env_and_memory)
        llm = LLM(
            str(folder),
            load_format="tensorferry",
            model_loader_extra_config=loader_options or {},
            weight_transfer_config={"backend": "tensorferry"},
            skip_tokenizer_init=True,
            dtype="float32",
            enforce_eager=True,
            compilation_config={"custom_ops": ["none"]},
            enable_prefix_caching=False,
            max_model_len=64,
            block_size=32,
            kv_cache_memory_bytes=8 << 20,
            **options,
        )
        cleanup.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


class Client:
    """vLLM's `VLLMWeightSyncClient`, for an `LLM` in this process."""

    def __init__(self, llm):
        self._llm = llm
        self.start_weight_update = llm.start_weight_update
        self.finish_weight_update = llm.finish_weight_update

    def init_weight_transfer_engine(self, init_info):
        self._llm.init_weight_transfer_engine({"init_info": init_info})

    def update_weights(self, update_info):
        self._llm.update_weights({"update_info": update_info})


def update(llm, **update_info):
    client = Client(llm)
    client.start_weight_update()
    client.update_weights(update_info)
    client.finish_weight_update()
