"""Qwen3.5's linear attention, a Gated DeltaNet (Yang et al. 2024), over a tree of tokens.

Such a layer looks back in two ways. A short convolution reads the last few tokens, and a recurrent state sums up all
of them. So each branch is given its last few ancestors for the convolution, and starts from the state in which its
parent ended. The gradient flows back through both. The sequences `a b c d` and `a b e f` become:

    the convolution's row    0 0 0 a b c d 0 a b e f      for a convolution of width 4
    the first kernel call    a b                          from a state of zero
    the second               c d, e f                     two rows, each from the state after `b`

On a GPU, flash-linear-attention's kernel is used if it is installed. It takes segments of any lengths in one row, so
there is one call for each level of the tree. transformers' own kernel takes padded rows of similar lengths.
"""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from atoll.model.attention import Attend
from atoll.model.transfers import Indices, on_host, to_device

LAYER_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
# For transformers' own kernel, a segment has at most this many tokens, since its backward pass is quadratic in them.
SEGMENT = 4096
CPU_SEGMENT = 256
# Segments of up to this many tokens share a call, however their lengths differ.
SHORT_SEGMENT = 16
CHUNK = 64  # both kernels cut each segment into chunks, which by default are this long
NO_PARENT = -1


class _Segment(NamedTuple):
    """A stretch of tokens in which each is the only child of the one before."""

    tokens: range
    parent: int  # the index of the token before its first, or `NO_PARENT`


class _Call(NamedTuple):
    """One call of the kernel."""

    segments: list[_Segment]
    tokens: np.ndarray  # [rows, length], with -1 for padding
    options: dict[str, Any]


class _Plan:
    """The kernel calls and the indices for one tree, on the device of `hidden`. All layers share them."""

    def __init__(self, positions: np.ndarray, conv_width: int, hidden: Tensor, uses_fla: bool) -> None:
        device = hidden.device
        parents = _find_parents(positions.tolist())
        self.fla = fla_kernel() if uses_fla and not hidden.is_cpu else None
        if self.fla:
            self.calls = [_joined_call(level, device) for level in _cut_into_levels(parents, len(parents))]
        else:
            levels = _cut_into_levels(parents, CPU_SEGMENT if hidden.is_cpu else SEGMENT)
            self.calls = [_padded_call(group, hidden.is_cpu) for level in levels for group in _group_by_length(level)]
        conv_row, place_in_conv_row = _lay_out_conv_row(parents, conv_width)
        # A slot is one place in the rows of a call. The slots of all calls are numbered together.
        token_of_slot = np.concatenate([call.tokens.ravel() for call in self.calls])
        (filled_slots,) = np.nonzero(token_of_slot >= 0)
        # The layer puts a row of zeros before its tokens, so that -1, which means no token, becomes that row's index.
        self.conv_inputs = to_device(conv_row + 1, device)
        self.gate_inputs = to_device(token_of_slot + 1, device)
        self.conv_outputs = to_device(place_in_conv_row[token_of_slot], device)
        self.slot_of_token = to_device(filled_slots[token_of_slot[filled_slots].argsort()], device)


class HybridAttention:
    """An `Attend` for a hybrid's attention layers, which also computes its linear-attention layers over the same tree.

    `ends` and `positions` describe the tree, as in attention.py. `config` is that of the language model.
    Without `uses_fla`, it takes transformers' own kernel even where flash-linear-attention is installed.
    """

    def __init__(self, attend: Attend, ends: Indices, positions: Indices, config: Any, uses_fla: bool = True) -> None:
        self.attend = attend
        self.uses_fla = uses_fla
        self.positions = on_host(positions)
        self.conv_width = config.linear_conv_kernel_dim
        self.plan: _Plan | None = None  # the first layer makes it

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        return self.attend(layer, query, key, value, scale, window)

    def linear(self, layer: Any, hidden: Tensor) -> Tensor:
        """Compute one linear-attention layer. Its input and its output are [tokens, width]."""
        if self.plan is None:
            self.plan = _Plan(self.positions, self.conv_width, hidden, self.uses_fla)
        plan = self.plan
        kernels = import_module(type(layer).__module__)
        conv_row = _select_or_zero(layer.in_proj_qkv(hidden), plan.conv_inputs)
        weight = layer.conv1d.weight[:, 0]
        convolved = kernels.causal_conv1d_fn(conv_row.T[None], weight, layer.conv1d.bias, activation=layer.activation)
        features = convolved[0].T.index_select(0, plan.conv_outputs)

        # Both gates are zero on padding, which then neither decays the state nor writes to it.
        time_step = functional.softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
        log_decay = _select_or_zero(-layer.A_log.float().exp() * time_step, plan.gate_inputs)
        write_strength = _select_or_zero(layer.in_proj_b(hidden).sigmoid(), plan.gate_inputs)

        # transformers wraps its own kernel in a function that calls flash-linear-attention's if it can.
        kernel = plan.fla or inspect.unwrap(kernels.torch_chunk_gated_delta_rule)
        output = self._delta_rule(layer, kernel, features, log_decay, write_strength)
        output = output.index_select(0, plan.slot_of_token).view(-1, layer.head_v_dim)
        output_gate = layer.in_proj_z(hidden).view_as(output)
        return layer.out_proj(layer.norm(output, output_gate).view(len(hidden), -1))

    def _delta_rule(
        self, layer: Any, kernel: Callable[..., Any], features: Tensor, log_decay: Tensor, write_strength: Tensor
    ) -> Tensor:
        """Run the recurrence from the roots to the leaves. The inputs and the result have a row for each slot."""
        assert self.plan
        calls = self.plan.calls
        # One split has a linear backward pass. A slice for each call would fill a whole gradient with zeros each time.
        sizes = [call.tokens.size for call in calls]
        inputs_by_call = zip(features.split(sizes), log_decay.split(sizes), write_strength.split(sizes), strict=True)
        # Roots start from zeros and not from None, for which flash-linear-attention would tune a second set of kernels.
        empty = log_decay.new_zeros(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
        state_after = {NO_PARENT: empty}  # by the last token of a segment
        outputs = []
        for call, inputs in zip(calls, inputs_by_call, strict=True):
            call_features, g, beta = (tensor.unflatten(0, call.tokens.shape) for tensor in inputs)
            output, states = kernel(
                *_split_heads(layer, call_features),
                g=g,
                beta=beta,
                initial_state=torch.stack([state_after[segment.parent] for segment in call.segments]),
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
                **call.options,
            )
            state_after.update(zip((segment.tokens[-1] for segment in call.segments), states.unbind(), strict=True))
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs)


