"""One training step: `assign_credit` turns episodes into samples, and `train` updates the actor on them.

Both block, so they run on the learner's thread.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from atoll.algorithms.base import Algorithm
from atoll.algorithms.credit import Advantages, Credit, Groups
from atoll.algorithms.explanations import attach_explanation, mean_advantage
from atoll.algorithms.hints import as_trained, unhinted, with_hinted
from atoll.algorithms.samples import (
    attach_advantages,
    attach_values,
    to_samples,
    value_samples,
    weigh_by_episode,
    with_capped_advantages,
    with_field,
    without_experts,
    without_summaries,
)
from atoll.algorithms.trees import nodes, with_inherited
from atoll.core.errors import RunError, describe
from atoll.core.explanation import recording
from atoll.core.records import Episode, Sample
from atoll.learn import early
from atoll.learn.actor import gap_by_lag
from atoll.learn.losses import masked_share
from atoll.learn.protocol import Disagreement, Update
from atoll.report.statistics import explained_variance
from atoll.run.learners import Learners, as_run_error
from atoll.run.metrics import ActorMetrics, CriticMetrics, StepMetrics
from atoll.store.checkpoints import Checkpoint


@dataclass(frozen=True)
class StepSamples:
    """A step's episodes after credit assignment."""

    mini_batches: list[list[Sample]] = field(default_factory=list)
    critic: CriticMetrics | None = None  # the critic is fitted first, since its values give the advantages
    replayed: int | None = None  # how many successes are trained again, with `algorithm.replay`
    sampled_tokens: int = 0
    seconds: float = 0.0  # the time that credit assignment took


@as_run_error()
def assign_credit(learners: Learners, groups: Groups, credit: Credit, replayed: Sequence[Episode] = ()) -> StepSamples:
    """Compute advantages, and build the mini-batches. Advantages and values are also stored on the episodes.

    The `replayed` successes are trained beside the groups.
    """
    started = time.monotonic()
    algorithm = learners.algorithm
    trained = [[_trained_part(algorithm, root) for root in group] for group in groups]
    critic = _fit_critic(learners, nodes(unhinted(trained))) if learners.critic else None

    with recording() as explained:
        advantages, samples_of = _samples_by_episode(algorithm, trained, credit)
    for episode, part in zip(nodes(groups), nodes(trained), strict=True):
        attach_advantages(episode, part, samples_of[part.id])
        returned = mean_advantage(advantages[part.id])
        attach_explanation(episode, part, explained.get(part.id, ()), returned, bool(algorithm.cap_truncated))

    # A replayed episode may be from this very step, so it needs an id of its own.
    again = [[_trained_part(algorithm, replace(episode, id=f"{episode.id} again"))] for episode in replayed]
    for episode in nodes(again):
        samples_of[episode.id] = _replayed_samples(algorithm, episode)

    mini_batches = []
    for start in range(algorithm.mini_batches):
        share = slice(start, None, algorithm.mini_batches)
        mini_batches.append(_mini_batch(learners, trained[share] + again[share], samples_of))
    return StepSamples(
        mini_batches=mini_batches,
        critic=critic,
        replayed=len(replayed) if algorithm.replay else None,
        sampled_tokens=sum(len(turn.completion_ids) for episode in nodes(groups) for turn in episode.turns),
        seconds=time.monotonic() - started,
    )


@as_run_error()
def samples_of_group(learners: Learners, group: Sequence[Episode]) -> list[Sample]:
    """Return one group's samples, if its credit needs no other group. Their weights lack a factor of the whole step."""
    algorithm = learners.algorithm
    trained = [[_trained_part(algorithm, root) for root in group]]
    _, samples_of = _samples_by_episode(algorithm, trained, learners.credit)
    return _mini_batch(learners, trained, samples_of, mean_tokens=1.0)


@as_run_error()
def train_early(learners: Learners, samples: list[Sample]) -> None:
    """Run the forward and backward passes of some samples of the coming step."""
    if learners.algorithm.needs_reference or learners.teacher:
        scored = _with_targets(learners, samples)
        learners.early_targets.update(zip(map(early.key_of, samples), scored, strict=True))
    learners.actor.accumulate(_with_targets(learners, samples))  # with the very scores that the step will get


