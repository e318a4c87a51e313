"""Recommend a learning rate from how far a trial step moves the policy on tasks that it did not train on.

Adam's first update moves every weight by the learning rate, and the KL divergence grows with the square of that. So

    recommended rate = the trial's rate × √(TARGET_KL / the trial's KL)

A warm-up makes the first update smaller, and so allows a higher rate.
"""

import math
from collections.abc import Callable
from statistics import fmean

from atoll.algorithms.base import Algorithm
from atoll.algorithms.credit import Groups
from atoll.algorithms.samples import to_samples
from atoll.algorithms.trees import nodes
from atoll.core.records import Check
from atoll.run.learners import Learners

# In nats for each sampled token. `docs/benchmarks.md` compares its advice with rates that were found by training.
TARGET_KL = 0.05
# Weights in bf16 round most of a smaller update away.
LOWEST_TRIAL_RATE = 1e-5
# On noisy gradients, Adam's later updates are about a quarter of its first: √((1 − β₁) / (1 + β₁)) with β₁ = 0.9.
MAX_GAIN_FROM_WARMUP = 4
MAX_EPISODES = 64  # the KL is measured on this many at most
CLOSE_ENOUGH = 2  # a rate within this factor of the recommended one is left as it is


def trial_rate(lr: float) -> float:
    return max(lr, LOWEST_TRIAL_RATE)


def divergence_after(learners: Learners, groups: Groups, update: Callable[[], object]) -> float:
    """Run `update`, and return the KL from the policy before it to that after it, for each token of the groups."""
    episodes = nodes(groups)
    episodes = episodes[:: math.ceil(len(episodes) / MAX_EPISODES)]
    samples = [sample for episode in episodes for sample in to_samples(episode, 0.0)]
    before = learners.actor.score(samples)
    update()
    after = learners.actor.score(samples)
    changes = [new - old for rows in zip(before, after, strict=True) for old, new in zip(*rows, strict=True)]
    # To second order the KL is half the mean squared change. It is less swayed by outliers than exp(d) − d − 1.
    return fmean(change**2 for change in changes or [0.0]) / 2


def check_rate(algorithm: Algorithm, divergence: float) -> list[Check]:
    """Recommend a learning rate, given the KL of a step at `trial_rate(lr)`. As advice, the check never fails."""
    if not 0 < divergence < math.inf:
        return []
    lr = algorithm.lr
    from_warmup = min(1 / algorithm.schedule(0), MAX_GAIN_FROM_WARMUP)
    recommended = from_warmup * trial_rate(lr) * math.sqrt(TARGET_KL / divergence)
    detail = f"a trial step at {trial_rate(lr):.2g} moved the policy by a KL of {divergence:.2g} a token"
    if recommended / CLOSE_ENOUGH <= lr <= recommended * CLOSE_ENOUGH:
        advice = f"algorithm.lr = {lr:.2g} is near the recommended {recommended:.0e}"
    else:
        risk = "collapse" if lr > recommended else "learn slowly"
        advice = f"set algorithm.lr = {recommended:.0e}, since at {lr:.2g} the policy may {risk}"
    return [Check("learning rate", True, f"{advice}: {detail}")]
