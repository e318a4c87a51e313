"""Divide an unloaded model among a learner's ranks, or refuse one that cannot be divided as the settings ask.

Nothing here communicates, so `atoll doctor` can try it in one process.
"""

from typing import NamedTuple

from atoll.core.errors import UserError
from atoll.learn.expert_parallel import split_experts
from atoll.learn.ranks import Ranks
from atoll.learn.stages import stages_of_weights
from atoll.learn.tensor_parallel import split_layers
from atoll.model.network import Network


class Division(NamedTuple):
    stages: dict[str, list[int]]  # the pipeline stages that have each weight
    splits: dict[str, int]  # for each weight that is split, the dimension on which it is


def divide(network: Network, ranks: Ranks) -> Division:
    """Shrink the layers to this rank's slices and experts."""
    if not network.layers():
        raise UserError(f"model {network.folder}: its layers cannot be found, so it cannot be sharded")
    if ranks.context_size > 1 and not network.shares_prefixes:
        kind = type(network.model).__name__
        raise UserError(f"learner.context_parallel needs plain attention in every layer, which {kind} lacks")
    stages = stages_of_weights(network, ranks.pipeline_size)
    splits: dict[str, int] = {}
    if ranks.tensor_size > 1:
        splits |= split_layers(network, ranks)
    if ranks.expert_size > 1:
        splits |= split_experts(network, ranks)
    return Division(stages, splits)
