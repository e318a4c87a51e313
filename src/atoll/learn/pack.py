"""Pack samples into micro-batches. Each is a prefix tree, in which a token that samples share appears only once.

The sequences `a b c d` and `a b e f`, trained on their last two tokens, become:

    ids        a b c e      the last token of a sequence predicts nothing, so it is left out
    positions  0 1 2 2
    ends       4 4 3 4      one past each token's last descendant
    nodes      [1, 2] and [1, 3]      the tokens whose outputs predict `c d` and `e f`

Under routing replay, samples share a token only if they also have the same experts for it.

A model that cannot compute a tree gets separate, padded rows instead.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from xxhash import xxh3_64_intdigest

from atoll.core.prefixes import common_length
from atoll.core.records import Sample
from atoll.core.vision import prefix_keys

# A tree may exceed its budget by this share, so that the replies to a prompt which nearly fills it can still share it.
SLACK = 0.25
# One more forward pass costs as much as this many tokens, since it reads every weight and adds to every gradient.
PASS_COST = 32


@dataclass(frozen=True)
class Pack:
    """One micro-batch. It is either a tree, or rows padded on the right, for which the last three fields are None."""

    samples: list[int]  # indices into the samples that were packed
    nodes: list[np.ndarray]  # for each sample, the indices in the flattened `ids` that predict its trained tokens
    ids: np.ndarray  # [tokens] for a tree, or [rows, length]
    positions: np.ndarray | None = None  # [tokens]
    ends: np.ndarray | None = None  # [tokens]
    starts: list[int] | None = None  # for each sample, how many of its tokens earlier samples have put in the tree


Packer = Callable[[Sequence[Sample], int], Iterator[Pack]]  # takes the samples, and the budget of tokens for a pack
Unit = list[int]  # the indices of samples that must be in one pack: those of a DPO pair, or else a single sample


def _input_ids(sample: Sample) -> list[int]:
    """Return the tokens that go through the model, which are all those before the last trained token."""
    return sample.ids[: sample.positions[-1]]


def _input_keys(sample: Sample) -> list[int]:
    """Return a number for each input token, by which to compare prefixes. It covers the token's image and experts."""
    keys = prefix_keys(_input_ids(sample), sample.images)
    if sample.experts is None:
        return keys
    rows = sample.experts[: len(keys)].astype(np.uint16, order="C")
    return [key ^ xxh3_64_intdigest(row) for key, row in zip(keys, rows, strict=True)]


def _units(samples: Sequence[Sample]) -> list[Unit]:
    units: dict[tuple[str, int], Unit] = {}
    for index, sample in enumerate(samples):
        key = ("single", index) if sample.pair is None else ("pair", sample.pair)
        units.setdefault(key, []).append(index)
    return list(units.values())


def pack_trees(samples: Sequence[Sample], budget: int) -> Iterator[Pack]:
    """Sort the samples by their tokens, and cut that list into trees of about `budget` tokens.

    In sorted order, adjacent samples share the longest prefixes, and appending each sample's new tokens lists a tree's
    tokens depth first.
    """
    inputs = [_input_keys(sample) for sample in samples]
    units = [sorted(unit, key=lambda index: inputs[index]) for unit in _units(samples)]
    units.sort(key=lambda unit: inputs[unit[0]])
    order = [index for unit in units for index in unit]
    shared = dict.fromkeys(order, 0)  # how many tokens each sample shares with the one before it
    for previous, index in pairwise(order):
        shared[index] = common_length(inputs[previous], inputs[index])
    added = [sum(len(inputs[index]) - shared[index] for index in unit) for unit in units]
    for start, stop in _best_cuts([shared[unit[0]] for unit in units], added, budget):
        members = [index for unit in units[start:stop] for index in unit]
        starts = [0, *(shared[index] for index in members[1:])]
        size = shared[members[0]] + sum(added[start:stop])
        yield _build_tree(samples, members, starts, size)