@as_run_error()
def train(learners: Learners, samples: StepSamples, version: int) -> StepMetrics:
    """Train the actor from `version` to the next."""
    first_batch = samples.mini_batches[0]
    if version < learners.warmup_steps:
        gap = _gap_of_first_row(learners, first_batch, version)
        return StepMetrics(critic=samples.critic, skipped="critic warm-up", gap=gap)
    # An update scores only the rows that have a gradient. Hinted or replayed ones say nothing of the sampler.
    with_gradient = [sample for sample in first_batch if any(sample.targets)]
    misses_sampler = with_gradient and first_batch[0].versions and not any(row.versions for row in with_gradient)
    fallback_gap = _gap_of_first_row(learners, first_batch, version) if misses_sampler else {}

    with_targets = [_with_targets(learners, batch) for batch in samples.mini_batches]
    learners.early_targets.clear()
    batches, updates = _update_actor(learners, with_targets)
    gap = gap_by_lag(first_batch, updates[0].scores, version) or fallback_gap
    count = len(samples.mini_batches)
    return StepMetrics(
        actor=_actor_metrics(learners.algorithm, batches, updates),
        critic=samples.critic,
        replayed=samples.replayed,
        skipped=_why_skipped(updates),
        skipped_batches=[_why_skipped(updates[start::count]) for start in range(count)],
        gap=_with_disagreement(gap, updates[0].disagreement, version),
    )


class RunOptimizer:
    """The optimizer's step as the loop sees it. `islands.py` wraps it with an outer sync.

    `step` and `save` block, so they are called on the learner's thread.
    """

    def __init__(self, learners: Learners) -> None:
        self.learners = learners

    async def start(self, version: int, resume: Checkpoint | None) -> None:
        """Prepare for the first step. Any checkpoint has been loaded by now."""

    def step(self, samples: StepSamples, version: int) -> StepMetrics:
        return train(self.learners, samples, version)

    def should_stop(self, version: int) -> bool:
        """Return whether training ends before the recipe's steps are done."""
        return False

    async def finish(self, version: int) -> bool:
        """Do what is left after the last step. Return whether this may have changed the weights."""
        return False

    def save(self, folder: Path) -> None:
        self.learners.save(folder)


def _trained_part(algorithm: Algorithm, root: Episode) -> Episode:
    """Return a view of the episode with only what is trained on."""
    episode = as_trained(root)
    return episode if algorithm.train_summaries else without_summaries(episode)


def _replayed_samples(algorithm: Algorithm, episode: Episode) -> list[Sample]:
    """A replayed success stands for its whole group, so its advantage is the size of a group."""
    samples = with_capped_advantages(episode, to_samples(episode, algorithm.group_size))
    return [replace(sample, temperature=algorithm.replay_temperature) for sample in samples]


def _samples_by_episode(
    algorithm: Algorithm, trained: Groups, credit: Credit
) -> tuple[Advantages, dict[str, list[Sample]]]:
    samples_of: dict[str, list[Sample]] = {}
    try:
        advantages = with_inherited(with_hinted(trained, credit), trained)
        for episode in nodes(trained):
            samples = to_samples(episode, advantages[episode.id])
            if algorithm.needs_rewards:
                samples = with_capped_advantages(episode, samples, bool(algorithm.cap_truncated))
            samples_of[episode.id] = samples
    except Exception as error:
        raise RunError(f"the credit function failed: {describe(error)}") from error
    return advantages, samples_of


def _fit_critic(learners: Learners, episodes: Sequence[Episode]) -> CriticMetrics:
    """Train the critic on the episodes' returns, and then store its values on their turns."""
    assert learners.critic and learners.critic_method
    samples = value_samples(episodes, learners.critic_method.gamma)
    updates = [learners.update(learners.critic, samples) for _ in range(learners.critic_method.critic.updates)]
    # The first update's values were computed before the critic had seen this batch.
    predictions = [(samples[index].targets, values) for index, values in updates[0].scores.items()]
    attach_values(episodes, learners.critic.score(samples))
    return CriticMetrics(
        loss=updates[0].loss,
        skipped=next((update.skipped for update in updates if update.skipped), None),
        explained_variance=explained_variance(predictions, by_episode=False),
    )


