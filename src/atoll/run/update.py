"""One step's learning: episodes become samples, and the critic and the actor train on them."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from atoll.core.errors import RunError, describe
from atoll.core.records import Episode, Sample
from atoll.credit.advantages import Groups, returns
from atoll.credit.samples import attach_values, to_samples, without_summaries
from atoll.learn.actor import Actor, gap_by_lag
from atoll.learn.critic import Critic
from atoll.learn.learner import Learner
from atoll.model.hardware import Hardware
from atoll.model.network import Network
from atoll.report.statistics import explained_variance
from atoll.run.plan import Plan


class Learners:
    """The named models of a run: the actor, and the critic if the algorithm has one."""

    def __init__(self, plan: Plan, hardware: Hardware) -> None:
        recipe = plan.recipe
        self.algorithm, self.with_critic = recipe.algorithm, recipe.with_critic
        self.credit = self.algorithm.build_credit()
        self.actor = Actor(
            Network(plan.model, hardware),
            recipe.learner,
            loss=self.algorithm.build_loss(),
            lr=self.algorithm.lr,
            schedule=self.algorithm.schedule,
            clip=self.algorithm.max_grad_norm,
            temperature=recipe.sampling.temperature,
            skips_idle_rows=not self.algorithm.loss,
        )
        self.critic = make_critic(plan, hardware) if self.with_critic else None
        self.all: list[Learner] = [self.actor, *([self.critic] if self.critic else [])]

    def step(self, groups: Groups, version: int) -> dict[str, Any]:
        """Train from `version` to the next. Returns what the tape says of it."""
        try:
            return self._step(groups, version)
        except RunError:
            raise
        except Exception as error:
            advice = ". Lower learner.micro_batch_tokens" if "memory" in describe(error).lower() else ""
            raise RunError(f"the learner failed: {describe(error)}{advice}") from error

    def _step(self, groups: Groups, version: int) -> dict[str, Any]:
        originals = [episode for group in groups for episode in group]
        if not self.algorithm.train_summaries:
            groups = [[without_summaries(episode) for episode in group] for group in groups]
        episodes = [episode for group in groups for episode in group]
        facts: dict[str, Any] = {}
        if self.critic and self.with_critic:
            facts["critic"] = self._fit_critic(self.critic, episodes)
        samples = []
        try:
            advantages = self.credit(groups)
            for original, episode in zip(originals, episodes, strict=True):
                rows = to_samples(episode, advantages[episode.id])
                mean = fmean([target for row in rows for target in row.targets] or [0.0])
                original.advantage = mean if math.isfinite(mean) else None
                samples += rows
        except Exception as error:
            raise RunError(f"the credit function failed: {describe(error)}") from error

        if self.with_critic and version < self.with_critic.critic.warmup_steps:
            scores = dict(enumerate(self.actor.score(samples[:1])))
            return facts | {"skipped": "critic warm-up", "gap": gap_by_lag(samples, scores, version)}
        update = vars(self.actor.step(samples)).copy()
        return facts | {"gap": gap_by_lag(samples, update.pop("scores"), version)} | update

    def _fit_critic(self, critic: Critic, episodes: Sequence[Episode]) -> dict[str, Any]:
        assert self.with_critic
        samples = value_samples(episodes, self.with_critic.gamma)
        updates = [critic.step(samples) for _ in range(self.with_critic.critic.updates)]
        # The first update's values were computed before the critic had seen this batch.
        fresh = [(samples[index].targets, values) for index, values in updates[0].scores.items()]
        attach_values(episodes, critic.score(samples))
        return {
            "loss": updates[0].loss,
            "skipped": next((update.skipped for update in updates if update.skipped), None),
            "explained_variance": explained_variance(fresh, by_episode=False),
        }

    def save(self, folder: Path) -> None:
        for learner in self.all:
            learner.save(folder)

    def load(self, folder: Path) -> None:
        for learner in self.all:
            learner.load(folder)

    def checkpoint_bytes(self) -> int:
        return sum(12 * master.numel() for learner in self.all for master in learner.optimizer.masters.values())


def make_critic(plan: Plan, hardware: Hardware) -> Critic:
    recipe = plan.recipe
    assert recipe.with_critic
    settings = recipe.with_critic.critic
    return Critic(Network(plan.model, hardware), recipe.learner, settings, recipe.algorithm.max_grad_norm)


def value_samples(episodes: Sequence[Episode], gamma: float) -> list[Sample]:
    return [sample for episode in episodes for sample in to_samples(episode, returns(episode, gamma))]
