"""A vLLM plug-in that lets the published wheel, which is built for CUDA, run on a CPU.

It supplies in torch the compiled operators that greedy decoding of a plain decoder calls. A cache
has the shape (blocks, heads, tokens of a block, head size).
"""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention


def spans(query_starts):
    """The rows of each request in the batch."""
    return [slice(*ends) for ends in itertools.pairwise(query_starts.tolist())]


def map_slots(query_starts, positions, block_table, slots, block_size):
    for rows, blocks in zip(spans(query_starts), block_table, strict=False):
        own = positions[rows]
        slots[rows] = blocks[own // block_size] * block_size + own % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_):
    block_size = key_cache.shape[2]
    (rows,) = torch.where(slots >= 0)  # Padding has the slot -1.
    blocks, offsets = slots[rows] // block_size, slots[rows] % block_size
    key_cache[blocks, :, offsets] = key[rows]
    value_cache[blocks, :, offsets] = value[rows]


def attention(query, key_cache, value_cache, output, query_starts, lengths, scale, *options):
    causal, alibi_slopes, sliding_window, block_table, softcap, *_ = options
    if not causal or alibi_slopes is not None or sliding_window != -1 or softcap:
        raise NotImplementedError("cpu_operators has only plain causal attention")
    block_size = key_cache.shape[2]
    for rows, length, blocks in zip(spans(query_starts), lengths, block_table, strict=False):
        positions = torch.arange(length)
        cached = blocks[positions // block_size], slice(None), positions % block_size
        visible = positions <= positions[length - len(query[rows]) :, None]
        by_head = (x.transpose(0, 1) for x in (query[rows], key_cache[cached], value_cache[cached]))
        result = scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
        output[rows] = result.transpose(0, 1)


def register():
    operators = torch.ops._C
    operators.compute_slot_mapping_kernel_impl = map_slots
    operators.cpu_attn_reshape_and_cache = write_cache
    operators.cpu_attention_with_kv_cache = attention
    operators.greedy_argmax = lambda logits: logits.argmax(dim=-1)
    # These two only tune the compiled kernels.
    operators.init_cpu_memory_env = operators.get_scheduler_metadata = lambda *_: None
    # MooncakeConnector asks for the accelerator's index even where there is none.
    torch.accelerator.current_device_index = lambda: 0
