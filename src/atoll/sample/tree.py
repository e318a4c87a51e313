"""Decode over a trie, so that a token which several sequences share is computed once, in a prompt or in a reply."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from atoll.core.vision import prefix_keys
from atoll.model.attention import Attend
from atoll.model.network import Network
from atoll.model.routing import Routers
from atoll.model.tower import ImageInputs, TokenRange
from atoll.model.transfers import to_device
from atoll.sample.kv_cache import EXPERTS, CachedAttention, KVCache, Span, new_slots
from atoll.sample.mixers import Mixers, Segment
from atoll.sample.native import NativeForward
from atoll.sample.paged_passes import KERNELS, PagedPasses
from atoll.sample.sequence import Sequence
from atoll.sample.trie import Node, Trie

# A pass computes at most this many prompt tokens, so that a long prompt neither stalls others nor needs much memory.
PREFILL_TOKENS = 1024
GPU_PREFILL_TOKENS = 4096  # with fewer, a GPU would sit idle while the host launches each pass's kernels
CPU_CACHE_BYTES = 2**30  # the default for `sampling.cache_mb`
MAX_CACHE_TOKENS = 2**21  # the trie itself takes memory too


@dataclass
class _Path:
    """The tokens of a running sequence, as a path from the root of the trie."""

    nodes: list[Node]
    slots: np.ndarray  # the nodes' slots, followed by room for the rest of the reply

    def first_uncomputed(self) -> int:
        """Return the position at which computing must start. The last token is always computed, for its logits."""
        start = len(self.nodes) - 1
        while start > 0 and not self.nodes[start - 1].computed:
            start -= 1
        return start


@dataclass
class Pass:
    """The work of one forward pass."""

    rows: dict[Node, int] = field(default_factory=dict)  # the tokens to compute, each with its row in the pass
    spans: list[Span] = field(default_factory=list)  # the same tokens, by sequence
    sequences: list[Sequence] = field(default_factory=list)  # the sequence of each span
    ranges: list[TokenRange] = field(default_factory=list)  # the spans again, for the vision tower
    ending_at: dict[Node, list[Sequence]] = field(default_factory=dict)  # the sequences that need each node's logits
    segments: list[Segment] = field(default_factory=list)  # the same tokens, as a hybrid's recurrent layers take them

    def add(self, sequence: Sequence, path: _Path, start: int, stop: int) -> None:
        """Add a sequence's tokens from position `start` to `stop`."""
        self.spans.append(Span(path.slots[:stop], start))
        self.sequences.append(sequence)
        self.ranges.append(TokenRange(sequence.request.prompt_ids, sequence.request.images, start, stop))
        for node in path.nodes[start:stop]:
            node.computed = True
            self.rows[node] = len(self.rows)

    def positions(self) -> list[int]:
        return [position for span in self.spans for position in range(span.start, len(span.slots))]