def _mini_batch(
    learners: Learners, groups: Groups, samples_of: dict[str, list[Sample]], mean_tokens: float | None = None
) -> list[Sample]:
    algorithm = learners.algorithm
    episodes = []
    for number, group in enumerate(groups):
        for episode in nodes([group]):
            samples = samples_of[episode.id]
            episodes.append([replace(sample, pair=number) for sample in samples] if algorithm.paired else samples)
    if algorithm.mean == "token":
        return [sample for samples in episodes for sample in samples]
    return weigh_by_episode(episodes, learners.max_tokens if algorithm.mean == "constant" else None, mean_tokens)


def _with_targets(learners: Learners, samples: list[Sample]) -> list[Sample]:
    """Add what the loss needs from the reference model and the teacher, unless `train_early` has asked them."""
    if not learners.early_targets:
        return _with_new_targets(learners, samples)
    known = [learners.early_targets.get(early.key_of(sample)) for sample in samples]
    unknown = [sample for sample, earlier in zip(samples, known, strict=True) if not earlier]
    new = iter(_with_new_targets(learners, unknown) if unknown else ())
    pairs = zip(samples, known, strict=True)
    return [replace(earlier, weight=sample.weight) if earlier else next(new) for sample, earlier in pairs]


def _with_new_targets(learners: Learners, samples: list[Sample]) -> list[Sample]:
    if learners.algorithm.needs_reference:
        samples = with_field(samples, "reference", learners.score_reference(samples))
    if not learners.teacher:
        return samples
    taught = learners.teacher.with_targets(without_experts(samples))
    return with_field(taught, "experts", [sample.experts for sample in samples])


def _update_actor(learners: Learners, mini_batches: list[list[Sample]]) -> tuple[list[list[Sample]], list[Update]]:
    """Make every update of the step. Return the batch and the result of each."""
    actor, algorithm = learners.actor, learners.algorithm
    first, *others = mini_batches
    # Later updates need the log-probabilities from before the first. The first update gives those of its own batch.
    others = [_with_old(algorithm, batch, actor.score(batch)) for batch in others]
    updates = [learners.update(actor, first)]
    first = _with_old(algorithm, first, [updates[0].scores.get(index) for index in range(len(first))])

    batches = [first, *others] * algorithm.epochs
    updates += [learners.update(actor, batch) for batch in batches[1:]]
    return batches, updates


def _why_skipped(updates: list[Update]) -> str | None:
    """Return why none of these updates moved the weights, or None if one did."""
    return updates[0].skipped if all(update.skipped for update in updates) else None


def _with_old(algorithm: Algorithm, samples: list[Sample], scores: Sequence[list[float] | None]) -> list[Sample]:
    """Add the old log-probabilities. A hinted or replayed row gets none, so that its ratio stays 1."""
    pairs = zip(samples, scores, strict=True)
    return [replace(sample, old=old) if sample.logprobs or algorithm.offline else sample for sample, old in pairs]


def _gap_of_first_row(learners: Learners, samples: list[Sample], version: int) -> dict[str, dict]:
    """Compare the learner's log-probabilities with the sampler's, on one row."""
    return gap_by_lag(samples, dict(enumerate(learners.actor.score(samples[:1]))), version)


def _with_disagreement(gap: dict[str, dict], disagreement: Disagreement, version: int) -> dict[str, dict]:
    """Add to each lag's gap the share of choices of experts on which the learner and the sampler differ."""
    by_lag = {str(version - sampled_by): {"experts": share} for sampled_by, share in disagreement.items()}
    return {lag: figures | by_lag.get(lag, {}) for lag, figures in gap.items()}


def _actor_metrics(algorithm: Algorithm, batches: list[list[Sample]], updates: list[Update]) -> ActorMetrics:
    losses = [update.loss for update in updates if update.loss is not None]
    norms = [update.grad_norm for update in updates if update.grad_norm is not None]
    known_to_mask = algorithm.masks_tokens and algorithm.loss is None
    return ActorMetrics(
        loss=fmean(losses) if losses else None,
        grad_norm=fmean(norms) if norms else None,
        masked=masked_share(algorithm.preset_loss(), batches, updates) if known_to_mask else None,
        tokens=sum(update.tokens for update in updates),
        flat_tokens=sum(update.flat_tokens for update in updates),
        computed_tokens=sum(update.computed_tokens for update in updates),
        early_tokens=updates[0].early_tokens,
        updates=sum(not update.skipped for update in updates),
    )
