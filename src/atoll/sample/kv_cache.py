"""The sampler's cache of keys and values, and the attention that reads it. Each token has one slot in the cache."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from atoll.model.attention import additive_mask, block_size, masked_attention
from atoll.model.transfers import to_device

# One more attention call costs as much as this many query-key pairs. So sequences share a call until they waste more.
CALL_COST = {"cpu": 4_000}
ACCELERATOR_CALL_COST = 2_000_000
KEY_READ_COST = 8  # reading a key costs about as much as this many queries attending to it
EXPERTS = (0, "experts")  # the name in the cache of each token's experts, which are [layers, slots, k]


@dataclass(frozen=True)
class Span:
    """The tokens of one sequence that a pass computes, which are those from position `start` on."""

    slots: np.ndarray  # the slots of all the sequence's tokens, up to the last that is computed
    start: int

    def __len__(self) -> int:
        return len(self.slots) - self.start


class KVCache:
    """Each layer's keys and values, as tensors of [heads, slots, head size] that grow as more slots are used."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tensors: dict[tuple[int, str], Tensor] = {}

    def reserve(self, name: tuple[int, str], like: Tensor, slots: int) -> Tensor:
        """Return the tensor `name` with at least this many slots. Its type and other sizes are those of `like`."""
        tensor = self.tensors[name] if name in self.tensors else like[:, :0]
        if tensor.shape[1] >= slots:
            return tensor
        grown = like.new_empty(len(like), max(slots, min(2 * slots, self.capacity)), like.shape[2])
        grown[:, : tensor.shape[1]] = tensor
        self.tensors[name] = grown
        return grown

    def grow(self, slots: int) -> None:
        """Give every tensor that exists at least this many slots."""
        for name in self.tensors:
            self.reserve(name, self.tensors[name], slots)

    def store(self, layer: int, key: Tensor, value: Tensor, slots: Tensor, slot_count: int) -> tuple[Tensor, Tensor]:
        """Put new keys and values in these `slots`, and return all that the layer has."""
        keys = self.reserve((layer, "key"), key, slot_count).index_copy_(1, slots, key)
        values = self.reserve((layer, "value"), value, slot_count).index_copy_(1, slots, value)
        return keys, values

    def store_experts(self, chosen: Tensor, slots: Tensor, slot_count: int) -> None:
        self.reserve(EXPERTS, chosen, slot_count).index_copy_(1, slots, chosen)


@dataclass
class _Block:
    """Consecutive spans that attend in one call, to the union of their slots."""

    spans: list[Span]
    slots: Tensor  # that union
    columns: list[np.ndarray]  # for each span, the indices of its own slots in `slots`
    masks: dict[int, Tensor] = field(default_factory=dict)  # by window

    @property
    def query_count(self) -> int:
        return sum(len(span) for span in self.spans)

    def mask(self, window: int, query: Tensor, key: Tensor) -> Tensor:
        if window not in self.masks:
            visible = np.zeros((self.query_count, len(self.slots)), dtype=bool)
            row = 0
            for span, columns in zip(self.spans, self.columns, strict=True):
                if len(span) == 1:  # the usual case, for which this is much faster
                    visible[row][columns[-window:]] = True
                else:
                    positions = np.full(len(self.slots), len(span.slots))  # another span's keys count as later ones
                    positions[columns] = np.arange(len(columns))
                    queries = np.arange(span.start, len(span.slots))[:, None]
                    visible[row : row + len(span)] = positions <= queries
                    if window:
                        visible[row : row + len(span)] &= positions > queries - window
                row += len(span)
            self.masks[window] = additive_mask(to_device(visible, query.device), query, key)
        return self.masks[window]


class CachedAttention:
    """The `Attend` of one forward pass. It caches the new keys and values, and each span attends to its own slots."""

    def __init__(self, cache: KVCache, spans: list[Span], slot_count: int, device: torch.device) -> None:
        self.cache = cache
        self.slot_count = slot_count
        self.new_slots = to_device(new_slots(spans), device)
        if device.type == "cpu":
            spans = _split_long_spans(spans, block_size(device))
        self.blocks: list[_Block] = []
        for group in _group_spans(spans, slot_count, CALL_COST.get(device.type, ACCELERATOR_CALL_COST)):
            slots, indices = np.unique(np.concatenate([span.slots for span in group]), return_inverse=True)
            columns = np.split(indices, np.cumsum([len(span.slots) for span in group])[:-1])
            self.blocks.append(_Block(group, to_device(slots, device), columns))
        self.query_counts = [block.query_count for block in self.blocks]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        keys, values = self.cache.store(layer, key, value, self.new_slots, self.slot_count)
        return self.read(query, keys, values, scale, window)

    def read(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
        """Attend to a layer's cache, which has the new keys and values already."""
        outputs = []
        for block, block_query in zip(self.blocks, query.split(self.query_counts, dim=1), strict=True):
            block_keys = keys.index_select(1, block.slots)
            block_values = values.index_select(1, block.slots)
            mask = block.mask(window, block_query, keys)
            outputs.append(masked_attention(block_query, block_keys, block_values, mask, scale))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def new_slots(spans: list[Span]) -> np.ndarray:
    """Return the slots of the tokens that a pass computes."""
    return np.concatenate([span.slots[span.start :] for span in spans])


def _split_long_spans(spans: list[Span], size: int) -> list[Span]:
    """Cut each prompt into pieces of `size` queries, so that a piece can skip the keys that come after it."""
    return [
        Span(span.slots[: start + size], start) for span in spans for start in range(span.start, len(span.slots), size)
    ]


def _group_spans(spans: list[Span], slot_count: int, call_cost: int) -> list[list[Span]]:
    """Put consecutive spans in one group, until its masked-out query-key pairs cost more than another call would."""
    groups: list[list[Span]] = []
    last_group_of_slot = np.full(slot_count, -1)
    queries = keys = wasted = 0  # in the current group
    for span in spans:
        length = len(span.slots)
        new_keys = int((last_group_of_slot[span.slots] != len(groups) - 1).sum())
        # The group's queries do not see the span's new keys, and the span's queries do not see the group's other keys.
        masked_pairs = queries * new_keys + len(span) * (keys + new_keys - length)
        saved = KEY_READ_COST * (length - new_keys)  # the keys that they share are read only once
        wasted = max(0, wasted + masked_pairs - saved)
        if not groups or wasted > call_cost:
            groups.append([])
            queries = keys = wasted = 0
            new_keys = length
        groups[-1].append(span)
        last_group_of_slot[span.slots] = len(groups) - 1
        queries += len(span)
        keys += new_keys
    return groups
