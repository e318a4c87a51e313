"""Dr. GRPO (Liu et al. 2025): GRPO without its two normalisations.

Advantages are not divided by the group's deviation, and an episode's loss is divided by a constant,
`sampling.max_tokens`, and not by its own length.
"""

from typing import ClassVar, Literal

from atoll.algorithms.credit import Credit
from atoll.algorithms.grpo import GroupMethod, group_relative


class DrGrpo(GroupMethod):
    mean: ClassVar = "constant"

    name: Literal["dr_grpo"] = "dr_grpo"
    """The preset."""

    def preset_credit(self, max_tokens: int) -> Credit:
        return group_relative
