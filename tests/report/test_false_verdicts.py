"""With no real change, at most 5% of runs are called `improved` or `worse`.

Training moves each task's chance, as it always does. There is no real change when it leaves their mean as it was.
"""

import numpy as np
import pytest

from atoll import Task
from atoll.report import statistics
from atoll.report.verdict import _verdict
from atoll.tasks.leaks import HashedTask, first_copies

pytestmark = pytest.mark.slow
RUNS = 1000


def same(rng, tasks):
    return [rng.beta(0.5, 0.5, tasks)] * 2


def shuffled(rng, tasks):
    return rng.beta(0.3, 0.3, (2, tasks))


def flipped(rng, tasks):
    solved = rng.integers(0, 2, tasks)
    return solved, 1 - solved


def lopsided(rng, tasks):
    """Most tasks gain a little, and a few lose everything."""
    loses = rng.random(tasks) < 0.2
    return np.where(loses, 1.0, 0.0), np.where(loses, 0.0, 0.25)


def rows(copies):
    """A held-out set with so many rows for each task, spelled in several ways."""
    spellings = ("What is {} + 1?", "what is  {} + 1", "What is ${}+1$?")
    return [
        Task(f"{task}-{n}", spellings[n % 3].format(task), {"answer": [task + 1, f"{task + 1}.0"][n % 2], "row": n})
        for task, count in enumerate(copies)
        for n in range(count)
    ]


def false_share(change, copies, samples, graded=False, real=0.0):
    rng, called = np.random.default_rng(0), 0
    copy_of = first_copies([HashedTask(task, task.id) for task in rows(copies)])
    for _ in range(RUNS):
        pair = []
        for weights, chances in zip("ab", change(rng, len(copies)), strict=True):
            chances = np.repeat(np.minimum(1, chances + real * (weights == "b")), copies)
            parts = 3 if graded else 1
            rewards = rng.binomial(parts, chances[:, None], (len(chances), samples)) / parts
            pair.append(
                {"weights": weights, "samples": samples, "failures": {}, "episodes": rewards.size, "copy_of": copy_of}
                | {"solved": (rewards >= 1).sum(1).tolist(), "rewards": rewards.tolist(), "task_ids": {"x": copy_of}}
            )
        called += _verdict(*pair) in ("improved", "worse")
    return called / RUNS


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 1000)


SETS = {
    "5 tasks": [1] * 5,
    "8 tasks": [1] * 8,
    "16 tasks": [1] * 16,
    "50 tasks": [1] * 50,
    "one task 100 times": [100],
    "10 tasks 10 times": [10] * 10,
    "clusters of unequal size": [60, 20, 8, 4] + [1] * 20,
}


@pytest.mark.parametrize("copies", SETS.values(), ids=SETS)
@pytest.mark.parametrize("change", [same, shuffled, flipped, lopsided])
def test_success(change, copies):
    assert false_share(change, copies, samples=4) <= 0.05


@pytest.mark.parametrize("name", ["8 tasks", "50 tasks", "clusters of unequal size"])
@pytest.mark.parametrize("change", [shuffled, lopsided])
def test_graded_rewards(change, name):
    assert false_share(change, SETS[name], samples=2, graded=True) <= 0.05


def test_a_real_gain_is_still_found():
    assert false_share(same, SETS["50 tasks"], samples=4, real=0.25) > 0.9
