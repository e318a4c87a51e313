"""GRPO (Shao et al. 2024): several rollouts of one task are compared with each other.

    A = reward − the group's mean reward

With `divide_by_std`, A is divided by the group's standard deviation. The loss is PPO's, in `surrogate.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from atoll.algorithms.base import Algorithm
from atoll.algorithms.credit import EQUAL, Credit, Groups, mean_and_scale, reward
from atoll.core.explanation import explain
from atoll.core.records import Episode


def group_relative(
    groups: Groups, divide: bool = False, score: Callable[[Episode], float] = reward
) -> dict[str, float]:
    """Return each episode's score less its group's mean. With `divide`, also divide by the group's deviation."""
    advantages: dict[str, float] = {}
    for group in groups:
        scores = [score(episode) for episode in group]
        for index, episode in enumerate(group):
            # A penalty in `score` must not put a graded episode below one that crashed.
            if episode.crash and scores[index] > min(scores):
                scores[index] = min(scores)
                explain(episode, "=", scores[index], "A crash gets the lowest score of its group")
        mean, scale = mean_and_scale(scores, divide)
        for episode, own in zip(group, scores, strict=True):
            advantages[episode.id] = (own - mean) / scale
            explain(episode, "-", mean, f"The mean of the group's rollouts ({len(group)})")
            if divide:
                explain(episode, "/", scale, "Their standard deviation")
    return advantages


class GroupMethod(Algorithm):
    """The settings of every method that compares the rollouts of one task."""

    compares_across_tasks: ClassVar = False

    group_size: int = Field(default=8, ge=1)
    """Rollouts of each task."""
    drop_equal_groups: bool = False
    """Draw another task in place of one whose rewards are all equal."""

    @model_validator(mode="after")
    def _check_group_size(self) -> Self:
        if self.group_size == 1 and self.drop_equal_groups:
            raise ValueError("drop_equal_groups would drop every group of 1: raise group_size")
        return self

    @property
    def replaces_equal_groups(self) -> bool:
        return self.drop_equal_groups

    def rejects(self, group: list[Episode]) -> str | None:
        all_equal = len({reward(episode) for episode in group}) == 1
        return EQUAL if self.drop_equal_groups and all_equal else None


class GrpoVariant(GroupMethod):
    """The settings of GRPO, and of the methods that start from its advantage."""

    divide_by_std: bool = False
    """Divide advantages by their group's standard deviation."""

    def unused_keys(self) -> dict[str, str]:
        return super().unused_keys() | self.credit_keys("divide_by_std")

    def preset_credit(self, max_tokens: int) -> Credit:
        return partial(group_relative, divide=self.divide_by_std)


class Grpo(GrpoVariant):
    name: Literal["grpo"] = "grpo"
    """The preset."""
