"""Pack samples into micro-batches, each a prefix tree in which a shared token appears once.

The sequences `a b c d` and `a b e f`, trained on their last two tokens, become:

    ids        a b c e      the last token of a sequence predicts nothing, so it is left out
    positions  0 1 2 2
    ends       4 4 3 4      one past each token's last descendant
    nodes      [1, 2] and [1, 3]      the tokens whose outputs predict `c d` and `e f`
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from atoll.core.records import Sample


@dataclass(frozen=True)
class Pack:
    """A tree, or with `ends` None a table of separate rows padded on the right."""

    samples: list[int]  # indices into the step's samples
    nodes: list[np.ndarray]  # for each of them, and each trained token, where in the flattened `ids` it is predicted
    ids: np.ndarray
    positions: np.ndarray | None = None
    ends: np.ndarray | None = None


def _context(sample: Sample) -> list[int]:
    return sample.ids[: sample.positions[-1]]


def pack_trees(samples: Sequence[Sample], budget: int) -> Iterator[Pack]:
    """In sorted order the neighbours share most, and adding each one's new tokens walks the tree depth first."""
    members: list[tuple[int, int]] = []  # (sample, tokens shared with the one before)
    previous, size = np.empty(0, dtype=np.int64), 0
    for index in sorted(range(len(samples)), key=lambda i: _context(samples[i])):
        ids = np.array(_context(samples[index]))
        common = min(len(ids), len(previous))
        different = np.flatnonzero(ids[:common] != previous[:common])
        shared = int(different[0]) if len(different) else common
        new = len(ids) - shared
        # Past the budget, a sequence still joins if starting afresh would make a pass nearly as large.
        if members and size + new > max(budget, len(ids) * 1.1 if len(ids) > budget else 0):
            yield _tree(samples, members, size)
            members, shared, size = [], 0, 0
        members.append((index, shared))
        previous, size = ids, size + len(ids) - shared
    if members:
        yield _tree(samples, members, size)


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
    return Pack([index for index, _ in members], nodes, ids, positions, ends)


def pack_rows(samples: Sequence[Sample], budget: int) -> Iterator[Pack]:
    """Longest first, so that rows of like length are padded together."""
    order = sorted(range(len(samples)), key=lambda i: -samples[i].positions[-1])
    while order:
        width = samples[order[0]].positions[-1]
        count = max(1, budget // width)
        members, order = order[:count], order[count:]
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
