"""PPO (Schulman et al. 2017): advantages come from a critic, by GAE. The loss is the one in `surrogate.py`."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from pydantic import Field

from atoll.algorithms.base import Algorithm
from atoll.algorithms.credit import Advantages, Credit, Groups, explained_returns, token_rewards
from atoll.algorithms.explanations import mean_advantage
from atoll.core.explanation import explain
from atoll.core.records import Episode
from atoll.learn.settings import CriticSettings


def gae(values: Sequence[float], rewards: Sequence[float], lam: float, gamma: float = 1.0) -> list[float]:
    """Return each token's generalised advantage estimate (Schulman et al. 2016)."""
    advantages = []
    advantage = 0.0
    next_value = 0.0
    for value, reward in zip(reversed(values), reversed(rewards), strict=True):
        td_error = reward + gamma * next_value - value
        advantage = td_error + gamma * lam * advantage
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]


def token_values(episode: Episode) -> list[float]:
    """Return the critic's value for each sampled token."""
    return [value for turn in episode.turns if turn.used for value in turn.values or ()]


def from_critic(groups: Groups, lam: float | None = None, gamma: float = 1.0) -> Advantages:
    """Run one GAE over each episode's sampled tokens, across observations and compactions.

    Without `lam`, λ is SAO's length-adaptive `1 − 1 / (1.5 · L)`, for `L` sampled tokens.
    """
    advantages = {}
    for group in groups:
        for episode in group:
            values = token_values(episode)
            adaptive = 1 - 1 / (1.5 * max(1, len(values)))
            used_lam = adaptive if lam is None else lam
            advantages[episode.id] = gae(values, token_rewards(episode), used_lam, gamma)
            _explain(episode, values, advantages[episode.id], used_lam, gamma)
    return advantages


def _explain(episode: Episode, values: list[float], advantages: list[float], lam: float, gamma: float) -> None:
    """With λ = 1, a token's advantage is its return less its value. What a lower λ changes is one more term."""
    mean_return = mean_advantage(explained_returns(episode, gamma))
    mean_value = mean_advantage(values)
    explain(episode, "-", mean_value, "The critic's value, which is the reward that it expected, on average")
    if lam < 1:
        change = mean_advantage(advantages) - (mean_return - mean_value)
        label = f"GAE with λ = {lam:.3g}, which trusts the critic's later values in place of some of the reward"
        explain(episode, "+", change, label)


class CriticMethod(Algorithm):
    """The settings of every method that trains a critic."""

    tasks_per_step: int = Field(default=32, ge=1)
    """Tasks trained in each step."""
    gae_lambda: float | None = Field(default=None, ge=0, le=1)
    """GAE's λ. By default `1 − 1/(1.5 L)`, for an episode of `L` sampled tokens."""
    gamma: float = Field(default=1.0, gt=0, le=1)
    """The discount for each sampled token."""
    critic: CriticSettings = CriticSettings()

    def unused_keys(self) -> dict[str, str]:
        return super().unused_keys() | self.credit_keys("gae_lambda")

    def crash_reward(self, threshold: float) -> float:
        usual = super().crash_reward(threshold)
        low, high = self.critic.reward_range or (0.0, 1.0)
        if self.critic.head == "hl_gauss" and not low <= usual < high:
            return low  # this head refuses a return outside its range
        return usual

    def preset_credit(self, max_tokens: int) -> Credit:
        return partial(from_critic, lam=self.gae_lambda, gamma=self.gamma)


class Ppo(CriticMethod):
    name: Literal["ppo"] = "ppo"
    """The preset."""
