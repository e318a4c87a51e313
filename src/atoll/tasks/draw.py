"""The order in which training tasks are drawn, and how a step is shared among environments.

Training draws from one or more task sets. If the recipe gives an environment a `weight` or a `minimum`, each
environment's tasks are a set. Otherwise all tasks are in one. A cursor is a number that names one draw: with `k` sets,
draw `n` from set `s` has the cursor `n * k + s`.
"""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from atoll.core.sampling import derive_seed


class Order:
    """An endless sequence of shuffled epochs over the numbers below `size`.

    It depends on the seed alone, so a checkpoint needs to keep only its position. With several islands, the tasks are
    split among them once, and the sequence covers this island's shard. If `families` has a key for each number,
    the numbers with one key are spread evenly over each epoch.
    """

    def __init__(self, size: int, seed: int, island: int = 0, islands: int = 1, families: Sequence[str] = ()) -> None:
        self.seed = seed
        self._families = families
        # The text in a seed is fixed: another would change the order of stored runs.
        shuffled = random.Random(derive_seed(seed, "deal")).sample(range(size), size)
        self._shard = sorted(shuffled[island::islands])
        self._epochs: dict[int, list[int]] = {}

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, len(self._shard))
        if epoch not in self._epochs:
            self._epochs.pop(epoch - 2, None)
            rng = random.Random(derive_seed(self.seed, epoch))
            shuffled = rng.sample(self._shard, len(self._shard))
            self._epochs[epoch] = self._spread(shuffled, rng) if self._families else shuffled
        return self._epochs[epoch][offset]

    def _spread(self, numbers: list[int], rng: random.Random) -> list[int]:
        """For a family of n numbers, cut the epoch into n equal parts, and put one at a random place in each."""
        sizes = Counter(self._families[number] for number in numbers)
        placed = Counter[str]()
        places = {}
        for number in numbers:
            family = self._families[number]
            places[number] = (placed[family] + rng.random()) / sizes[family]
            placed[family] += 1
        return sorted(numbers, key=places.__getitem__)


class MixedOrder:
    """Maps a cursor to the index of a task. Each task set is shuffled separately."""

    def __init__(
        self,
        task_sets: Sequence[Sequence[int]],
        seed: int,
        island: int = 0,
        islands: int = 1,
        families: Sequence[str] = (),
    ) -> None:
        self.families = families  # a key for each task, or none: see `Order`
        self._task_sets = task_sets
        self._orders: list[Order] = []
        for number, tasks in enumerate(task_sets):
            set_seed = derive_seed(seed, "pile", number) if number else seed
            families_in_set = [families[task] for task in tasks] if families else ()
            self._orders.append(Order(len(tasks), set_seed, island, islands, families_in_set))

    def __getitem__(self, cursor: int) -> int:
        position, task_set = divmod(cursor, len(self._task_sets))
        return self._task_sets[task_set][self._orders[task_set][position]]


@dataclass(frozen=True)
class Mixture:
    """Shares a step of `size` tasks among the task sets. Each gets its minimum, and the rest goes by weight."""

    size: int
    minimums: Sequence[int] = (0,)
    weights: Sequence[float] = (1.0,)

    def set_of(self, cursor: int) -> int:
        return cursor % len(self.weights)

    def below_minimum(self, cursors: Iterable[int]) -> list[int]:
        """Return the task sets that have fewer than their minimum among these draws."""
        if not any(self.minimums):
            return []
        counts = Counter(self.set_of(cursor) for cursor in cursors)
        return [task_set for task_set, minimum in enumerate(self.minimums) if counts[task_set] < minimum]

    def furthest_behind(self, drawn: Sequence[int]) -> int:
        """Return the task set that is furthest behind its share, given the number drawn from each so far.

        The counts cover the whole run, so a share of under one task a step is met over several steps.
        """
        tasks_per_weight = (self.size - sum(self.minimums)) / sum(self.weights)
        pairs = zip(self.minimums, self.weights, strict=True)
        shares = [minimum + tasks_per_weight * weight for minimum, weight in pairs]
        return min(range(len(shares)), key=lambda task_set: (drawn[task_set] + 0.5) / shares[task_set])

    def choose(self, cursors: Sequence[int]) -> set[int]:
        """Return the indices in `cursors` of the draws that make a step.

        Each task set's first draws are taken up to its minimum, and then the first of those that remain.
        """
        counts = Counter[int]()
        required, optional = [], []
        for index, cursor in enumerate(cursors):
            task_set = self.set_of(cursor)
            counts[task_set] += 1
            if counts[task_set] <= self.minimums[task_set]:
                required.append(index)
            else:
                optional.append(index)
        return set((required + optional)[: self.size])
