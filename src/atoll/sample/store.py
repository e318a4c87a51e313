"""The key-value store, and one forward pass's attention over it."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from atoll.model.attention import attend, bias, block_size

# The query-key pairs that one more attention call costs. A block takes in sequences until it wastes as many.
CALL_COST = {"cpu": 4_000}
ACCELERATOR_CALL_COST = 2_000_000


@dataclass(frozen=True)
class Span:
    """The queries at positions `start` and up of a sequence whose tokens lie in `slots`."""

    slots: np.ndarray
    start: int

    def __len__(self) -> int:
        return len(self.slots) - self.start


class Store:
    """Keys and values by layer, as [heads, slots, size]. It grows as slots are handed out."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tensors: dict[tuple[int, str], Tensor] = {}

    def room(self, name: tuple[int, str], like: Tensor, needed: int) -> Tensor:
        held = self.tensors[name] if name in self.tensors else like[:, :0]
        if held.shape[1] < needed:
            grown = like.new_empty(len(like), max(needed, min(2 * needed, self.capacity)), like.shape[2])
            grown[:, : held.shape[1]] = held
            held = self.tensors[name] = grown
        return held


@dataclass
class _Block:
    """Neighbouring spans that attend in one call, to the union of their slots."""

    spans: list[Span]
    keys: Tensor
    columns: list[np.ndarray]  # for each span, where its slots lie in `keys`
    masks: dict[int, Tensor] = field(default_factory=dict)

    def mask(self, window: int, query: Tensor, key: Tensor) -> Tensor:
        if window not in self.masks:
            visible = np.zeros((sum(map(len, self.spans)), len(self.keys)), dtype=bool)
            row = 0
            for span, columns in zip(self.spans, self.columns, strict=True):
                behind = np.arange(span.start, len(span.slots))[:, None] - np.arange(len(span.slots))
                visible[row : row + len(span), columns] = (behind >= 0) & (behind < (window or len(span.slots)))
                row += len(span)
            self.masks[window] = bias(torch.from_numpy(visible).to(query.device), query, key)
        return self.masks[window]


class CachedAttention:
    """Stores the new tokens' keys and values, then lets each span attend to its own path."""

    def __init__(self, store: Store, spans: list[Span], slots: int, device: torch.device) -> None:
        self.store, self.slots = store, slots
        self.written = torch.from_numpy(np.concatenate([span.slots[span.start :] for span in spans])).to(device)
        self.blocks: list[_Block] = []
        if device.type == "cpu":  # a prompt in pieces, each of which skips the keys after it
            size = block_size(device)
            spans = [Span(s.slots[: n + size], n) for s in spans for n in range(s.start, len(s.slots), size)]
        for group in _group(spans, slots, CALL_COST.get(device.type, ACCELERATOR_CALL_COST)):
            keys, where = np.unique(np.concatenate([span.slots for span in group]), return_inverse=True)
            columns = np.split(where, np.cumsum([len(span.slots) for span in group])[:-1])
            self.blocks.append(_Block(group, torch.from_numpy(keys).to(device), columns))
        self.sizes = [sum(map(len, block.spans)) for block in self.blocks]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        key = self.store.room((layer, "key"), key, self.slots).index_copy_(1, self.written, key)
        value = self.store.room((layer, "value"), value, self.slots).index_copy_(1, self.written, value)
        outputs = [
            attend(part, key.index_select(1, b.keys), value.index_select(1, b.keys), b.mask(window, part, key), scale)
            for b, part in zip(self.blocks, query.split(self.sizes, dim=1), strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def _group(spans: list[Span], slots: int, call_cost: int) -> list[list[Span]]:
    groups: list[list[Span]] = []
    owner = np.full(slots, -1)  # the last group that attends to each slot
    queries = keys = wasted = 0
    for span in spans:
        new = int((owner[span.slots] != len(groups) - 1).sum())
        # Sharing a call also saves reading the shared keys again, at about the cost of eight queries.
        saved = 8 * (len(span.slots) - new)
        wasted = max(0, wasted + queries * new + len(span) * (keys + new - len(span.slots)) - saved)
        if not groups or wasted > call_cost:
            groups.append([])
            queries, keys, wasted, new = 0, 0, 0, len(span.slots)
        groups[-1].append(span)
        owner[span.slots] = len(groups) - 1
        queries, keys = queries + len(span), keys + new
    return groups
