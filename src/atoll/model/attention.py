"""Attention over a tree of tokens, inside an unchanged transformers model.

The model gets one flat row of tokens with explicit positions. The caller also passes an `Attend` function, which
decides which tokens each token can see. The learner passes `TreeAttention`, and the sampler one that reads its cache.

A tree is given by two arrays of shape [tokens], in depth-first order. `positions` is each token's depth, and `ends` is
the index one past its last descendant. So token `j` is `i` itself or its ancestor exactly when `j <= i < ends[j]`.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from atoll.core.errors import RunError
from atoll.model.transfers import Indices, on_host, to_device

# transformers knows our two attention implementations by these names.
TREE_IMPLEMENTATION = "atoll_tree"
ROWS_IMPLEMENTATION = "atoll_rows"
# A block is the queries that attend in one call. On a CPU it is smaller, so that its scores stay in the cache.
BLOCK = 512
CPU_BLOCK = 128
# On a CPU, a tree of at most this many blocks keeps its masks and scores for the backward pass.
KEPT_BLOCKS = 12
FUSED_BACKENDS = (SDPBackend.CUDNN_ATTENTION.value, SDPBackend.EFFICIENT_ATTENTION.value)
Spans = list[range]  # ranges of token indices


class Attend(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """Compute one layer's attention. All tensors are [heads, tokens, head size].

        `window` is the size of the layer's sliding window, or 0 if it has none.
        """


def _call_attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """Adapt transformers' attention interface, with tensors of [rows, heads, tokens, head size], to an `Attend`."""
    if any(options.get(feature) is not None for feature in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("attention with a cap, sinks or a bias")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window = options.get("sliding_window") or 0
    output = options["attend"](module.layer_idx, _join_rows(query), _join_rows(key), _join_rows(value), scale, window)
    return output.transpose(0, 1).unflatten(0, (len(query), -1)), None


def _join_rows(tensor: Tensor) -> Tensor:
    """Reshape [rows, heads, tokens, head size] to [heads, rows × tokens, head size]."""
    return tensor[0] if len(tensor) == 1 else tensor.transpose(0, 1).flatten(1, 2)


def _call_attend_or_sdpa(*arguments: Any, **options: Any) -> tuple[Tensor, None]:
    # The learner passes an `Attend`. The sampler passes none, since it decodes with the model's own cache and masks.
    implementation = _call_attend if "attend" in options else sdpa_attention_forward
    return implementation(*arguments, **options)


AttentionInterface.register(TREE_IMPLEMENTATION, _call_attend)
AttentionInterface.register(ROWS_IMPLEMENTATION, _call_attend_or_sdpa)
AttentionMaskInterface.register(ROWS_IMPLEMENTATION, sdpa_mask)


def block_size(device: torch.device) -> int:
    """Return the number of queries that attend in one call."""
    return min(BLOCK, CPU_BLOCK) if device.type == "cpu" else BLOCK


def rows_as_tree(ids: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the `ends` and `positions` that describe [rows, length] ids as a tree with one branch for each row."""
    index = np.arange(ids.numel())
    length = ids.shape[1]
    return (index // length + 1) * length, index % length


def additive_mask(visible: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Turn a boolean [queries, keys] mask into the form that `masked_attention` takes."""
    mask = torch.zeros(visible.shape, dtype=query.dtype, device=query.device).masked_fill_(~visible, -torch.inf)
    heads_per_key = len(query) // len(key)
    return mask.repeat(heads_per_key, 1)


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, kernel: str = "auto"
) -> Tensor:
    """Attend with tensors of [heads, tokens, head size], and a mask from `additive_mask`."""
    # Heads that share their keys are stacked as extra queries. So no key is copied, and every kernel accepts the shape.
    stacked = query.reshape(1, len(key), -1, query.shape[-1])
    inputs = (stacked, key[None], value[None], mask)
    # A backend is never chosen with `sdpa_kernel`. Its switches are global, and would bind a sampler on another thread.
    if kernel == "auto" and query.is_cpu and query.dtype == torch.bfloat16:
        # The fused kernel makes no use of a CPU's bf16 instructions, and its result is no closer to fp32.
        output = torch.baddbmm(mask, stacked[0], key.mT, alpha=scale).softmax(-1) @ value
    elif kernel == "unfused":
        output = torch.ops.aten._scaled_dot_product_attention_math(*inputs, scale=scale)[0]
    elif kernel == "fused" and torch._fused_sdp_choice(*inputs, scale=scale) not in FUSED_BACKENDS:
        raise RunError("the memory-efficient kernel does not take these heads on this device")
    else:
        output = functional.scaled_dot_product_attention(*inputs, scale=scale)
    return output.reshape(len(query), query.shape[1], -1)


class _BlockMask(NamedTuple):
    keys: Tensor | slice  # the indices of the keys that any of the block's queries can see
    mask: Tensor  # which of those keys each query can see


class TreeAttention:
    """An `Attend` in which each token sees itself and its ancestors.

    It takes the queries a block at a time, and gives each block only the keys of its ancestors. For a large tree the
    masks are made again in the backward pass, so memory stays linear in the size of the tree.

    The keys are those of all tokens. The queries are those of the tokens in `spans`, which by default are all.
    """

    def __init__(self, ends: Indices, positions: Indices, kernel: str = "auto", spans: Spans | None = None) -> None:
        self.ends = on_host(ends)
        self.positions = on_host(positions)
        self.kernel = kernel
        self.spans = spans or [range(len(ends))]
        self.on_device: Tensor | None = None  # the ends and the positions, from the first call on
        self.masks: dict[tuple[int, int], _BlockMask] = {}  # by the block's first token and the window

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        size = block_size(query.device)
        blocks = [span[start : start + size] for span in self.spans for start in range(0, len(span), size)]
        attend = self._attend if self._keeps_masks(query) else partial(checkpoint, self._attend, use_reentrant=False)
        queries = query.split([len(block) for block in blocks], dim=1)
        outputs = [
            attend(block.start, block_query, key, value, scale, window)
            for block, block_query in zip(blocks, queries, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def _keeps_masks(self, query: Tensor) -> bool:
        return len(self.ends) <= block_size(query.device) * (KEPT_BLOCKS if query.is_cpu else 1)

    def _attend(self, start: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """Attend with the queries of the block that begins at token `start`."""
        block = self.masks.get((start, window)) or self._block_mask(start, query, key, window)
        if self._keeps_masks(query):
            self.masks[start, window] = block
        key = _select_tokens(key, block.keys)
        value = _select_tokens(value, block.keys)
        return masked_attention(query, key, value, block.mask, scale, self.kernel)

    def _block_mask(self, start: int, query: Tensor, key: Tensor, window: int) -> _BlockMask:
        stop = start + query.shape[1]
        keys = to_device(np.flatnonzero(self.ends[:stop] > start), query.device)
        queries = torch.arange(start, stop, device=query.device)
        mask = additive_mask(self._visible(queries, keys, window), query, key)
        # If the block sees every earlier token, a slice saves copying them.
        return _BlockMask(slice(stop) if len(keys) == stop else keys, mask)

    def _visible(self, queries: Tensor, keys: Tensor, window: int) -> Tensor:
        """Return a boolean [queries, keys] mask for the tokens with these indices."""
        if self.on_device is None:
            self.on_device = to_device(np.stack([self.ends, self.positions]), keys.device)
        ends, positions = self.on_device
        visible = (keys <= queries[:, None]) & (queries[:, None] < ends[keys])
        if window:
            visible &= positions[queries][:, None] - positions[keys] < window
        return visible


def _select_tokens(tensor: Tensor, tokens: Tensor | slice) -> Tensor:
    return tensor[:, tokens] if isinstance(tokens, slice) else tensor.index_select(1, tokens)
