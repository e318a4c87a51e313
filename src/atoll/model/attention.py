"""Attention over a tree of tokens, inside an unchanged transformers model.

The model sees one flat row of tokens with explicit positions. Which token sees which is up to an `Attend` that the
caller passes along: the learner's is `TreeAttention`, the sampler's reads its cache.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

NAME = "atoll_tree"
BLOCK = 512


class Attend(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """All are [heads, tokens, size]. A token sees at most `window` positions, unless that is 0."""


def _dispatch(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    if any(options.get(feature) is not None for feature in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("attention with a cap, sinks or a bias")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    output = options["attend"](module.layer_idx, query[0], key[0], value[0], scale, options.get("sliding_window") or 0)
    return output.transpose(0, 1)[None], None


AttentionInterface.register(NAME, _dispatch)


def bias(visible: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """A [queries, keys] table of who sees whom, in the form that `attend` takes."""
    additive = torch.zeros(visible.shape, dtype=query.dtype, device=query.device).masked_fill_(~visible, -torch.inf)
    return additive.repeat(len(query) // len(key), 1)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    # Heads that share their keys are stacked as extra queries, so no key is copied and every kernel takes it.
    stacked = query.reshape(1, len(key), -1, query.shape[-1])
    output = functional.scaled_dot_product_attention(stacked, key[None], value[None], attn_mask=mask, scale=scale)
    return output.reshape(len(query), query.shape[1], -1)


class TreeAttention:
    """Tokens in depth-first order: token `j` is an ancestor of `i` exactly when `j <= i < ends[j]`.

    A large tree goes block by block, each against its ancestors alone. Its masks are made again in the backward pass,
    so memory stays linear in the tree.
    """

    def __init__(self, ends: Tensor, positions: Tensor) -> None:
        self.ends, self.positions = ends, positions
        self.index = torch.arange(len(ends), device=ends.device)
        self.masks: dict[int, Tensor] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        if len(self.ends) <= BLOCK:
            if window not in self.masks:
                self.masks[window] = bias(self._visible(self.index, self.index, window), query, key)
            return attend(query, key, value, self.masks[window], scale)
        blocks = [
            checkpoint(self._block, n * BLOCK, part, key, value, scale, window, use_reentrant=False)
            for n, part in enumerate(query.split(BLOCK, dim=1))
        ]
        return torch.cat(blocks, dim=1)

    def _block(self, start: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        stop = start + query.shape[1]
        keys = (self.ends[:stop] > start).nonzero()[:, 0]
        mask = bias(self._visible(self.index[start:stop], keys, window), query, key)
        return attend(query, key.index_select(1, keys), value.index_select(1, keys), mask, scale)

    def _visible(self, queries: Tensor, keys: Tensor, window: int) -> Tensor:
        visible = (keys <= queries[:, None]) & (queries[:, None] < self.ends[keys])
        if window:
            visible &= self.positions[queries][:, None] - self.positions[keys] < window
        return visible
