"""Attention over a tree in one fused kernel, which PyTorch's FlexAttention (Dong et al. 2024) generates.

The kernel cuts the queries and the keys into blocks of 128. It skips a pair of blocks in which no query sees a key, and
evaluates the mask only in a pair in which some do and some do not. We find those pairs on the host, from the least and
the greatest values in each block, so no mask over pairs of tokens is ever made.

The number of blocks is a variable of the compiled code, so a tree of a new size compiles nothing.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from atoll.core.errors import RunError
from atoll.model.attention import Spans
from atoll.model.transfers import Indices, on_host, to_device

BLOCK = 128
MIN_BLOCKS = 2  # PyTorch would compile again for a dimension of size 1
# The kernel is compiled for each shape of heads, with and without each gradient. PyTorch's own limit is 8.
MAX_COMPILATIONS = 256


class _BlockLists(NamedTuple):
    """For each block of one side, the blocks of the other side that it meets."""

    partial_counts: Tensor  # [blocks]
    partial: Tensor  # [blocks, blocks of the other side]; each row starts with those that need the mask
    full_counts: Tensor
    full: Tensor  # likewise, for those in which every query sees every key


class _TreeMask(NamedTuple):
    """The first four tensors are [blocks, BLOCK]."""

    tokens: Tensor  # each query's index among the keys
    too_old: Tensor  # for each query, the last position that is outside its window
    ends: Tensor  # of each key
    positions: Tensor  # of each key
    by_query: _BlockLists
    by_key: _BlockLists  # for the backward pass


class FlexAttention:
    """An `Attend` with the same arguments and results as `TreeAttention`."""

    def __init__(self, ends: Indices, positions: Indices, spans: Spans | None = None) -> None:
        self.ends = on_host(ends)
        self.positions = on_host(positions)
        self.tokens = np.concatenate([np.arange(span.start, span.stop) for span in spans or [range(len(ends))]])
        self.masks: dict[int, _TreeMask] = {}  # by window

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        if window not in self.masks:
            self.masks[window] = self._make_mask(window, query.device)
        inputs = [_variable_size(_padded(tensor)) for tensor in (query, key, value)]
        with torch._dynamo.config.patch(recompile_limit=MAX_COMPILATIONS):
            output = _compiled()(*inputs, self.masks[window], scale)
        return output[: query.shape[1]].transpose(0, 1)

    def _make_mask(self, window: int, device: torch.device) -> _TreeMask:
        # A padding query repeats the last one, so that it sees something. No query sees a padding key.
        tokens = np.pad(self.tokens, (0, _padding(len(self.tokens))), mode="edge").reshape(-1, BLOCK)
        too_old = self.positions[tokens] - (window or len(self.ends))
        key_padding = (0, _padding(len(self.ends)))
        ends = np.pad(self.ends, key_padding).reshape(-1, BLOCK)
        positions = np.pad(self.positions, key_padding).reshape(-1, BLOCK)

        # These are [query blocks, key blocks]. `meets` may hold a pair too many, which the mask then empties.
        first_key = np.arange(len(ends)) * BLOCK
        first_query = tokens.min(1, keepdims=True)
        last_query = tokens.max(1, keepdims=True)
        meets = (first_key <= last_query) & (first_query < ends.max(1))
        meets &= positions.max(1) > too_old.min(1, keepdims=True)
        full = (first_key + BLOCK - 1 <= first_query) & (last_query < ends.min(1))
        full &= positions.min(1) > too_old.max(1, keepdims=True)
        partial = meets & ~full

        return _TreeMask(
            tokens=_variable_size(_send(tokens, device)),
            too_old=_variable_size(_send(too_old, device)),
            ends=_variable_size(_send(ends, device)),
            positions=_variable_size(_send(positions, device)),
            by_query=_BlockLists(*_list_blocks(partial, device), *_list_blocks(full, device)),
            by_key=_BlockLists(*_list_blocks(partial.T, device), *_list_blocks(full.T, device)),
        )


def _padding(length: int) -> int:
    return max(MIN_BLOCKS, math.ceil(length / BLOCK)) * BLOCK - length


def _padded(tensor: Tensor) -> Tensor:
    """Turn [heads, tokens, head size] into [padded tokens, heads, head size].

    The result is always a new contiguous tensor, since the kernel would be compiled again for another layout.
    """
    heads, length, size = tensor.shape
    return torch.cat([tensor.transpose(0, 1), tensor.new_zeros(_padding(length), heads, size)])


def _send(values: np.ndarray, device: torch.device) -> Tensor:
    return to_device(np.ascontiguousarray(values, dtype=np.int32), device)


def _list_blocks(chosen: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the number of true entries in each row, and each row's columns with those entries first."""
    counts = _send(chosen.sum(1), device)
    columns = _send(np.argsort(~chosen, axis=1, kind="stable"), device)
    return _variable_size(counts), _variable_size(columns, dimensions=2)


def _variable_size(tensor: Tensor, dimensions: int = 1) -> Tensor:
    """Tell the compiler that the sizes of the tensor's first dimensions change between calls."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(range(dimensions)))
    return tensor


@cache
def _compiled() -> Callable[..., Tensor]:
    # With `fullgraph`, code that does not compile, or that reaches the limit of compilations, raises an error.
    return torch.compile(_attend_if_compiled, dynamic=False, fullgraph=True)


def _attend_if_compiled(query: Tensor, key: Tensor, value: Tensor, mask: _TreeMask, scale: float) -> Tensor:
    if not torch.compiler.is_compiling():
        raise RunError("torch.compile is turned off, and without it FlexAttention takes quadratic memory")
    return _attend(query, key, value, mask, scale)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: _TreeMask, scale: float) -> Tensor:
    """Attend with tensors from `_padded`. Return [padded queries, heads, head size]."""
    tokens, too_old, ends, positions = (tensor.flatten() for tensor in mask[:4])
    # From these views the compiler learns that every block is whole, and leaves out its checks of bounds.
    query = query.view(1, len(tokens), *query.shape[1:]).transpose(1, 2)
    key = key.view(1, len(ends), *key.shape[1:]).transpose(1, 2)
    value = value.view(1, len(ends), *value.shape[1:]).transpose(1, 2)

    def visible(row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        token = tokens[i]
        return (j <= token) & (token < ends[j]) & (positions[j] > too_old[i])

    by_query = _BlockLists(*(tensor[None, None] for tensor in mask.by_query))
    by_key = _BlockLists(*(tensor[None, None] for tensor in mask.by_key))
    lengths = (query.shape[2], key.shape[2])
    block_mask = BlockMask(lengths, *by_query, *by_key, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=visible)
    output = flex_attention(query, key, value, block_mask=block_mask, scale=scale, enable_gqa=True)
    return output.squeeze(0).transpose(0, 1)
