"""Credit assignment: the protocol of a credit function, and the arithmetic that several methods share."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Protocol

from atoll.core.explanation import explain
from atoll.core.records import Episode

# A step's graded root episodes, with one group for each task.
Groups = Sequence[Sequence[Episode]]
# By episode id: one number for all of its trained tokens, or one for each, in the order they were sampled.
Advantages = Mapping[str, float | Sequence[float]]
EQUAL = "equal rewards"  # the reason for rejecting a group whose advantages would all be zero
EPSILON = 1e-4  # added to a standard deviation before dividing by it


class Credit(Protocol):
    """A credit function turns the rewards of a step's episodes into advantages."""

    def __call__(self, groups: Groups, /) -> Advantages: ...


def reward(episode: Episode) -> float:
    """Return the grader's reward plus the rewards of the episode's turns."""
    assert episode.reward is not None, "only graded episodes get credit"
    return episode.reward + sum(turn.reward for turn in episode.turns if turn.used)


def constant(groups: Groups) -> Advantages:
    """Give every token an advantage of 1."""
    for group in groups:
        for episode in group:
            explain(episode, "=", 1.0, "Every token of an answer from a file counts alike")
    return {episode.id: 1.0 for group in groups for episode in group}


def centred(values: Sequence[float], divide: bool = False) -> list[float]:
    """Subtract the mean, and with `divide`, divide by the sample standard deviation."""
    mean, scale = mean_and_scale(values, divide)
    return [(value - mean) / scale for value in values]


def mean_and_scale(values: Sequence[float], divide: bool) -> tuple[float, float]:
    """Return what `centred` subtracts, and what it divides by."""
    mean = statistics.mean(values)  # exact, so that equal values give exactly zero
    return mean, statistics.stdev(values) + EPSILON if divide and len(values) > 1 else 1.0


def token_rewards(episode: Episode) -> list[float]:
    """Return a reward for each sampled token. A turn's is on its last token, and the grader's on the last of all."""
    assert episode.reward is not None, "only graded episodes get credit"
    rewards: list[float] = []
    for turn in episode.turns:
        if turn.used and turn.completion_ids:
            rewards += [0.0] * (len(turn.completion_ids) - 1) + [turn.reward]
    if rewards:
        rewards[-1] += episode.reward
    return rewards


def returns(episode: Episode, gamma: float = 1.0) -> list[float]:
    """Return, for each sampled token, the discounted sum of the rewards from that token on."""
    discounted = []
    total = 0.0
    for token_reward in reversed(token_rewards(episode)):
        total = token_reward + gamma * total
        discounted.append(total)
    return discounted[::-1]


def explained_returns(episode: Episode, gamma: float = 1.0) -> list[float]:
    """Return `returns`, and record how their mean comes to differ from the reward."""
    by_token = returns(episode, gamma)
    if by_token and not math.isclose(statistics.fmean(by_token), reward(episode), abs_tol=1e-9):
        discount = f", discounted by gamma = {gamma:g}" if gamma < 1 else ""
        explain(episode, "=", statistics.fmean(by_token), f"The mean over its tokens of the rewards to come{discount}")
    return by_token
