"""MaxRL (arXiv 2602.02710): follow the gradient of the logarithm of each task's pass rate, so hard tasks count more.

    A = (reward − the group's mean reward) / the group's mean reward

Rewards `[1, 0, 0, 0]` give `[3, −1, −1, −1]`. The paper assumes that no reward is negative. Here the divisor is the
mean of the rewards' absolute values, so small differences between penalties stay small.
"""

from statistics import fmean
from typing import Literal

from atoll.algorithms.credit import Advantages, Credit, Groups, reward
from atoll.algorithms.grpo import GroupMethod, group_relative
from atoll.core.explanation import explain


def relative_to_mean(groups: Groups) -> Advantages:
    relative = group_relative(groups)
    advantages = {}
    for group in groups:
        rewards = [reward(episode) for episode in group]
        mean = fmean(map(abs, rewards))
        label = "That mean" if min(rewards) >= 0 else "The mean of the rewards' absolute values"
        for episode in group:
            advantages[episode.id] = relative[episode.id]
            if mean > 0:  # otherwise all rewards are equal, and the advantage is 0 already
                advantages[episode.id] /= mean
                explain(episode, "/", mean, label)
    return advantages


class MaxRl(GroupMethod):
    name: Literal["maxrl"] = "maxrl"
    """The preset."""

    def preset_credit(self, max_tokens: int) -> Credit:
        return relative_to_mean
