"""Decode over a trie: a token that several sequences share is computed once, in a prompt or in a reply."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from atoll.core.vision import keyed
from atoll.model.network import Network
from atoll.model.tower import Run
from atoll.sample.kernel import Kernel
from atoll.sample.sequence import Sequence
from atoll.sample.store import CachedAttention, Span, Store
from atoll.sample.trie import Node, Trie

# Prompt tokens in one pass, so that a long prompt neither stalls the others nor needs much memory.
PREFILL_TOKENS = 1024
CPU_CACHE_BYTES = 2**30  # unless `sampling.cache_mb` is set


@dataclass
class _Path:
    nodes: list[Node]
    slots: np.ndarray  # with room for the whole reply

    def first_missing(self) -> int:
        """Where computing must start. The last token is always computed, for its logits."""
        start = len(self.nodes) - 1
        while start and not self.nodes[start - 1].computed:
            start -= 1
        return start


class TreeDecoder:
    def __init__(self, network: Network, capacity: int) -> None:
        self.network, self.capacity = network, capacity
        self.store, self.kernel = Store(capacity), Kernel.build(network)
        self.computed_tokens = 0
        self.clear()

    def clear(self) -> None:
        self.trie = Trie()
        if self.kernel:
            self.kernel.clear()
        self.features = self.network.tower.cache() if self.network.tower else None
        self.paths: dict[Sequence, _Path] = {}

    def admit(self, sequence: Sequence) -> bool:
        ids = keyed(sequence.request.prompt_ids + sequence.ids, sequence.request.images)
        # Room is kept for every reply to reach its limit, so a running sequence is never evicted.
        room = self.capacity - sequence.remaining - sum(running.remaining for running in self.paths)
        path = _Path([], np.empty(len(ids) + sequence.remaining, dtype=np.int64))
        known = self.trie.match(ids)
        self.trie.extend(path.nodes, ids[:known])
        if not self.trie.shrink(room - (len(ids) - known)) and self.paths:
            self.trie.release(path.nodes)
            return False
        self.trie.extend(path.nodes, ids[known:])
        path.slots[: len(ids)] = [node.slot for node in path.nodes]
        self.paths[sequence] = path
        return True

    def release(self, sequence: Sequence) -> None:
        self.trie.release(self.paths.pop(sequence).nodes)

    def advance(self) -> tuple[list[list[Sequence]], Tensor]:
        spans: list[Span] = []
        runs: list[Run] = []
        rows: dict[Node, int] = {}  # the tokens of this pass
        sharers: dict[Node, list[Sequence]] = {}
        budget = PREFILL_TOKENS
        for sequence, path in self.paths.items():
            if len(path.nodes) < len(sequence.request.prompt_ids) + len(sequence.ids):
                self.trie.extend(path.nodes, sequence.ids[-1:])
                path.slots[len(path.nodes) - 1] = path.nodes[-1].slot
            if path.nodes[-1] not in rows:
                start = path.first_missing()
                stop = min(len(path.nodes), start + 1 + budget)
                budget -= stop - start - 1
                spans.append(Span(path.slots[:stop], start))
                runs.append(Run(sequence.request.prompt_ids, sequence.request.images, start, stop))
                for node in path.nodes[start:stop]:
                    node.computed = True
                    rows[node] = len(rows)
            if path.nodes[-1] in rows:
                sharers.setdefault(path.nodes[-1], []).append(sequence)

        device = self.network.device
        # Any id will do for an image's key, since its embedding is replaced.
        ids = torch.tensor([max(node.token, 0) for node in rows], device=device)
        positions = torch.tensor([p for span in spans for p in range(span.start, len(span.slots))], device=device)
        sight, last = self.network.sight(runs, self.features), [rows[node] for node in sharers]
        if self.kernel:
            inputs = self.network.inputs(ids[None], positions[None], sight)
            logits = self.kernel.logits(inputs, self.store, spans, self.trie.slots, last)
        else:
            attend = CachedAttention(self.store, spans, self.trie.slots, device)
            logits = self.network.logits(self.network.hidden(ids, positions, attend, sight)[last])
        self.computed_tokens += len(rows)
        return list(sharers.values()), logits


def capacity_for(network: Network, cache_mb: int | None) -> int:
    """How many tokens the cache may hold."""
    default = torch.cuda.mem_get_info()[0] // 4 if network.device.type == "cuda" else CPU_CACHE_BYTES
    config = network.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    itemsize = 4 if network.native else network.hardware.dtype.itemsize  # the kernel's cache is in fp32
    token_bytes = 2 * config.num_hidden_layers * heads * size * itemsize
    return min((cache_mb * 2**20 if cache_mb else default) // token_bytes, 2**21)  # the trie itself takes memory
