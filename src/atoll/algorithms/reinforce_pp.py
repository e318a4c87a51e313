"""REINFORCE++ (Hu 2025): each token's return, whitened by the mean and deviation of all rewards in the step."""

import statistics
from typing import Literal

from pydantic import Field

from atoll.algorithms.base import Algorithm
from atoll.algorithms.credit import EPSILON, Advantages, Credit, Groups, returns, reward


def whitened(groups: Groups) -> Advantages:
    episodes = [episode for group in groups for episode in group]
    rewards = [reward(episode) for episode in episodes]
    mean = statistics.mean(rewards)
    scale = statistics.stdev(rewards) + EPSILON if len(rewards) > 1 else 1.0
    return {episode.id: [(value - mean) / scale for value in returns(episode)] for episode in episodes}


class ReinforcePp(Algorithm):
    name: Literal["reinforce_pp"] = "reinforce_pp"
    """The preset."""
    tasks_per_step: int = Field(default=32, ge=1)
    """Tasks trained in each step."""

    def preset_credit(self, max_tokens: int) -> Credit:
        return whitened
