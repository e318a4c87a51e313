"""DAPO (Yu et al. 2025): GRPO with a higher upper clip, no groups of equal rewards, and a penalty on long replies."""

from functools import partial
from typing import ClassVar, Literal

from pydantic import Field

from atoll.algorithms.credit import Credit, reward
from atoll.algorithms.grpo import GrpoVariant, group_relative
from atoll.core.explanation import explain
from atoll.core.records import Episode


def length_penalised(episode: Episode, limit: int, margin: float) -> float:
    """Return the reward, less a penalty that rises from 0 to 1 over the last `margin` of the token limit."""
    if not margin:
        return reward(episode)
    longest = max((len(turn.completion_ids) for turn in episode.turns if turn.used), default=0)
    penalty = max(0.0, longest / limit - (1 - margin)) / margin
    if penalty:
        explain(episode, "-", penalty, f"The penalty for a reply of {longest} tokens, near the limit of {limit}")
    return reward(episode) - penalty


class Dapo(GrpoVariant):
    default_bounds: ClassVar = (0.8, 1.28)

    name: Literal["dapo"] = "dapo"
    """The preset."""
    divide_by_std: bool = True
    """Divide advantages by their group's standard deviation."""
    drop_equal_groups: bool = True
    """Draw another task in place of one whose rewards are all equal."""
    length_margin: float = Field(default=0.2, ge=0, le=1)
    """Over this last share of `sampling.max_tokens`, a penalty on the longest turn rises from 0 to 1."""

    def unused_keys(self) -> dict[str, str]:
        return super().unused_keys() | self.credit_keys("length_margin")

    def preset_credit(self, max_tokens: int) -> Credit:
        score = partial(length_penalised, limit=max_tokens, margin=self.length_margin)
        return partial(group_relative, divide=self.divide_by_std, score=score)