def _best_cuts(shared: list[int], added: list[int], budget: int) -> list[tuple[int, int]]:
    """Cut a list of units into packs that fit the budget, and that compute the fewest tokens in all.

    Unit `i` shares `shared[i]` tokens with the one before it, and adds `added[i]` new ones. A pack must compute the
    shared tokens of its first unit again, so the best cuts lie between groups of rollouts and not inside them. They
    are found by dynamic programming. Return the start and stop of each pack.
    """
    ends = [0, *accumulate(added)]
    # The pack from unit i to unit j, inclusive, has ends[j + 1] - origins[i] tokens.
    origins = [end - repeated for end, repeated in zip(ends, shared, strict=False)]
    overheads = np.zeros(len(added))  # overheads[i] is the least waste of all packs up to one that starts at unit i
    best_starts: list[int] = []  # best_starts[j] is where the pack that ends with unit j should start
    best_overhead = 0.0
    for last, repeated in enumerate(shared):
        overheads[last] = best_overhead + repeated + PASS_COST
        # A unit may join a pack beyond the budget, if a new pack for it alone would be nearly as large.
        limit = max(budget, added[last] + (1 + SLACK) * repeated)
        earliest = bisect_left(origins, ends[last + 1] - limit, hi=last)
        latest_first = overheads[earliest : last + 1][::-1]  # so that a tie goes to the latest start
        start = last - int(latest_first.argmin())
        best_starts.append(start)
        best_overhead = overheads[start]
    cuts = [len(added)]
    while cuts[-1] > 0:
        cuts.append(best_starts[cuts[-1] - 1])
    return list(pairwise(reversed(cuts)))


def _build_tree(samples: Sequence[Sample], members: list[int], starts: list[int], size: int) -> Pack:
    ids, positions = np.empty((2, size), dtype=np.int64)
    ends = np.full(size, size)
    nodes = []
    path = np.empty(0, dtype=np.int64)  # where the tokens of the latest sample are in the tree
    filled = 0
    for index, shared in zip(members, starts, strict=True):
        inputs = _input_ids(samples[index])
        ends[path[shared:]] = filled  # the rest of the previous sample gets no more descendants
        new = np.arange(filled, filled + len(inputs) - shared)
        ids[new] = inputs[shared:]
        positions[new] = np.arange(shared, len(inputs))
        filled += len(new)
        path = np.concatenate([path[:shared], new])
        nodes.append(path[np.array(samples[index].positions) - 1])
    return Pack(members, nodes, ids, positions, ends, starts)


def pack_rows(samples: Sequence[Sample], budget: int) -> Iterator[Pack]:
    """Make packs of separate rows. The longest come first, so that rows of similar length are padded together."""

    def length(unit: Unit) -> int:
        return max(samples[index].positions[-1] for index in unit)

    units = deque(sorted(_units(samples), key=length, reverse=True))
    while units:
        members = units.popleft()
        width = length(members)
        while units and (len(members) + len(units[0])) * width <= budget:
            members += units.popleft()
        rows = [_input_ids(samples[index]) for index in members]
        ids = np.array([row + [0] * (width - len(row)) for row in rows])
        nodes = [row * width + np.array(samples[index].positions) - 1 for row, index in enumerate(members)]
        yield Pack(members, nodes, ids)


def pack_rounds(packer: Packer, samples: Sequence[Sample], budget: int, data_size: int) -> list[list[Pack]]:
    """Pack the samples for data parallelism, in rounds of `data_size` packs. The last round may have fewer.

    A round lasts as long as its largest pack. So the packs are made as small as they can be without adding a round, and
    those of similar size go together.
    """
    packs = list(packer(samples, budget))
    if data_size > 1:
        max_packs = math.ceil(len(packs) / data_size) * data_size
        # Search for the smallest budget that gives no more packs than that.
        low = 0
        high = min(budget, sum(pack.ids.size for pack in packs))
        while high - low > max(1, high // 32):
            middle = (low + high) // 2
            smaller = list(packer(samples, middle))
            if len(smaller) <= max_packs:
                packs = smaller
                high = middle
            else:
                low = middle
        packs.sort(key=lambda pack: pack.ids.size, reverse=True)
    return [packs[start : start + data_size] for start in range(0, len(packs), data_size)]
