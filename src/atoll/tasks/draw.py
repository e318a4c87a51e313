"""The order in which training tasks are drawn."""

import random

from atoll.core.sampling import derive_seed


class Order:
    """An endless run of shuffled epochs. It has no state, so one cursor is all that a checkpoint needs.

    The tasks are dealt once among `islands`, and this order is of one island's hand.
    """

    def __init__(self, size: int, seed: int, island: int = 0, islands: int = 1) -> None:
        self.seed = seed
        self._hand = sorted(random.Random(derive_seed(seed, "deal")).sample(range(size), size)[island::islands])
        self._epochs: dict[int, list[int]] = {}

    def __getitem__(self, cursor: int) -> int:
        epoch, offset = divmod(cursor, len(self._hand))
        if epoch not in self._epochs:
            self._epochs.pop(epoch - 2, None)
            self._epochs[epoch] = random.Random(derive_seed(self.seed, epoch)).sample(self._hand, len(self._hand))
        return self._epochs[epoch][offset]
