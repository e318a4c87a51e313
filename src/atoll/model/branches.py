"""Tree attention for the flash kernels, which take no mask.

A branch is a run of tokens, each the child of the one before. Its keys are its ancestors and then its own, so causal
attention that is aligned at the bottom right is exact. Many branches go in one call, as sequences of varied length.
"""

from dataclasses import dataclass
from importlib import import_module
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from atoll.model import attention

MODULES = {
    "flash_attention_2": "flash_attn",
    "flash_attention_3": "flash_attn_interface",
    "flash_attention_4": "flash_attn.cute",
}
# Each branch gets its own copy of its ancestors' keys, so this bounds the memory of a call.
KEYS_IN_A_CALL = 2**17


@dataclass(frozen=True)
class _Call:
    queries: int
    keys: Tensor  # of every branch in turn
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


class BranchAttention:
    def __init__(self, ends: Tensor, positions: Tensor, kernel: str, spans: attention.Spans | None = None) -> None:
        self.kernel = kernel
        last, starts = ends.cpu().numpy(), np.flatnonzero(np.diff(positions.cpu().numpy()) != 1) + 1
        groups: list[list[tuple[int, np.ndarray]]] = []
        size = KEYS_IN_A_CALL
        for span in spans or [range(len(ends))]:
            cuts = {span.start, span.stop, *starts[(starts > span.start) & (starts < span.stop)].tolist()}
            if ends.device.type == "cpu":  # where a mask is needed after all
                cuts |= set(span[:: attention.BLOCK])
            for start, stop in pairwise(sorted(cuts)):
                keys = np.flatnonzero(last[:stop] >= stop)
                if size + len(keys) > KEYS_IN_A_CALL:
                    groups.append([])
                    size = 0
                groups[-1].append((stop - start, keys))
                size += len(keys)
        self.calls = [_call(group, ends.device) for group in groups]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        query, key, value = (each.transpose(0, 1) for each in (query, key, value))
        outputs = [
            checkpoint(self._attend, call, part, key, value, scale, window, use_reentrant=False)
            for call, part in zip(self.calls, query.split([call.queries for call in self.calls]), strict=True)
        ]
        return torch.cat(outputs).transpose(0, 1)

    def _attend(self, call: _Call, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """All are [tokens, heads, size]."""
        inputs = query.contiguous(), key.index_select(0, call.keys), value.index_select(0, call.keys)
        if self.kernel in MODULES:
            output = import_module(MODULES[self.kernel]).flash_attn_varlen_func(
                *inputs,
                cu_seqlens_q=call.query_starts,
                cu_seqlens_k=call.key_starts,
                max_seqlen_q=call.most_queries,
                max_seqlen_k=call.most_keys,
                softmax_scale=scale,
                causal=True,
                **({"window_size": (window - 1, 0)} if window else {}),
            )
            return output[0] if isinstance(output, tuple) else output
        if query.device.type == "cpu":
            return _on_cpu(*inputs, call.query_starts, call.key_starts, scale, window)
        # SDPA's flash kernel. Its public entries either take no window or may pick another backend.
        return torch.ops.aten._flash_attention_forward(
            *inputs,
            call.query_starts,
            call.key_starts,
            call.most_queries,
            call.most_keys,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window - 1,
            window_size_right=0,
        )[0]


def _call(branches: list[tuple[int, np.ndarray]], device: torch.device) -> _Call:
    queries, keys = [count for count, _ in branches], [len(each) for _, each in branches]
    starts = torch.tensor([[0, *accumulate(queries)], [0, *accumulate(keys)]], dtype=torch.int32)
    index = torch.from_numpy(np.concatenate([each for _, each in branches])).to(device)
    return _Call(sum(queries), index, starts[0].to(device), starts[1].to(device), max(queries), max(keys))


def _on_cpu(
    query: Tensor, key: Tensor, value: Tensor, query_starts: Tensor, key_starts: Tensor, scale: float, window: int
) -> Tensor:
    """The CPU's flash kernel takes one sequence, and aligns at the top left unless it is given a mask."""
    outputs = []
    queries, keys = query_starts.diff().tolist(), key_starts.diff().tolist()
    for branch in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        count, seen = len(branch[0]), len(branch[1])
        behind = torch.arange(seen - count, seen)[:, None] - torch.arange(seen)
        mask = torch.where((behind >= 0) & (behind < (window or seen)), 0.0, -torch.inf).to(query.dtype)
        heads = (each.transpose(0, 1)[None] for each in branch)
        output = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*heads, attn_mask=mask, scale=scale)[0]
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)
