"""Decode with the model's own cache, one row for each sequence.

This is for architectures that neither `tree.py` nor `hybrid.py` can compute, such as Gemma 2 with its capped attention.
"""

import inspect
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atoll.core.vision import prefix_keys
from atoll.model.network import Network
from atoll.model.routing import Routers
from atoll.model.tower import TokenRange
from atoll.sample.sequence import Sequence


@dataclass
class _Batch:
    """Sequences that started in the same pass, and share one cache. They are padded on the left."""

    rows: dict[Sequence, int]  # each sequence's row in the cache
    mask: Tensor  # [rows, length]: 0 on padding
    cache: Any = None


class RowDecoder:
    """A `Decoder` in which the sequences that join at a pass form a new batch. Its equal prompts are computed once."""

    def __init__(self, network: Network, capacity: int, routers: Routers | None = None) -> None:
        self.network = network
        self.routers = routers
        self.capacity = capacity
        self.computed_tokens = 0
        # transformers renamed this argument in 5.27.
        accepted = inspect.signature(network.body.forward).parameters
        self.cache_name = next(name for name in ("cache", "past_key_values", "cache_params") if name in accepted)
        self.clear()

    def clear(self) -> None:
        self.arrivals: list[Sequence] = []  # these are admitted, and not yet in a batch
        self.batches: list[_Batch] = []
        self.image_cache = self.network.tower.cache() if self.network.tower else None

    def admit(self, sequence: Sequence) -> bool:
        others = [*self.arrivals, *self._batched_sequences()]
        requests = [sequence.request, *(other.request for other in others)]
        if others and sum(len(request.prompt_ids) + request.max_tokens for request in requests) > self.capacity:
            return False
        self.arrivals.append(sequence)
        return True

    def release(self, sequence: Sequence) -> None:
        for batch in self.batches:
            batch.rows.pop(sequence, None)
        self.batches = [batch for batch in self.batches if batch.rows]

    def advance(self) -> tuple[list[list[Sequence]], Tensor]:
        hidden = [self._decode(batch) for batch in self.batches]
        if self.arrivals:
            hidden.append(self._prefill())
        return [[sequence] for sequence in self._batched_sequences()], self.network.logits(torch.cat(hidden))

    def _batched_sequences(self) -> list[Sequence]:
        return [sequence for batch in self.batches for sequence in batch.rows]

    def _prefill(self) -> Tensor:
        """Make a batch of the arrivals. Return each one's last hidden state, as [sequences, width]."""
        row_of_prompt: dict[tuple[int, ...], int] = {}
        rows = {}
        for sequence in self.arrivals:
            prompt = (*prefix_keys(sequence.request.prompt_ids, sequence.request.images), *sequence.ids)
            rows[sequence] = row_of_prompt.setdefault(prompt, len(row_of_prompt))
        self.arrivals = []
        length = max(len(prompt) for prompt in row_of_prompt)
        # An image's first token has a negative key. Any id will do there, since its embedding is replaced.
        table = [[-1] * (length - len(prompt)) + [max(token, 0) for token in prompt] for prompt in row_of_prompt]
        padded = torch.tensor(table, device=self.network.device)
        batch = _Batch(rows, mask=(padded >= 0).long())
        self.batches.append(batch)
        return self._forward(batch, padded.clamp(min=0))[list(rows.values())]

    def _decode(self, batch: _Batch) -> Tensor:
        """Compute each sequence's newest token. Return its hidden state, as [sequences, width]."""
        rows = list(batch.rows.values())
        if rows != list(range(len(batch.mask))):
            # Drop the rows of finished sequences, and give each sequence that shared a prompt a row of its own.
            batch.cache.reorder_cache(torch.tensor(rows, device=self.network.device))
            batch.mask = batch.mask[rows]
            batch.rows = {sequence: row for row, sequence in enumerate(batch.rows)}
        batch.mask = torch.nn.functional.pad(batch.mask, (0, 1), value=1)
        newest_ids = torch.tensor([sequence.ids[-1:] for sequence in batch.rows], device=self.network.device)
        return self._forward(batch, newest_ids)

    def _forward(self, batch: _Batch, ids: Tensor) -> Tensor:
        """Add `ids`, [rows, new tokens], to the batch's cache. Return each row's last hidden state."""
        new_tokens = ids.shape[1]
        positions = (batch.mask.cumsum(1) - 1).clamp(min=0)[:, -new_tokens:]
        sequence_of_row = {row: sequence for sequence, row in batch.rows.items()}
        ranges = []
        for sequence in sequence_of_row.values():
            request = sequence.request
            ranges.append(TokenRange(request.prompt_ids, request.images, sequence.length - new_tokens, sequence.length))
        inputs = self.network.inputs(ids, positions, self.network.image_inputs(ranges, self.image_cache))
        inputs[self.cache_name] = batch.cache
        with self.routers.record(ids.numel()) if self.routers else nullcontext() as routed:
            output = self.network.body(**inputs, attention_mask=batch.mask, use_cache=True)
        if routed:
            _hand_out_experts(batch, routed.chosen.transpose(0, 1).unflatten(0, ids.shape))
        batch.cache = getattr(output, self.cache_name)
        self.computed_tokens += ids.numel()
        return output.last_hidden_state[:, -1]


def _hand_out_experts(batch: _Batch, chosen: Tensor) -> None:
    """Give each sequence the experts that it lacks. `chosen` is [rows, new tokens, layers, k]."""
    experts = chosen.cpu().numpy()
    for sequence, row in batch.rows.items():
        if sequence.experts_from is not None:
            sequence.add_experts(experts[row, sequence.experts_from - sequence.length :].copy())
