"""Recommend a learning rate from how far a trial step moves the policy on tasks that it did not train on.

Adam's first update moves every weight by the learning rate, and the KL divergence grows with the square of that. So

    safe rate = the trial's rate × √(TARGET_KL / the trial's KL)

A warm-up makes the first update smaller, and so allows a higher rate. The advice never raises a rate past the safe one.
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
MAX_EPISODES = 64  # the KL is measured on this many at most
# A rate is left as it is within these factors. Too high a rate can lose the run, while too low a rate only costs time.
TOO_HIGH = 2
TOO_LOW = 4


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
    safe = trial_rate(lr) * math.sqrt(TARGET_KL / divergence)
    # On noisy gradients, Adam's later updates are √((1 − β₁) / (1 + β₁)) of its first.
    momentum, _ = algorithm.adam.betas
    highest = safe * min(1 / algorithm.schedule(0), math.sqrt((1 + momentum) / (1 - momentum)))
    recommended = min(max(lr, safe), highest)
    detail = f"a trial step at {trial_rate(lr):.2g} moved the policy by a KL of {divergence:.2g} a token"
    if safe / TOO_LOW <= lr <= highest * TOO_HIGH:
        advice = f"algorithm.lr = {lr:.2g} is near the recommended {recommended:.0e}"
    else:
        risk = "collapse" if lr > recommended else "learn slowly"
        advice = f"set algorithm.lr = {recommended:.0e}, since at {lr:.2g} the policy may {risk}"
    return [Check("learning rate", True, f"{advice}: {detail}")]
