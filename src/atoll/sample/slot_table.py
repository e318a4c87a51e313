"""The slots of each running sequence, kept on the device, so that a pass sends only those of its new tokens."""

import numpy as np
import torch

from atoll.model.transfers import to_device
from atoll.sample.kv_cache import Span
from atoll.sample.sequence import Sequence

SMALLEST_SHAPE = (64, 1024)


class SlotTable:
    """`slots` is [rows, positions]. A sequence has one row, from the first pass that needs it until it is released."""

    def __init__(self, device: torch.device) -> None:
        self.slots = torch.zeros(SMALLEST_SHAPE, dtype=torch.int32, device=device)
        self.clear()

    def clear(self) -> None:
        self._rows: dict[Sequence, int] = {}
        self._free_rows: list[int] = []
        self._filled: dict[Sequence, int] = {}  # how many of each sequence's slots are in its row

    def release(self, sequence: Sequence) -> None:
        if sequence in self._rows:
            self._free_rows.append(self._rows.pop(sequence))
            del self._filled[sequence]

    def prepare(self, sequence: Sequence, span: Span) -> int:
        """Return the sequence's row, filled up to `span`, which is one token. The pass must write that token's slot."""
        if sequence not in self._rows:
            self._add(sequence)
        row, filled = self._rows[sequence], self._filled[sequence]
        if filled < span.start:  # these tokens were a prompt, or another sequence computed them
            missing = span.slots[filled : span.start].astype(np.int32)
            self.slots[row, filled : span.start] = to_device(missing, self.slots.device)
        self._filled[sequence] = span.start + 1
        return row

    def _add(self, sequence: Sequence) -> None:
        row = self._free_rows.pop() if self._free_rows else len(self._rows)
        self._rows[sequence] = row
        self._filled[sequence] = 0
        height, width = self.slots.shape
        longest = sequence.length + sequence.remaining
        if row >= height or longest > width:
            grown = self.slots.new_zeros(max(height, _power_of_two(row + 1)), max(width, _power_of_two(longest)))
            grown[:height, :width] = self.slots
            self.slots = grown


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
