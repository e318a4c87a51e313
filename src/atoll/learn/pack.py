"""Pack samples into micro-batches, each a prefix tree in which a shared token appears once.

The sequences `a b c d` and `a b e f`, trained on their last two tokens, become:

    ids        a b c e      the last token of a sequence predicts nothing, so it is left out
    positions  0 1 2 2
    ends       4 4 3 4      one past each token's last descendant
    nodes      [1, 2] and [1, 3]      the tokens whose outputs predict `c d` and `e f`
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from atoll.core.records import Sample
from atoll.core.vision import keyed

# How far a tree may outgrow its budget, so that replies to a prompt which nearly fills it still share that prompt.
SLACK = 0.25
# What one more pass costs, in tokens: it reads every weight, and adds to every gradient.
PASS_COST = 32


@dataclass(frozen=True)
class Pack:
    """A tree, or with `ends` None a table of separate rows padded on the right."""

    samples: list[int]  # indices into the step's samples
    nodes: list[np.ndarray]  # for each of them, and each trained token, where in the flattened `ids` it is predicted
    ids: np.ndarray
    positions: np.ndarray | None = None
    ends: np.ndarray | None = None
    starts: list[int] | None = None  # for each sample, its tokens that are in the tree before it


def _context(sample: Sample) -> list[int]:
    return sample.ids[: sample.positions[-1]]


def _units(samples: Sequence[Sample]) -> list[list[int]]:
    """What may not be parted: the samples of a pair, or else one."""
    units: dict[tuple[bool, int], list[int]] = {}
    for index, sample in enumerate(samples):
        units.setdefault((False, index) if sample.pair is None else (True, sample.pair), []).append(index)
    return list(units.values())


def _shared(first: list[int], second: list[int]) -> int:
    common = min(len(first), len(second))
    different = np.flatnonzero(np.array(first[:common]) != np.array(second[:common]))
    return int(different[0]) if len(different) else common


def pack_trees(samples: Sequence[Sample], budget: int) -> Iterator[Pack]:
    """In sorted order the neighbours share most, and adding each one's new tokens walks the tree depth first."""
    contexts = [keyed(_context(sample), sample.images) for sample in samples]
    units = [sorted(unit, key=contexts.__getitem__) for unit in _units(samples)]
    units.sort(key=lambda unit: contexts[unit[0]])
    order = [index for unit in units for index in unit]
    shared = dict.fromkeys(order[:1], 0)  # for each sample, the tokens that it shares with the one before
    shared |= {index: _shared(contexts[before], contexts[index]) for before, index in pairwise(order)}
    added = [sum(len(contexts[index]) - shared[index] for index in unit) for unit in units]
    for start, stop in _cuts([shared[unit[0]] for unit in units], added, budget):
        first, *rest = (index for unit in units[start:stop] for index in unit)
        members = [(first, 0), *((index, shared[index]) for index in rest)]
        yield _tree(samples, members, shared[first] + sum(added[start:stop]))


def _cuts(shared: list[int], added: list[int], budget: int) -> list[tuple[int, int]]:
    """Divide a list of units into stretches that fit the budget, with the fewest tokens computed in all.

    Each unit shares some tokens with the one before, and adds some. A stretch must compute the shared tokens of its
    first unit again, so the best cuts lie between groups and not inside them.
    """
    ends = [0, *accumulate(added)]
    # The stretch from unit i to unit j has ends[j + 1] - origins[i] tokens.
    origins = [end - again for end, again in zip(ends, shared, strict=False)]
    costs, cheapest, starts = np.zeros(len(added)), 0.0, []
    for last, again in enumerate(shared):
        costs[last] = cheapest + again + PASS_COST  # of all that comes before a stretch that starts here
        # Past the budget, a unit may still join if starting afresh would make a pass nearly as large.
        limit = max(budget, added[last] + (1 + SLACK) * again)
        first = bisect_left(origins, ends[last + 1] - limit, hi=last)
        starts.append(last - int(costs[first : last + 1][::-1].argmin()))
        cheapest = costs[starts[-1]]
    cuts = [len(added)]
    while cuts[-1]:
        cuts.append(starts[cuts[-1] - 1])
    return list(pairwise(reversed(cuts)))


def _tree(samples: Sequence[Sample], members: list[tuple[int, int]], size: int) -> Pack:
    ids, positions = np.empty((2, size), dtype=np.int64)
    ends = np.full(size, size)
    path, used, nodes = np.empty(0, dtype=np.int64), 0, []
    for index, shared in members:
        context = _context(samples[index])
        new = np.arange(used, used + len(context) - shared)
        ends[path[shared:]] = used
        ids[new], positions[new] = context[shared:], np.arange(shared, len(context))
        path, used = np.concatenate([path[:shared], new]), used + len(new)
        nodes.append(path[np.array(samples[index].positions) - 1])
    return Pack([index for index, _ in members], nodes, ids, positions, ends, [shared for _, shared in members])


def pack_rows(samples: Sequence[Sample], budget: int) -> Iterator[Pack]:
    """Longest first, so that rows of like length are padded together."""
    units = deque(sorted(_units(samples), key=lambda unit: -max(samples[i].positions[-1] for i in unit)))
    while units:
        members = units.popleft()
        width = max(samples[i].positions[-1] for i in members)
        while units and (len(members) + len(units[0])) * width <= budget:
            members += units.popleft()
        ids = np.array([(_context(samples[i]) + [0] * width)[:width] for i in members])
        nodes = [row * width + np.array(samples[i].positions) - 1 for row, i in enumerate(members)]
        yield Pack(members, nodes, ids)


def deal(
    pack: Callable[[Sequence[Sample], int], Iterator[Pack]], samples: Sequence[Sample], budget: int, teams: int
) -> list[list[Pack]]:
    """Rounds of one pack for each team, though the last may lack some. A round lasts as long as its largest pack, so
    packs are made as small as they can be without adding a round, and those of like size go together."""
    packs = list(pack(samples, budget))
    if teams > 1:
        room, low, high = -(-len(packs) // teams) * teams, 0, min(budget, sum(each.ids.size for each in packs))
        while high - low > max(1, high // 32):
            middle = (low + high) // 2
            if len(smaller := list(pack(samples, middle))) <= room:
                packs, high = smaller, middle
            else:
                low = middle
        packs.sort(key=lambda each: -each.ids.size)
    return [packs[start : start + teams] for start in range(0, len(packs), teams)]