class TreeDecoder:
    """A `Decoder` with a prefix cache of `capacity` tokens. With `routers`, it caches each token's experts too."""

    mixers: Mixers | None = None  # the recurrent layers, which only `HybridDecoder` has

    def __init__(self, network: Network, capacity: int, routers: Routers | None = None) -> None:
        self.network = network
        self.routers = routers
        self.capacity = capacity
        self.cache = KVCache(capacity)
        self.native = NativeForward.build(network)
        self.paged = PagedPasses(network, self.cache, routers, self.mixers) if network.device.type in KERNELS else None
        self.prefill_tokens = GPU_PREFILL_TOKENS if network.device.type == "cuda" else PREFILL_TOKENS
        self.computed_tokens = 0
        self.clear()

    def clear(self) -> None:
        self.trie = Trie()
        if self.native:
            self.native.clear()
        if self.paged:
            self.paged.table.clear()
        self.image_cache = self.network.tower.cache() if self.network.tower else None
        self.paths: dict[Sequence, _Path] = {}
        self._refused: Sequence | None = None  # did not fit, and nothing has been released since

    def admit(self, sequence: Sequence) -> bool:
        if self.paged and sequence is self._refused:
            return False  # matching a long prompt again before each pass would keep a GPU waiting
        ids = prefix_keys(sequence.request.prompt_ids + sequence.ids, sequence.request.images)
        # Slots are reserved for every reply to reach its limit, so a running sequence is never evicted.
        reserved = sequence.remaining + sum(running.remaining for running in self.paths)
        path = _Path([], np.empty(len(ids) + sequence.remaining, dtype=np.int64))
        cached = self.trie.match(ids)
        self.trie.extend(path.nodes, ids[:cached])  # protects the cached prefix from the eviction below
        fits = self.trie.evict_to(self.capacity - reserved - (len(ids) - cached))
        if not fits and self.paths:
            self.trie.release(path.nodes)
            self._refused = sequence
            return False
        self.trie.extend(path.nodes, ids[cached:])
        path.slots[: len(ids)] = [node.slot for node in path.nodes]
        self.paths[sequence] = path
        return True

    def release(self, sequence: Sequence) -> None:
        self.trie.release(self.paths.pop(sequence).nodes)
        self._refused = None
        if self.paged:
            self.paged.table.release(sequence)

    def advance(self) -> tuple[list[list[Sequence]], Tensor]:
        work = self._plan_pass()
        logits = self._forward(work)
        self.computed_tokens += len(work.rows)
        if self.routers:
            self._hand_out_experts(work)
        return list(work.ending_at.values()), logits

    def _plan_pass(self) -> Pass:
        work = Pass()
        prefill_budget = self.prefill_tokens
        for sequence, path in self.paths.items():
            self._append_sampled(sequence, path)
            last = path.nodes[-1]
            if last not in work.rows:
                # Each sequence gets one token, and any more come out of the budget.
                start = path.first_uncomputed()
                stop = min(len(path.nodes), start + 1 + prefill_budget)
                prefill_budget -= stop - start - 1
                work.add(sequence, path, start, stop)
            if last in work.rows:
                work.ending_at.setdefault(last, []).append(sequence)
        return work

    def _append_sampled(self, sequence: Sequence, path: _Path) -> None:
        """Extend the path if the last pass sampled a token for its sequence."""
        if len(path.nodes) < sequence.length:
            self.trie.extend(path.nodes, sequence.ids[-1:])
            path.slots[len(path.nodes) - 1] = path.nodes[-1].slot

    def _forward(self, work: Pass) -> Tensor:
        """Return the logits, [nodes, vocabulary], of the nodes in `work.ending_at`."""
        network, device = self.network, self.network.device
        # An image's first token has a negative key. Any id will do there, since its embedding is replaced.
        ids = [max(node.token, 0) for node in work.rows]
        images = network.image_inputs(work.ranges, self.image_cache)
        last_rows = [work.rows[node] for node in work.ending_at]
        if self.native:
            inputs = network.inputs(torch.tensor([ids]), torch.tensor([work.positions()]), images)
            return self.native.logits(inputs, self.cache, work.spans, self.trie.slots, last_rows)
        if self.paged and self.paged.kernel.has_failed:
            self.paged = None
        if self.paged and not images and self.paged.can_replay(work.spans, work.segments):
            hidden = self.paged.hidden(ids, work.sequences, work.spans, work.segments, self.trie.slots)
        else:
            hidden = self._hidden(ids, work, images)
        return network.logits(hidden.index_select(0, to_device(last_rows, device, torch.long)))

    def _hidden(self, ids: list[int], work: Pass, images: ImageInputs | None) -> Tensor:
        """Return the hidden states of a pass of any shape, and cache its tokens' experts."""
        device = self.network.device
        attend = self._attention(work)
        with self.routers.record(len(ids)) if self.routers else nullcontext() as routed:
            hidden = self.network.hidden(to_device(ids, device), to_device(work.positions(), device), attend, images)
        if routed:
            self.cache.store_experts(routed.chosen, to_device(new_slots(work.spans), device), self.trie.slots)
        return hidden

    def _attention(self, work: Pass) -> Attend:
        if self.paged:
            return self.paged.attention(work.sequences, work.spans, self.trie.slots)
        return CachedAttention(self.cache, work.spans, self.trie.slots, self.network.device)

    def _hand_out_experts(self, work: Pass) -> None:
        """Give each sequence that is about to sample the experts that it lacks, with one copy from the device.

        This cannot wait for the end of a reply, since another sequence may compute a shared token again.
        """
        slots = {
            sequence: self.paths[sequence].slots[sequence.experts_from : sequence.length]
            for sequences in work.ending_at.values()
            for sequence in sequences
            if sequence.experts_from is not None
        }
        if not slots:
            return
        wanted = to_device(np.concatenate(list(slots.values())), self.network.device)
        experts = self.cache.tensors[EXPERTS].index_select(1, wanted).transpose(0, 1).cpu().numpy()
        start = 0
        for sequence, own_slots in slots.items():
            sequence.add_experts(experts[start : start + len(own_slots)].copy())
            start += len(own_slots)


def cache_size(network: Network, cache_mb: int | None) -> int:
    """Return the number of bytes that the cache may take."""
    if cache_mb:
        return cache_mb * 2**20
    if network.device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info()
        return free_bytes // 4
    return CPU_CACHE_BYTES


def cache_capacity(network: Network, cache_bytes: int, attention_layers: int) -> int:
    """Return the number of tokens whose keys and values fit in `cache_bytes`."""
    config = network.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    itemsize = 4 if network.native else network.hardware.dtype.itemsize  # the C kernel's cache is always in fp32
    token_bytes = 2 * attention_layers * heads * head_size * itemsize
    return min(cache_bytes // token_bytes, MAX_CACHE_TOKENS)
