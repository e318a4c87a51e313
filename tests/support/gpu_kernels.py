"""Stand-ins for the kernels that need a GPU. Each reads its arguments as the real kernel's source does."""

from itertools import pairwise

import torch
from torch.nn import functional

from atoll.model import flex, linear_attention


def _chosen(counts, columns):
    """Turn a block mask's lists into a boolean [blocks, blocks of the other side]."""
    is_listed = torch.arange(columns.shape[-1]) < counts[0, 0, :, None]
    return torch.zeros_like(is_listed).scatter(1, columns[0, 0].long(), is_listed)


def visible_pairs(mask, backward=False):
    """Return the [queries, keys] that the kernel attends over. Its backward pass reads lists of their own."""
    if backward:
        partial = _chosen(mask.q_num_blocks, mask.q_indices).T
        full = _chosen(mask.full_q_num_blocks, mask.full_q_indices).T
    else:
        partial = _chosen(mask.kv_num_blocks, mask.kv_indices)
        full = _chosen(mask.full_kv_num_blocks, mask.full_kv_indices)
    queries, keys = (torch.arange(length) for length in mask.seq_lengths)
    blocks = queries[:, None] // mask.BLOCK_SIZE[0], keys // mask.BLOCK_SIZE[1]
    # A block that is in both lists would count twice, so here it does not count at all.
    return full[blocks] ^ (partial[blocks] & mask.mask_mod(None, None, queries[:, None], keys))


def flex_attention(query, key, value, block_mask, scale, enable_gqa):
    visible = visible_pairs(block_mask)
    return functional.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=enable_gqa)


def use_flex(monkeypatch, kernel=flex_attention):
    monkeypatch.setattr(flex, "flex_attention", kernel)
    monkeypatch.setattr(flex, "_compiled", lambda: flex._attend)


def chunk_gated_delta_rule(q, k, v, *, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu, chunk_indices, **options):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule as plain

    assert len(q) == 1 and cu_seqlens.shape == cu_seqlens_cpu.shape
    bounds = list(pairwise(cu_seqlens_cpu.tolist()))
    assert chunk_indices.shape == (sum(len(range(start, stop, 64)) for start, stop in bounds), 2)
    assert initial_state is None or (len(initial_state), initial_state.dtype) == (len(bounds), torch.float32)
    results = []
    for number, (start, stop) in enumerate(bounds):
        *qkv, decay, strength = (tensor[:, start:stop] for tensor in (q, k, v, g, beta))
        state = None if initial_state is None else initial_state[number, None]
        results.append(plain(*qkv, g=decay, beta=strength, initial_state=state, **options))
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, dim=1), torch.cat(states)


def use_fla(monkeypatch, kernel=chunk_gated_delta_rule):
    monkeypatch.setattr(linear_attention, "fla_kernel", lambda: kernel)
