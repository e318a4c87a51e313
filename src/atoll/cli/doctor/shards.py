"""Estimate what one rank of a sharded learner holds of a model's weights."""

import math
from collections import Counter
from typing import NamedTuple

from atoll.learn.settings import LearnerSettings
from atoll.learn.stages import layers_by_stage
from atoll.model.size import Weight

# Master weights, gradients and Adam's two moments are all fp32.
OPTIMIZER_BYTES = 16


class Share(NamedTuple):
    """The bytes on the fullest rank of one pipeline stage."""

    shards: float  # with their gradients and Adam's state
    gathered: float  # the weights that FSDP has made whole at one time in a pass, with their gradients


def shares_by_stage(weights: list[Weight], settings: LearnerSettings, ranks: int, itemsize: int) -> list[Share]:
    layers = 1 + max(weight.layer or 0 for weight in weights)
    by_stage = layers_by_stage(layers, settings.pipeline_parallel or 1)
    shares = []
    for stage, own_layers in enumerate(by_stage):
        is_last = stage == len(by_stage) - 1
        own = [weight for weight in weights if _is_on_stage(weight, own_layers, stage == 0, is_last)]
        shares.append(_share(own, settings, ranks // len(by_stage), itemsize))
    return shares


def _is_on_stage(weight: Weight, layers: range, is_first: bool, is_last: bool) -> bool:
    if weight.layer is not None:
        return weight.layer in layers
    if weight.is_embedding:
        return is_first or (is_last and weight.is_head)
    return is_last


def _share(weights: list[Weight], settings: LearnerSettings, ranks: int, itemsize: int) -> Share:
    shards = 0.0
    # Both of these are by layer, where None stands for the weights outside the layers.
    whole: Counter[int | None] = Counter()
    gradients: Counter[int | None] = Counter()
    for weight in weights:
        slices = _slices(weight, settings)
        # FSDP gives a rank whole rows, so the ranks beyond the number of experts do not make a shard smaller.
        rows = weight.shape[0] if weight.shape else 1
        values = weight.shape.numel() / rows * math.ceil(rows / ranks)
        shards += values * (OPTIMIZER_BYTES if weight.trains else itemsize)
        whole[weight.layer] += weight.shape.numel() // slices * itemsize
        if weight.trains:
            gradients[weight.layer] += weight.shape.numel() // slices * (itemsize + 4)  # it is reduced in fp32
    outside = whole.pop(None, 0) + gradients.pop(None, 0)
    # While one layer is computed, the next is being gathered.
    return Share(shards, outside + 2 * max(whole.values(), default=0) + max(gradients.values(), default=0))


def _slices(weight: Weight, settings: LearnerSettings) -> int:
    """Return the number of slices into which a weight stays split while it is computed with."""
    if weight.is_expert and (settings.expert_parallel or 1) > 1:
        return settings.expert_parallel or 1
    return 1 if weight.layer is None else settings.tensor_parallel
