"""Credit functions: a step's graded episodes in, by group; an advantage for each episode out."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Protocol

from atoll.core.records import Episode

Groups = Sequence[Sequence[Episode]]
# By episode id: one number for all of its trained tokens, or one for each, in the order they were sampled.
Advantages = Mapping[str, float | Sequence[float]]


class Credit(Protocol):
    def __call__(self, groups: Groups, /) -> Advantages: ...


def reward(episode: Episode) -> float:
    assert episode.reward is not None, "only graded episodes get credit"
    return episode.reward


def group_relative(groups: Groups, divide: bool = False) -> Advantages:
    """GRPO (Shao et al. 2024): reward − the group's mean, divided on request by its sample deviation."""
    advantages: dict[str, float] = {}
    for group in groups:
        rewards = [reward(episode) for episode in group]
        mean = statistics.mean(rewards)  # exact, so that equal rewards give exactly zero
        scale = statistics.stdev(rewards) + 1e-4 if divide and len(group) > 1 else 1.0
        advantages |= {episode.id: (reward(episode) - mean) / scale for episode in group}
    return advantages


def gae(values: Sequence[float], final_reward: float, lam: float, gamma: float = 1.0) -> list[float]:
    """Generalised advantage estimation (Schulman et al. 2016), with the reward on the last token."""
    advantages, running, ahead = [], 0.0, final_reward
    for value in reversed(values):
        running = ahead - value + gamma * lam * running
        advantages.append(running)
        ahead = gamma * value
    return advantages[::-1]


def from_critic(groups: Groups, lam: float | None = None, gamma: float = 1.0) -> Advantages:
    """One GAE over each episode's sampled tokens alone, across observations and compactions.

    Without `lam` it is SAO's length-adaptive `1 − 1 / (1.5 · L)`, for `L` sampled tokens.
    """
    advantages = {}
    for episode in (episode for group in groups for episode in group):
        values = [value for turn in episode.turns if turn.used for value in turn.values or ()]
        adaptive = 1 - 1 / (1.5 * max(1, len(values)))
        advantages[episode.id] = gae(values, reward(episode), adaptive if lam is None else lam, gamma)
    return advantages


def returns(episode: Episode, gamma: float = 1.0) -> list[float]:
    """The critic's targets: GAE's at λ = 1."""
    count = sum(len(turn.completion_ids) for turn in episode.turns if turn.used)
    return [reward(episode) * gamma ** (count - 1 - index) for index in range(count)]
