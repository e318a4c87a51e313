"""Forward passes on a GPU, in which the host's work for a token does not grow with its context.

A sequence that computes one token attends through the slot table, with one kernel for all such sequences. If the whole
pass is like that, its shapes and addresses are fixed too, so that a CUDA graph can replay it.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from atoll.model.attention import Attend
from atoll.model.network import Network
from atoll.model.routing import Routers
from atoll.model.transfers import to_device
from atoll.sample.graphs import Graphs
from atoll.sample.kv_cache import CachedAttention, KVCache, Span
from atoll.sample.mixers import Mixers, Segment
from atoll.sample.paged import CheckedKernel, triton_kernel
from atoll.sample.sequence import Sequence
from atoll.sample.slot_table import SlotTable

KERNELS = {"cuda": triton_kernel}  # by the type of device; any other uses `CachedAttention` alone
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)  # each has its own graph


class _Tokens(NamedTuple):
    """The tokens that attend through the table. Each tensor is [tokens]."""

    rows: Tensor  # in the table
    positions: Tensor
    slots: Tensor


class PagedPasses:
    """Runs a decoder's passes. `routers` are for a mixture whose experts are cached, and `mixers` for a hybrid."""

    def __init__(self, network: Network, cache: KVCache, routers: Routers | None, mixers: Mixers | None) -> None:
        self.routers = routers
        self.mixers = mixers
        self.network = network
        self.cache = cache
        self.table = SlotTable(network.device)
        self.kernel = CheckedKernel(KERNELS[network.device.type])
        self.graphs = Graphs()
        self._experts_wait = _experts_wait(network)
        # For each size of batch: the ids, the fields of `_Tokens`, and the slots of a hybrid's old and new states.
        self._inputs: dict[int, Tensor] = {}
        self._weights: list[Tensor] = []
        self._addresses: list[int] = []  # of all that the graphs use, apart from their inputs

    def can_replay(self, spans: list[Span], segments: list[Segment]) -> bool:
        """Return whether `hidden` can compute these spans. Only a hybrid has `segments`."""
        if self._experts_wait or len(spans) > BATCH_SIZES[-1] or any(len(span) > 1 for span in spans):
            return False
        return all(len(each.rows) == 1 and None not in (each.source, each.target) for each in segments)

    def hidden(
        self, ids: list[int], sequences: list[Sequence], spans: list[Span], segments: list[Segment], slot_count: int
    ) -> Tensor:
        """Compute one token of each sequence. Return the hidden states, which are valid until the next pass."""
        size = next(size for size in BATCH_SIZES if size >= len(ids))
        columns = np.vstack([ids, self._describe(sequences, spans)])
        if self.mixers:
            states = np.array([(segment.source, segment.target) for segment in segments])
            self.mixers.store.grow(int(states.max()) + 1)
            columns = np.vstack([columns, states.T])
        # The padding repeats the token with the shortest context, and so writes the same values to the same slot.
        order = np.full(size, columns[2].argmin())
        order[: len(ids)] = np.arange(len(ids))
        if size not in self._inputs:
            self._inputs[size] = torch.empty(len(columns), size, dtype=torch.long, device=self.network.device)
        inputs = self._inputs[size].copy_(to_device(columns.take(order, axis=1), self.network.device))
        self.cache.grow(slot_count)
        self._drop_stale_graphs()
        return self.graphs.run(size, partial(self._forward, inputs, slot_count), partial(self._snapshot, inputs))

    def attention(self, sequences: list[Sequence], spans: list[Span], slot_count: int) -> Attend:
        """Return the `Attend` of any other pass. Longer spans, which are parts of prompts, gather their keys."""
        device = self.network.device
        is_single = np.array([len(span) == 1 for span in spans])
        singles = np.flatnonzero(is_single)
        if not len(singles):
            return CachedAttention(self.cache, spans, slot_count, device)
        columns = self._describe([sequences[index] for index in singles], [spans[index] for index in singles])
        paged = self._paged_attention(_Tokens(*to_device(columns, device)), slot_count)
        if is_single.all():
            return paged
        gathered = CachedAttention(self.cache, [span for span in spans if len(span) > 1], slot_count, device)
        return _MixedAttention(paged, gathered, is_single.repeat([len(span) for span in spans]), device)

    def _describe(self, sequences: list[Sequence], spans: list[Span]) -> np.ndarray:
        """Return the fields of `_Tokens`, as [3, tokens]."""
        rows = [self.table.prepare(sequence, span) for sequence, span in zip(sequences, spans, strict=True)]
        return np.array([rows, [span.start for span in spans], [span.slots[-1] for span in spans]], dtype=np.int64)

    def _forward(self, inputs: Tensor, slot_count: int) -> Tensor:
        """This is all that a graph captures."""
        ids, rows, positions, slots, *states = inputs
        attend = self._paged_attention(_Tokens(rows, positions, slots), slot_count)
        with (
            self.mixers.single_tokens(*states) if self.mixers else nullcontext(),
            self.routers.record(len(ids)) if self.routers else nullcontext() as routed,
        ):
            hidden = self.network.hidden(ids, positions, attend)
        if routed:
            self.cache.store_experts(routed.chosen, slots, slot_count)
        return hidden

    def _snapshot(self, inputs: Tensor) -> Callable[[], None]:
        """Return a function that undoes the next pass. Only a hybrid needs that: it overwrites the states it reads."""
        return self.mixers.snapshot(inputs[-1]) if self.mixers else lambda: None

    def _paged_attention(self, tokens: _Tokens, slot_count: int) -> "_PagedAttention":
        table = self.table.slots
        table.view(-1).scatter_(0, tokens.rows * table.shape[1] + tokens.positions, tokens.slots.int())
        return _PagedAttention(self, tokens, slot_count)

    def _drop_stale_graphs(self) -> None:
        """A graph holds addresses. New weights are copied in place, but growing or offloading moves a tensor."""
        if self._current_addresses() != self._addresses:
            self.graphs.clear()
            self._weights = [*self.network.model.parameters(), *self.network.model.buffers()]
            self._addresses = self._current_addresses()

    def _current_addresses(self) -> list[int]:
        growing = [self.table.slots, *self.cache.tensors.values()]
        if self.mixers:
            growing += self.mixers.store.tensors.values()
        # A tensor that has grown twice may be back at its old address, so its size counts too.
        return [tensor.data_ptr() for tensor in (*growing, *self._weights)] + [tensor.numel() for tensor in growing]


