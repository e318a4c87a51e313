"""The order in which training tasks are drawn."""

import random

from atoll.core.sampling import derive_seed


class Order:
    """An endless run of shuffled epochs. It has no state, so one cursor is all that a checkpoint needs."""

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed = size, seed
        self._epochs: dict[int, list[int]] = {}

    def __getitem__(self, cursor: int) -> int:
        epoch, offset = divmod(cursor, self.size)
        if epoch not in self._epochs:
            self._epochs.pop(epoch - 2, None)
            self._epochs[epoch] = random.Random(derive_seed(self.seed, epoch)).sample(range(self.size), self.size)
        return self._epochs[epoch][offset]
