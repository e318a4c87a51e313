"""RLOO (Ahmadian et al. 2024): `A = reward − the mean reward of the group's other rollouts`."""

from typing import Literal

from atoll.algorithms.credit import Advantages, Credit, Groups
from atoll.algorithms.grpo import GroupMethod, group_relative
from atoll.core.explanation import explain


def leave_one_out(groups: Groups) -> Advantages:
    """Return RLOO's advantages. In a group of n, they are GRPO's times `n / (n − 1)`."""
    relative = group_relative(groups)
    advantages = {}
    for group in groups:
        for episode in group:
            advantages[episode.id] = relative[episode.id] * len(group) / max(1, len(group) - 1)
            explain(episode, "*", len(group) / max(1, len(group) - 1), "n / (n − 1), which leaves it out of that mean")
    return advantages


class Rloo(GroupMethod):
    name: Literal["rloo"] = "rloo"
    """The preset."""

    def preset_credit(self, max_tokens: int) -> Credit:
        return leave_one_out
