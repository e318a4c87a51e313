"""REINFORCE++ (Hu 2025): each token's return, whitened by the mean and deviation of all rewards in the step."""

from typing import Literal

from pydantic import Field

from atoll.algorithms.base import Algorithm
from atoll.algorithms.credit import Advantages, Credit, Groups, explained_returns, mean_and_scale, reward
from atoll.core.explanation import explain


def whitened(groups: Groups) -> Advantages:
    episodes = [episode for group in groups for episode in group]
    mean, scale = mean_and_scale([reward(episode) for episode in episodes], divide=True)
    advantages = {}
    for episode in episodes:
        advantages[episode.id] = [(value - mean) / scale for value in explained_returns(episode)]
        explain(episode, "-", mean, f"The mean reward of the step's episodes ({len(episodes)})")
        explain(episode, "/", scale, "Their standard deviation")
    return advantages


class ReinforcePp(Algorithm):
    name: Literal["reinforce_pp"] = "reinforce_pp"
    """The preset."""
    tasks_per_step: int = Field(default=32, ge=1)
    """Tasks trained in each step."""

    def preset_credit(self, max_tokens: int) -> Credit:
        return whitened
