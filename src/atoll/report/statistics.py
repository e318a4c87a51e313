"""The estimators behind a verdict: pass@k, the interval of a gain, and a critic's explained variance."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean

import numpy as np

RESAMPLES = 10_000
GRID = 120  # gains are rounded to multiples of 1 / GRID
# A kind of task with a frequency of UNSEEN / n is missing from a sample of n tasks with probability 2.5%.
UNSEEN = -math.log(0.025)
# A gain in success rate that is smaller than this counts as no change.
NEGLIGIBLE = 0.05


def pass_at_k(successes: int, samples: int, k: int) -> float:
    """Estimate without bias the chance that at least one of k rollouts succeeds (Chen et al. 2021)."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)


def gain_interval(gains: Sequence[float]) -> tuple[float, float]:
    """Return the 95% interval of the mean of the tasks' gains, each of which is between -1 and 1 (Gaffke 2005).

    The tasks are given random weights, as in a Bayesian bootstrap. That alone would claim certainty when a few tasks
    all agree, so one more task joins them: the worst possible for the low end, and the best for the high end.
    """
    rounded = np.round(np.multiply(gains, GRID)) / GRID  # so that the work does not grow with the number of tasks
    values, counts = np.unique(rounded, return_counts=True)
    weights = np.random.default_rng(0).dirichlet([*counts, 1], RESAMPLES)
    means = weights[:, :-1] @ values + fmean(gains) - rounded.mean()  # the last two terms undo the rounding's bias
    extra_task = weights[:, -1]
    low = float(np.quantile(means - extra_task, 0.025))
    high = float(np.quantile(means + extra_task, 0.975))
    return max(-1.0, low), min(1.0, high)


def rate_interval(rates: Sequence[float]) -> tuple[float, float]:
    """Return the same interval for the mean of the tasks' success rates, each of which is between 0 and 1."""
    low, high = gain_interval([2 * rate - 1 for rate in rates])
    return (low + 1) / 2, (high + 1) / 2


def with_seeds(mean: float, over_tasks: tuple[float, float], seeds: Sequence[np.ndarray]) -> tuple[float, float] | None:
    """Widen the 95% interval of a mean over tasks by the variation between seeds. With one seed, return None.

    `seeds` has each run's score, for every recipe in the mean. Each recipe has its own Student's t interval, and the
    margins add in squares. The noise of single episodes is in all of them, so the result errs on the wide side.
    """
    if any(len(scores) < 2 for scores in seeds):
        return None
    margins = [student_t(len(scores) - 1) * scores.std(ddof=1) / math.sqrt(len(scores)) for scores in seeds]
    low, high = over_tasks
    return mean - math.hypot(mean - low, *margins), mean + math.hypot(high - mean, *margins)


@cache
def student_t(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t. The angle atan(t / √degrees) has the density cos^(degrees − 1)."""
    angles = np.linspace(0, math.pi / 2, 100_001)
    midpoints = (angles[:-1] + angles[1:]) / 2
    mass = np.cumsum(np.cos(midpoints) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))


def explained_variance(rows: Sequence[tuple[Sequence[float], Sequence[float]]], by_episode: bool) -> float | None:
    """Return `1 − Var(return − value) / Var(return)`, or None if all returns are equal.

    Each row has the returns and the values of one episode's tokens. With `by_episode`, every episode has the same
    weight. Without it, every token has.
    """
    rows = [(returns, values) for returns, values in rows if returns]
    if len({value for returns, _ in rows for value in returns}) < 2:
        return None
    all_returns = np.concatenate([returns for returns, _ in rows])
    all_values = np.concatenate([values for _, values in rows])
    weights = np.concatenate([np.full(len(returns), 1 / len(returns) if by_episode else 1.0) for returns, _ in rows])

    def variance(x: np.ndarray) -> float:
        return float(np.average((x - np.average(x, weights=weights)) ** 2, weights=weights))

    return 1 - variance(all_returns - all_values) / variance(all_returns)
