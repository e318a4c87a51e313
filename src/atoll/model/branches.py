"""Tree attention for the flash kernels, which take no mask.

A branch is a stretch of tokens in which each is the child of the one before. Its keys are those of its ancestors and
then its own, so causal attention that is aligned at the bottom right is exact. Many branches go into one kernel call,
as sequences of different lengths.
"""

from dataclasses import dataclass
from importlib import import_module
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from atoll.model import attention
from atoll.model.transfers import Indices, on_host, to_device

KERNEL_MODULES = {
    "flash_attention_2": "flash_attn",
    "flash_attention_3": "flash_attn_interface",
    "flash_attention_4": "flash_attn.cute",
}
# Each branch gets its own copy of its ancestors' keys, so this limit bounds the memory of a call.
KEYS_IN_A_CALL = 2**17


class _Branch(NamedTuple):
    query_count: int
    keys: np.ndarray  # the indices of its ancestors, and then of its own tokens


@dataclass(frozen=True)
class _Call:
    """The branches that go into one kernel call."""

    query_count: int
    keys: Tensor  # the key indices of all branches, concatenated
    query_starts: Tensor  # [branches + 1]: flash attention's `cu_seqlens_q`
    key_starts: Tensor  # [branches + 1]: its `cu_seqlens_k`
    max_queries: int  # in one branch
    max_keys: int


class BranchAttention:
    """An `Attend` with the same arguments and results as `TreeAttention`."""

    def __init__(self, ends: Indices, positions: Indices, kernel: str, spans: attention.Spans | None = None) -> None:
        self.ends = on_host(ends)
        self.positions = on_host(positions)
        self.kernel = kernel
        self.spans = spans or [range(len(ends))]
        self.calls: list[_Call] = []  # the first layer plans them, for its device

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        if not self.calls:
            branches = _find_branches(self.ends, self.positions, self.spans, query.device)
            self.calls = [_make_call(batch, query.device) for batch in _batch_branches(branches)]
        query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
        queries = query.split([call.query_count for call in self.calls])
        outputs = [
            checkpoint(self._attend, call, call_query, key, value, scale, window, use_reentrant=False)
            for call, call_query in zip(self.calls, queries, strict=True)
        ]
        return torch.cat(outputs).transpose(0, 1)

    def _attend(self, call: _Call, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """Make one kernel call. All tensors are [tokens, heads, head size]."""
        inputs = (query.contiguous(), key.index_select(0, call.keys), value.index_select(0, call.keys))
        if self.kernel in KERNEL_MODULES:
            window_option = {"window_size": (window - 1, 0)} if window else {}
            output = import_module(KERNEL_MODULES[self.kernel]).flash_attn_varlen_func(
                *inputs,
                cu_seqlens_q=call.query_starts,
                cu_seqlens_k=call.key_starts,
                max_seqlen_q=call.max_queries,
                max_seqlen_k=call.max_keys,
                softmax_scale=scale,
                causal=True,
                **window_option,
            )
            return output[0] if isinstance(output, tuple) else output
        if query.device.type == "cpu":
            return _attend_on_cpu(*inputs, call.query_starts, call.key_starts, scale, window)
        # This is SDPA's flash kernel. Its public entry points either take no window or may pick another backend.
        return torch.ops.aten._flash_attention_forward(
            *inputs,
            call.query_starts,
            call.key_starts,
            call.max_queries,
            call.max_keys,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window - 1,
            window_size_right=0,
        )[0]


def _find_branches(
    ends: np.ndarray, positions: np.ndarray, spans: attention.Spans, device: torch.device
) -> list[_Branch]:
    starts = np.flatnonzero(np.diff(positions) != 1) + 1
    branches = []
    for span in spans:
        starts_inside = starts[(starts > span.start) & (starts < span.stop)]
        cuts = {span.start, span.stop, *starts_inside.tolist()}
        if device.type == "cpu":
            cuts |= set(span[:: attention.BLOCK])  # the CPU's kernel does need a mask, which must stay small
        for start, stop in pairwise(sorted(cuts)):
            branches.append(_Branch(stop - start, np.flatnonzero(ends[:stop] >= stop)))
    return branches


def _batch_branches(branches: list[_Branch]) -> list[list[_Branch]]:
    batches: list[list[_Branch]] = []
    key_count = 0
    for branch in branches:
        if not batches or key_count + len(branch.keys) > KEYS_IN_A_CALL:
            batches.append([])
            key_count = 0
        batches[-1].append(branch)
        key_count += len(branch.keys)
    return batches


def _make_call(branches: list[_Branch], device: torch.device) -> _Call:
    query_counts = [branch.query_count for branch in branches]
    key_counts = [len(branch.keys) for branch in branches]
    return _Call(
        query_count=sum(query_counts),
        keys=to_device(np.concatenate([branch.keys for branch in branches]), device),
        query_starts=to_device([0, *accumulate(query_counts)], device, torch.int32),
        key_starts=to_device([0, *accumulate(key_counts)], device, torch.int32),
        max_queries=max(query_counts),
        max_keys=max(key_counts),
    )


def _attend_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, query_starts: Tensor, key_starts: Tensor, scale: float, window: int
) -> Tensor:
    """The CPU's flash kernel takes one sequence at a time, and aligns it at the top left unless it is given a mask."""
    query_counts = query_starts.diff().tolist()
    key_counts = key_starts.diff().tolist()
    outputs = []
    for branch in zip(query.split(query_counts), key.split(key_counts), value.split(key_counts), strict=True):
        query_count, key_count = len(branch[0]), len(branch[1])
        distance = torch.arange(key_count - query_count, key_count)[:, None] - torch.arange(key_count)
        visible = (distance >= 0) & (distance < (window or key_count))
        mask = torch.where(visible, 0.0, -torch.inf).to(query.dtype)
        inputs = (tensor.transpose(0, 1)[None] for tensor in branch)  # [1, heads, tokens, head size]
        output = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, attn_mask=mask, scale=scale)[0]
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)
