"""Give each rank its packs. Ranks compute in rounds, and each takes part in every round."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from atoll.core.records import Sample
from atoll.learn.pack import Pack, Packer, pack_rounds
from atoll.learn.ranks import Ranks

# Ranks that have no pack in a round compute this sample with zero weight, so that they take part in every collective.
DUMMY_SAMPLE = Sample([3, 4, 5], [2], [0.0], [0.0], [0])


class MicroBatch(NamedTuple):
    """What one rank computes in one round."""

    pack: Pack
    samples: list[Sample]  # those in the pack
    is_dummy: bool
    # The tokens of the round's largest pack. Ranks that exchange tokens must all compute their layers again in the
    # backward pass, or none of them, so that choice is made by this and not by their own packs.
    largest: int


def own_micro_batches(packer: Packer, samples: Sequence[Sample], budget: int, ranks: Ranks) -> list[MicroBatch]:
    """Return this rank's micro-batch for each round. A pipeline gets at least as many rounds as it has stages."""
    at_once = ranks.data_size * ranks.pipeline_size
    packs = [pack for together in pack_rounds(packer, samples, budget, at_once) for pack in together]
    rounds = math.ceil(len(packs) / ranks.data_size)
    if packs:
        rounds = max(rounds, ranks.pipeline_size)
    batches = []
    for number in range(rounds):
        of_round = packs[number * ranks.data_size : (number + 1) * ranks.data_size]
        largest = max((pack.ids.size for pack in of_round), default=0)
        if ranks.data_rank < len(of_round):
            pack = of_round[ranks.data_rank]
            batches.append(MicroBatch(pack, [samples[index] for index in pack.samples], False, largest))
        else:
            batches.append(MicroBatch(next(packer([DUMMY_SAMPLE], budget)), [DUMMY_SAMPLE], True, largest))
    return batches