def _experts_wait(network: Network) -> bool:
    """Return True if the model's experts may wait for the device, which a graph cannot do.

    PyTorch's grouped matrix product reads each expert's count of tokens on the host, unless the GPU has a kernel for
    it. Graphs with that kernel have run only in bf16 on Hopper.
    """
    if network.device.type != "cuda" or not any("expert" in name for name in network.parameters()):
        return False
    major, _ = torch.cuda.get_device_capability(network.device)
    return major != 9 or network.hardware.precision != "bf16"


class _PagedAttention(NamedTuple):
    passes: PagedPasses
    tokens: _Tokens
    slot_count: int

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        keys, values = self.passes.cache.store(layer, key, value, self.tokens.slots, self.slot_count)
        return self.read(query, keys, values, scale, window)

    def read(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
        table = self.passes.table.slots
        return self.passes.kernel(query, keys, values, table, self.tokens.rows, self.tokens.positions, scale, window)


class _MixedAttention:
    """Some of a pass's tokens attend through the table, and the others gather their keys."""

    def __init__(
        self, paged: _PagedAttention, gathered: CachedAttention, is_paged: np.ndarray, device: torch.device
    ) -> None:
        self.paged = paged
        self.gathered = gathered
        self.counts = [int(is_paged.sum()), int((~is_paged).sum())]
        order = np.argsort(~is_paged, kind="stable")  # puts the paged tokens first
        self.order, self.inverse = to_device(np.stack([order, order.argsort()]), device)
        self.new_slots = torch.cat([paged.tokens.slots, gathered.new_slots]).index_select(0, self.inverse)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        # All is stored before anything is read, since a token of either kind may follow one of the other.
        keys, values = self.gathered.cache.store(layer, key, value, self.new_slots, self.gathered.slot_count)
        paged_query, gathered_query = query.index_select(1, self.order).split(self.counts, dim=1)
        paged = self.paged.read(paged_query, keys, values, scale, window)
        gathered = self.gathered.read(gathered_query, keys, values, scale, window)
        return torch.cat([paged, gathered], dim=1).index_select(1, self.inverse)
