"""GiGPO (Feng et al. 2025): GRPO's advantage for the episode, plus an advantage for each turn.

A turn's discounted return is compared with those of the group's other turns that followed the same observation.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from pydantic import Field

from atoll.algorithms.credit import Advantages, Credit, Groups, centred
from atoll.algorithms.explanations import mean_advantage
from atoll.algorithms.grpo import GrpoVariant, group_relative
from atoll.core.explanation import explain
from atoll.core.records import Episode, Turn

TurnKey = tuple[str, int]  # an episode's id, and the index of one of its used turns


def group_in_group(groups: Groups, gamma: float = 0.95, divide: bool = False) -> Advantages:
    of_episode = group_relative(groups, divide)
    advantages = {}
    for group in groups:
        of_turn = _turn_advantages(group, gamma, divide)
        for episode in group:
            turns = enumerate(_used_turns(episode))
            by_token = [of_turn[episode.id, index] for index, turn in turns for _ in turn.completion_ids]
            advantages[episode.id] = [of_episode[episode.id] + advantage for advantage in by_token]
            label = "How its turns compare with the group's other turns after the same observation, on average"
            explain(episode, "+", mean_advantage(by_token), label)
    return advantages


def _turn_advantages(group: Sequence[Episode], gamma: float, divide: bool) -> dict[TurnKey, float]:
    returns_by_state: dict[object, dict[TurnKey, float]] = {}
    for episode in group:
        turns = _used_turns(episode)
        future_return = episode.reward or 0.0
        for index in reversed(range(len(turns))):
            future_return += turns[index].reward
            returns_by_state.setdefault(_state_before(turns, index), {})[episode.id, index] = future_return
            future_return *= gamma
    advantages: dict[TurnKey, float] = {}
    for returns in returns_by_state.values():
        advantages.update(zip(returns, centred(list(returns.values()), divide), strict=True))
    return advantages


def _state_before(turns: list[Turn], index: int) -> object:
    if index > 0 and turns[index - 1].observation:
        return turns[index - 1].observation
    # An agent with tools of its own shows us only the new part of its prompt.
    return (*turns[index].new_ids, *turns[index].images)


def _used_turns(episode: Episode) -> list[Turn]:
    return [turn for turn in episode.turns if turn.used]


class Gigpo(GrpoVariant):
    name: Literal["gigpo"] = "gigpo"
    """The preset."""
    gamma: float = Field(default=0.95, gt=0, le=1)
    """The discount for each turn."""

    def unused_keys(self) -> dict[str, str]:
        return super().unused_keys() | self.credit_keys("gamma")

    def preset_credit(self, max_tokens: int) -> Credit:
        return partial(group_in_group, gamma=self.gamma, divide=self.divide_by_std)
