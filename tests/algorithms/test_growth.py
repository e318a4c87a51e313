"""Groups that grow, and the credit that they get."""

import math
import random
from statistics import fmean, stdev

import pytest

from atoll.algorithms.growth import Growth
from atoll.algorithms.grpo import Grpo
from atoll.algorithms.maxrl import MaxRl
from atoll.core.errors import UserError
from atoll.core.records import Episode, Turn
from atoll.report.rollout_metrics import summarise


def rollout(number, reply, size):
    episode = Episode(str(number), "task", "group", reward=float(reply == "right"), extra=number >= size)
    episode.success = reply == "right"
    episode.turns = [Turn(None, 0, [1], [2], [-1.0], [(0, 1)], reply)]
    return episode


def grown(replies, size=4, limit=32):
    """Return a group whose rollouts give these replies, for as long as it asks for more."""
    replies = iter(replies)
    group = [rollout(number, next(replies), size) for number in range(size)]

    def more(group, count):
        return [(rollout(len(group) + n, next(replies), size), None) for n in range(count)]

    for work in Growth(limit, more)(group):
        group += [episode for episode, _ in work]
    return group


WRONG = [f"wrong {n}" for n in range(64)]


@pytest.mark.parametrize(
    ("replies", "size"),
    [
        (["right", *WRONG], 4),
        (["right"] * 64, 4),
        ([*WRONG[:4], "right", *WRONG[4:]], 8),
        ([*WRONG[:15], "right", *WRONG[15:]], 16),
        (WRONG, 20),
        (["one", "two"] * 32, 4),
        (["one", "one", "one", "two"] * 16, 8),
    ],
    ids=["signal", "mastered", "second round", "third round", "hopeless", "repeats", "comes to repeat"],
)
def test_a_group_doubles_until_it_has_a_signal_or_nothing_new(replies, size):
    assert len(grown(replies, limit=20)) == size


def test_a_group_that_failed_for_an_outage_does_not_grow():
    assert not list(Growth(8, None)([Episode("0", "task", "group", status="failed")]))


def test_the_baseline_is_of_all_rollouts_and_only_the_last_failures_are_trained():
    group = grown([*WRONG[:9], "right", *WRONG[9:]])
    advantages = Grpo(group_size=4, max_group_size=32).build_credit(1)([group])
    assert [*advantages.values()] == pytest.approx([0] * 9 + [15 / 16, 0, 0] + [-15 / 64] * 4)


@pytest.mark.parametrize("method", [Grpo, MaxRl])
def test_the_expected_update_points_along_the_gradient_of_the_pass_rate(method):
    """For a softmax over replies, that gradient lowers each wrong reply's logit in proportion to its probability."""
    policy = {"right": 0.05, "usual": 0.75} | dict.fromkeys(WRONG[:20], 0.01)
    rng, credit = random.Random(0), method(group_size=4, max_group_size=32).build_credit(1)
    up, residuals = [], []
    for _ in range(4000):
        group = grown(rng.choices([*policy], [*policy.values()], k=32))
        advantages = credit([group])
        assert sum(advantages.values()) == pytest.approx(0, abs=1e-9)
        right, usual = (sum(advantages[e.id] for e in group if e.turns[0].text == text) for text in ("right", "usual"))
        up.append(right)
        residuals.append(usual + right * 0.75 / 0.95)
    assert fmean(up) > 0.1 and abs(fmean(residuals)) < 3 * stdev(residuals) / math.sqrt(len(residuals))


def test_extra_rollouts_do_not_lower_the_training_curve():
    solved = [Episode(f"s{n}", "easy", "easy", reward=1.0, success=True) for n in range(4)]
    episodes = solved + grown(WRONG)
    for episode in episodes:
        episode.info = {"graders": {"correct": episode.reward}}
    metrics = summarise(episodes)
    assert metrics["graders"] == {"correct": 0.5}
    assert (metrics["episodes"], metrics["reward"], metrics["success"]) == (36, 0.5, 0.5)


def test_a_limit_that_is_no_larger_than_the_group_is_refused(project):
    with pytest.raises(UserError, match="max_group_size has no effect unless it is above group_size = 4"):
        project.train("algorithm.max_group_size=4")
