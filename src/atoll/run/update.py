"""One step's learning: episodes become samples, and the critic and the actor train on them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from atoll.core.errors import RunError, UserError, describe
from atoll.core.records import Episode, Sample
from atoll.credit.advantages import Groups, returns
from atoll.credit.samples import attach_values, to_samples, without_summaries
from atoll.credit.trees import inherited, nodes
from atoll.learn.actor import gap_by_lag
from atoll.learn.protocol import Learning
from atoll.model.weights import Digest, content_hash
from atoll.report.statistics import explained_variance
from atoll.run.placement import Placement
from atoll.run.recipe import Recipe


class Learners:
    """The named models of a run: the actor, and a critic and a reference if the algorithm needs them."""

    def __init__(self, recipe: Recipe, place: Placement) -> None:
        self.algorithm, self.with_critic = recipe.algorithm, recipe.with_critic
        self.credit = self.algorithm.build_credit()
        self.actor = place.actor()
        self.critic = place.critic() if place.trains and self.with_critic else None
        # With LoRA, the reference is the actor with its adapter off.
        self.reference = place.reference() if place.trains and self.algorithm.kl and not recipe.lora else None
        self.trained: dict[str, Learning] = {"actor": self.actor} | ({"critic": self.critic} if self.critic else {})

    def step(self, groups: Groups, version: int) -> dict[str, Any]:
        """Train from `version` to the next. Returns what the tape says of it."""
        try:
            return self._step(groups, version)
        except (RunError, UserError):
            raise
        except Exception as error:
            advice = ". Lower learner.micro_batch_tokens" if "memory" in describe(error).lower() else ""
            raise RunError(f"the learner failed: {describe(error)}{advice}") from error

    def _step(self, groups: Groups, version: int) -> dict[str, Any]:
        originals = nodes(groups)
        if not self.algorithm.train_summaries:
            groups = [[without_summaries(episode) for episode in group] for group in groups]
        episodes = nodes(groups)
        facts: dict[str, Any] = {}
        if self.critic and self.with_critic:
            facts["critic"] = self._fit_critic(self.critic, episodes)
        samples = []
        try:
            advantages = inherited(self.credit(groups), groups)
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
        if self.algorithm.kl:
            base = self.reference.score(samples) if self.reference else self.actor.score_base(samples)
            samples = [replace(sample, reference=logprobs) for sample, logprobs in zip(samples, base, strict=True)]
        update = vars(self.actor.step(samples)).copy()
        return facts | {"gap": gap_by_lag(samples, update.pop("scores"), version)} | update

    def _fit_critic(self, critic: Learning, episodes: Sequence[Episode]) -> dict[str, Any]:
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
        for name, learner in self.trained.items():
            learner.save(folder / name)

    def load(self, folder: Path) -> None:
        for name, learner in self.trained.items():
            learner.load(folder / name)

    def load_policy(self, folder: Path) -> dict[str, Any]:
        """The actor's weights alone. Returns what the tape says of them, read back from the model."""
        before = _hashes(self.actor)
        self.actor.load(folder / "actor", True)
        changed = sum(before[name] != each for name, each in _hashes(self.actor).items())
        return {"tensors": len(before), "changed": changed, "weights": trained_hash(self.actor)}

    def offload(self) -> None:
        for learner in filter(None, (self.actor, self.critic, self.reference)):
            learner.offload()

    def wake(self) -> None:
        for learner in filter(None, (self.actor, self.critic, self.reference)):
            learner.wake()

    def checkpoint_bytes(self) -> int:
        return sum(12 * math.prod(shape) for learner in self.trained.values() for shape in learner.shapes().values())


def trained_hash(learner: Learning) -> str:
    """Of the fp32 weights that train, so it is the same on any device and in any precision."""
    digest = Digest()
    for name in learner.shapes():
        digest.add(learner.read([name]))
    return digest.hex()


def _hashes(learner: Learning) -> dict[str, str]:
    return {name: content_hash(learner.read([name])) for name in learner.shapes()}


def value_samples(episodes: Sequence[Episode], gamma: float) -> list[Sample]:
    return [sample for episode in episodes for sample in to_samples(episode, returns(episode, gamma))]