@cache
def fla_kernel() -> Callable[..., Any] | None:
    """Return flash-linear-attention's kernel, or None if that package is not installed."""
    try:
        return import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    except ImportError:
        return None


def _split_heads(layer: Any, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values, each as [rows, length, value heads, head size]."""
    query, key, value = features.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    query = query.unflatten(-1, (-1, layer.head_k_dim))
    key = key.unflatten(-1, (-1, layer.head_k_dim))
    repeats = layer.num_v_heads // layer.num_k_heads
    if repeats > 1:  # in transformers 5.17, the kernel does not do this itself
        query = query.repeat_interleave(repeats, dim=2)
        key = key.repeat_interleave(repeats, dim=2)
    return query, key, value.unflatten(-1, (-1, layer.head_v_dim))


def find_layers(body: nn.Module) -> list[nn.Module]:
    return [module for module in body.modules() if type(module).__name__ in LAYER_CLASSES]


def attach(body: nn.Module) -> bool:
    """Make the body's linear-attention layers obey a `HybridAttention`. Return False if it has none that can.

    In a pass that is given no `HybridAttention`, such as a sampler's, they run their own code with their own cache.
    """
    layers = find_layers(body)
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


def _cut_into_levels(parents: np.ndarray, longest: int) -> list[list[_Segment]]:
    """Cut the tree into segments. The first level has the roots, and each other has the children of the one before."""
    starts = _branch_starts(parents)
    # A kernel gives only its final state, so a segment must end wherever a branch leaves it.
    cuts = {*starts, *(parents[starts] + 1).tolist(), len(parents)}
    depth_of = {NO_PARENT: 0}  # for the last token of each segment, the number of segments from a root to it
    levels: dict[int, list[_Segment]] = {}
    for start, stop in pairwise(sorted(cuts)):
        for first in range(start, stop, longest):
            segment = _Segment(range(first, min(first + longest, stop)), int(parents[first]))
            depth = depth_of[segment.parent] + 1
            depth_of[segment.tokens[-1]] = depth
            levels.setdefault(depth, []).append(segment)
    return [levels[depth] for depth in sorted(levels)]


def _group_by_length(segments: list[_Segment]) -> list[list[_Segment]]:
    """Long segments share a group only if they are within a factor of two, which limits the padding."""
    groups: dict[int, list[_Segment]] = {}
    for segment in segments:
        size_class = (max(len(segment.tokens), SHORT_SEGMENT) - 1).bit_length()
        groups.setdefault(size_class, []).append(segment)
    return [groups[size_class] for size_class in sorted(groups)]


def _padded_call(segments: list[_Segment], on_cpu: bool) -> _Call:
    """Return a call of transformers' own kernel, with a row for each segment, padded on the right."""
    length = max(len(segment.tokens) for segment in segments)
    table = np.full((len(segments), length), -1)
    for row, segment in zip(table, segments, strict=True):
        row[: len(segment.tokens)] = segment.tokens
    return _Call(segments, table, {"chunk_size": _even_chunk(length)} if on_cpu else {})


def _joined_call(segments: list[_Segment], device: torch.device) -> _Call:
    """Return a call of flash-linear-attention's kernel, with all segments in one row.

    Separate rows would be slower, since it tunes itself again for each new number of rows.
    """
    lengths = [len(segment.tokens) for segment in segments]
    starts = [0, *accumulate(lengths)]
    # The kernel could list the chunks by itself, but would wait for the device to do so.
    chunks = [(number, chunk) for number, length in enumerate(lengths) for chunk in range(math.ceil(length / CHUNK))]
    options = {
        "cu_seqlens": to_device(starts, device),
        "cu_seqlens_cpu": torch.tensor(starts),
        "chunk_indices": to_device(chunks, device),
    }
    tokens = np.concatenate([np.arange(segment.tokens.start, segment.tokens.stop) for segment in segments])
    return _Call(segments, tokens[None], options)
