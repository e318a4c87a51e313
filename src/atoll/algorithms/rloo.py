"""RLOO (Ahmadian et al. 2024): `A = reward − the mean reward of the group's other rollouts`."""

from typing import Literal

from atoll.algorithms.credit import Advantages, Credit, Groups
from atoll.algorithms.grpo import GroupMethod, group_relative


def leave_one_out(groups: Groups) -> Advantages:
    """In a group of n, this is GRPO's advantage times `n / (n − 1)`."""
    relative = group_relative(groups)
    return {each.id: relative[each.id] * len(group) / max(1, len(group) - 1) for group in groups for each in group}


class Rloo(GroupMethod):
    name: Literal["rloo"] = "rloo"
    """The preset."""

    def preset_credit(self, max_tokens: int) -> Credit:
        return leave_one_out
