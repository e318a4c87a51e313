"""Qwen3.5's linear attention, a Gated DeltaNet (Yang et al. 2024), over a tree of tokens.

Such a layer looks back in two ways. A short convolution reads the last few tokens, and a recurrent state sums up all
of them. So each branch is given its last few ancestors for the convolution, and starts from the state in which its
parent ended. The gradient flows back through both. The sequences `a b c d` and `a b e f` become:

    the convolution's row    0 0 0 a b c d 0 a b e f      for a convolution of width 4
    the first kernel call    a b                          from a state of zero
    the second               c d, e f                     two rows, each from the state after `b`

The kernels are those that transformers chooses, which on a GPU are flash-linear-attention's if it is installed.
"""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from atoll.model.attention import Attend

LAYER_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
# A segment has at most this many tokens, since the backward pass of transformers' own kernel is quadratic in them.
SEGMENT = 4096
CPU_SEGMENT = 256
# Segments of up to this many tokens share a call, however their lengths differ.
SHORT_SEGMENT = 16
CHUNK = 64  # transformers' own kernel pads each row to a multiple of its chunk, which by default is this long
NO_PARENT = -1


class _Segment(NamedTuple):
    """A stretch of tokens in which each is the only child of the one before."""

    tokens: range
    parent: int  # the index of the token before its first, or `NO_PARENT`


class HybridAttention:
    """An `Attend` for a hybrid's attention layers, which also computes its linear-attention layers over the same tree.

    `ends` and `positions` describe the tree, as in attention.py. `config` is that of the language model.
    """

    def __init__(self, attend: Attend, ends: Tensor, positions: Tensor, config: Any) -> None:
        self.attend = attend
        parents = _find_parents(positions.tolist())
        self.calls = _plan_calls(parents, CPU_SEGMENT if ends.is_cpu else SEGMENT)
        conv_row, place_in_conv_row = _lay_out_conv_row(parents, config.linear_conv_kernel_dim)
        tables = [_pad_segments(call) for call in self.calls]
        self.shapes = [table.shape for table in tables]
        # A slot is one place in the rows of a call. The slots of all calls are numbered together.
        token_of_slot = np.concatenate([table.ravel() for table in tables])
        (filled_slots,) = np.nonzero(token_of_slot >= 0)
        on_device = partial(torch.as_tensor, device=ends.device)
        # The layer puts a row of zeros before its tokens, so that -1, which means no token, becomes that row's index.
        self.conv_inputs = on_device(conv_row + 1)
        self.gate_inputs = on_device(token_of_slot + 1)
        self.conv_outputs = on_device(place_in_conv_row[token_of_slot])
        self.slot_of_token = on_device(filled_slots[token_of_slot[filled_slots].argsort()])

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        return self.attend(layer, query, key, value, scale, window)

    def linear(self, layer: Any, hidden: Tensor) -> Tensor:
        """Compute one linear-attention layer. Its input and its output are [tokens, width]."""
        kernels = import_module(type(layer).__module__)
        conv_row = _select_or_zero(layer.in_proj_qkv(hidden), self.conv_inputs)
        weight = layer.conv1d.weight[:, 0]
        convolved = kernels.causal_conv1d_fn(conv_row.T[None], weight, layer.conv1d.bias, activation=layer.activation)
        features = convolved[0].T.index_select(0, self.conv_outputs)

        # Both gates are zero on padding, which then neither decays the state nor writes to it.
        time_step = functional.softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
        log_decay = _select_or_zero(-layer.A_log.float().exp() * time_step, self.gate_inputs)
        write_strength = _select_or_zero(layer.in_proj_b(hidden).sigmoid(), self.gate_inputs)

        output = self._delta_rule(layer, kernels.torch_chunk_gated_delta_rule, features, log_decay, write_strength)
        output = output.index_select(0, self.slot_of_token).view(-1, layer.head_v_dim)
        output_gate = layer.in_proj_z(hidden).view_as(output)
        return layer.out_proj(layer.norm(output, output_gate).view(len(hidden), -1))

    def _delta_rule(
        self, layer: Any, kernel: Callable[..., Any], features: Tensor, log_decay: Tensor, write_strength: Tensor
    ) -> Tensor:
        """Run the recurrence from the roots to the leaves. The inputs and the result have a row for each slot."""
        # One split has a linear backward pass. A slice for each call would fill a whole gradient with zeros each time.
        sizes = [rows * length for rows, length in self.shapes]
        inputs_by_call = zip(features.split(sizes), log_decay.split(sizes), write_strength.split(sizes), strict=True)
        state_after: dict[int, Tensor] = {}  # by the last token of a segment
        outputs = []
        for call, shape, inputs in zip(self.calls, self.shapes, inputs_by_call, strict=True):
            call_features, g, beta = (tensor.unflatten(0, shape) for tensor in inputs)
            query, key, value = call_features.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
            are_roots = call[0].parent == NO_PARENT
            options = {"chunk_size": _even_chunk(shape[1])} if features.is_cpu else {}
            output, states = kernel(
                query.unflatten(-1, (-1, layer.head_k_dim)),
                key.unflatten(-1, (-1, layer.head_k_dim)),
                value.unflatten(-1, (-1, layer.head_v_dim)),
                g=g,
                beta=beta,
                initial_state=None if are_roots else torch.stack([state_after[segment.parent] for segment in call]),
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
                **options,
            )
            state_after.update(zip((segment.tokens[-1] for segment in call), states.unbind(), strict=True))
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs)


