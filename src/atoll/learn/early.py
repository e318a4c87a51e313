"""Use gradients that were computed before a step's samples were all known.

A step's gradient is a sum over samples, so those of finished episodes can go forward and backward early. The step
takes that work only if it has the very same samples. Their weights may all have changed by one factor, since a weight
can depend on the mean length of the step's episodes.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from atoll.core.records import Sample


class Match(NamedTuple):
    indices: list[int]  # where each early sample is among the step's
    factor: float  # by which every weight has been multiplied since


def match(early: Sequence[Sample], final: Sequence[Sample]) -> Match | None:
    """Find the early samples among the step's. Return None if their gradient is not a part of the step's."""
    if not early or not all(sample.weight for sample in early):
        return None
    places: dict[Hashable, list[int]] = {}
    for index, sample in enumerate(final):
        places.setdefault(key_of(sample), []).append(index)
    candidates = [places.get(key_of(sample), []) for sample in early]
    # Equal samples may have different weights, so each of those that the first could be gives a factor to try.
    for factor in {final[index].weight / early[0].weight for index in candidates[0]} - {0.0}:
        found: dict[int, None] = {}
        for sample, indices in zip(early, candidates, strict=True):
            free = (index for index in indices if index not in found)
            index = next((index for index in free if math.isclose(final[index].weight, factor * sample.weight)), -1)
            if index < 0:
                break
            found[index] = None
        else:
            return Match(list(found), factor)
    return None


def key_of(sample: Sample) -> Hashable:
    """Return a key that is equal for samples which differ at most in their weight."""
    lists = (
        sample.ids,
        sample.positions,
        sample.logprobs,
        sample.targets,
        sample.reference,
        sample.old,
        sample.teacher,
    )
    others = (repr(sample.top), sample.pair, sample.temperature, sample.images, sample.grammars)
    return (*(tuple(values or ()) for values in lists), *others)
