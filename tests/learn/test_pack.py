import random
from itertools import combinations, pairwise

import pytest

from atoll.learn.pack import PASS_COST, pack_trees
from tests.support.tensors import sample


def group(prompt, count, length):
    return [sample(prompt + [n] * length, range(len(prompt), len(prompt) + length)) for n in range(count)]


def test_groups_that_fit_a_micro_batch_are_not_cut_to_fill_it():
    system = [9] * 20
    samples = [each for task in range(3) for each in group(system + [task] * 100, 4, 21)]
    packs = list(pack_trees(samples, 350))
    assert [pack.samples for pack in packs] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert [pack.ids.size for pack in packs] == [200] * 3


@pytest.mark.parametrize("seed", range(10))
def test_no_other_cuts_compute_fewer_tokens(seed):
    rng, budget = random.Random(seed), 400
    samples = [
        each
        for task in range(3)
        for each in group([9] * 30 + [task] * rng.randrange(20, 150), 3, rng.randrange(20, 120))
    ]

    def size(start, stop):
        return len({tuple(each.ids[:n]) for each in samples[start:stop] for n in range(1, len(each.ids))})

    sizes = {pair: size(*pair) for pair in combinations(range(10), 2)}
    ways = [
        [sizes[pair] for pair in pairwise([0, *cuts, 9])] for n in range(9) for cuts in combinations(range(1, 9), n)
    ]
    fewest = min(sum(way) + PASS_COST * len(way) for way in ways if max(way) <= budget)
    found = [pack.ids.size for pack in pack_trees(samples, budget)]
    assert max(found) <= budget and sum(found) + PASS_COST * len(found) == fewest