def attach(body: nn.Module) -> bool:
    """Make the body's linear-attention layers obey a `HybridAttention`. Return False if it has none that can.

    In a pass that is given no `HybridAttention`, such as a sampler's, they run their own code with their own cache.
    """
    layers = [module for module in body.modules() if type(module).__name__ in LAYER_CLASSES]
    for layer in layers:
        layer.forward = partial(_forward, layer, layer.forward)
    return bool(layers)


def _forward(
    layer: nn.Module, own_forward: Callable[..., Tensor], hidden_states: Tensor, *arguments: Any, **options: Any
) -> Tensor:
    attend = options.get("attend")
    if isinstance(attend, HybridAttention):
        return attend.linear(layer, hidden_states[0])[None]
    return own_forward(hidden_states, *arguments, **options)


def _even_chunk(length: int) -> int:
    """Return the chunk size that cuts a row into as many chunks as `CHUNK` would, with the least padding."""
    return math.ceil(length / math.ceil(length / CHUNK))


def _select_or_zero(rows: Tensor, indices: Tensor) -> Tensor:
    """Select from `rows`, which are counted from 1. Index 0 gives a row of zeros."""
    return functional.pad(rows, (0, 0, 1, 0)).index_select(0, indices)


def _find_parents(positions: list[int]) -> np.ndarray:
    """Return each token's parent. In depth-first order, that is the latest token whose depth is one less."""
    latest_at_depth = {-1: NO_PARENT}
    parents = []
    for token, depth in enumerate(positions):
        parents.append(latest_at_depth[depth - 1])
        latest_at_depth[depth] = token
    return np.array(parents)


def _branch_starts(parents: np.ndarray) -> list[int]:
    """Return the first token, and every other that is not the child of the one before it."""
    previous = np.arange(len(parents)) - 1
    return np.flatnonzero((parents != previous) | (parents == NO_PARENT)).tolist()


def _lay_out_conv_row(parents: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens of the convolution's row, with -1 for a zero, and each token's own place in that row."""
    row: list[int] = []
    places: list[int] = []
    for start, stop in pairwise([*_branch_starts(parents), len(parents)]):
        ancestors = []
        token = start
        for _ in range(width - 1):
            token = NO_PARENT if token == NO_PARENT else int(parents[token])
            ancestors.append(token)
        row += reversed(ancestors)
        places += range(len(row), len(row) + stop - start)
        row += range(start, stop)
    return np.array(row), np.array(places)


def _plan_calls(parents: np.ndarray, longest: int) -> list[list[_Segment]]:
    """Cut the tree into segments, and group them into kernel calls. A segment comes in a later call than its parent."""
    starts = _branch_starts(parents)
    # A kernel gives only its final state, so a segment must end wherever a branch leaves it.
    cuts = {*starts, *(parents[starts] + 1).tolist(), len(parents)}
    depth_of = {NO_PARENT: 0}  # for the last token of each segment, the number of segments from a root to it
    calls: dict[tuple[int, int], list[_Segment]] = {}
    for start, stop in pairwise(sorted(cuts)):
        for first in range(start, stop, longest):
            segment = _Segment(range(first, min(first + longest, stop)), int(parents[first]))
            depth = depth_of[segment.parent] + 1
            depth_of[segment.tokens[-1]] = depth
            # Long segments share a call only if they are within a factor of two, which limits the padding.
            size_class = (max(len(segment.tokens), SHORT_SEGMENT) - 1).bit_length()
            calls.setdefault((depth, size_class), []).append(segment)
    return [calls[key] for key in sorted(calls)]


def _pad_segments(call: list[_Segment]) -> np.ndarray:
    """Return the call's tokens as [segments, length], padded on the right with -1."""
    table = np.full((len(call), max(len(segment.tokens) for segment in call)), -1)
    for row, segment in zip(table, call, strict=True):
        row[: len(segment.tokens)] = segment.tokens
    return table
