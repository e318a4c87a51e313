import random

import pytest

from atoll.cli.text import describe_report
from atoll.report.statistics import explained_variance, gain_interval
from atoll.report.verdict import make_report

QUIET = {"episodes": 8, "failures": {}, "reward": 0.5}
ACCOUNT = {"drawn": 10, "stale": 0}


def event_log(before, after, ending=None, **step):
    evaluation = {"type": "eval", "settings": "s", "samples": 4, **QUIET}
    evaluation["task_ids"] = {"x": [str(row) for row in range(len(before))]}
    return [
        {"type": "start", "evaluation": "s", "precision": "fp32"},
        evaluation | {"step": 0, "weights": "a", "solved": before},
        {"type": "step", "step": 1, "skipped": None, "gap": {}, "account": ACCOUNT, **QUIET, **step},
        evaluation | {"step": 1, "weights": "a" if step.get("skipped") else "b", "solved": after},
        ending or {"type": "stop", "reason": "finished"},
    ]


def test_pass_at_k_and_one_success_before_and_after():
    report = make_report(event_log([1] + [0] * 44, [0] * 44 + [1]))
    assert report.pass_at_k["before"] == pytest.approx([0.005556, 0.011111, 0.016667, 0.022222], abs=1e-6)
    assert (report.verdict, report.gain, [each.code for each in report.findings]) == ("inconclusive", 0, ["undecided"])


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([0, 1] * 20, [3, 4] * 20, "improved"),
        ([3, 4] * 20, [0, 1] * 20, "worse"),
        ([2] * 200, [2] * 200, "no_change"),
        ([2] * 5, [2] * 5, "inconclusive"),
        ([0] * 2, [4] * 2, "inconclusive"),
        ([0] * 200, [0] * 200, "inconclusive"),
    ],
)
def test_verdicts(before, after, verdict):
    assert make_report(event_log(before, after)).verdict == verdict


@pytest.mark.parametrize(("before", "after"), [(0, 4), (4, 0)])
@pytest.mark.parametrize("cause", ["failed", "the same"])
def test_a_change_that_training_did_not_make_is_inconclusive(before, after, cause):
    events = event_log([before] * 40, [after] * 40)
    if cause == "failed":
        events[3 if before else 1] |= {"failures": {"grader": 8}, "failure_examples": {"grader": "down"}}
    else:
        events[3]["weights"] = "a"
    report = make_report(events)
    assert report.verdict == "inconclusive" and cause in report.findings[-1].message


def test_evaluations_under_other_settings_are_not_compared():
    events = event_log([0] * 40, [4] * 40)
    events[1]["settings"] = "other"
    report = make_report(events)
    assert (report.verdict, report.before, report.after) == ("not_evaluated", None, 1)


def test_each_environment_has_its_own_figures_and_its_tasks_gained_and_lost():
    events = event_log([0, 0, 1, 4], [2, 0, 0, 4])
    events[1]["task_ids"] = events[3]["task_ids"] = {"x": ["a", "b"], "y": ["c", "d"]}
    events[3] |= {"envs": {"y": QUIET | {"failures": {"grader": 1}}}}
    events[3] |= {"failures": {"grader": 1}, "failure_examples": {"grader": "down"}}
    report = make_report(events)
    x, y = report.envs.values()
    assert (report.gained, report.lost, x["gained"], x["lost"]) == (["a"], ["c"], ["a"], [])
    assert (x["gain"], y["gain"], x["pass_at_k"]["after"][3]) == (0.25, -0.125, 0.5)
    assert report.failed == y["failed"] == {"before": {}, "after": {"grader": 1}}
    assert "y  2 tasks, pass@1 0.625 to 0.500, pass@4 1.000 to 0.500, gain -0.125" in describe_report(report)


def test_the_interval_covers_the_true_gain():
    rng, covered = random.Random(0), 0
    for _ in range(200):
        chances = [rng.random() * 0.8 for _ in range(60)]
        differences = [sum((rng.random() < p + 0.2) - (rng.random() < p) for _ in range(4)) / 4 for p in chances]
        low, high = gain_interval(differences)
        covered += low <= 0.2 <= high
        assert high - low < 0.25
    assert covered >= 180


@pytest.mark.parametrize(
    ("step", "codes"),
    [
        ({}, []),
        ({"skipped": "no gradient"}, ["no_signal", "unchanged"]),
        ({"skipped": "not finite"}, ["not_finite", "unchanged"]),
        ({"gap": {"0": {"mean": 0.1}}}, ["sampler_gap"]),
        ({"account": {"drawn": 10, "stale": 5}}, ["stale"]),
        ({"failures": {"grader": 2}, "failure_examples": {"grader": "boom"}}, ["failures"]),
        ({"limits": {"context": 5}}, ["limit"]),
        ({"ending": {"type": "stop", "reason": "failed", "error": "boom"}}, ["unfinished"]),
    ],
)
def test_findings(step, codes):
    assert [finding.code for finding in make_report(event_log([2] * 200, [2] * 200, **step)).findings] == codes


def test_explained_variance_by_episode_and_by_token():
    rows = [([1.0] * 3, [1.0] * 3), ([0.0], [0.5])]
    assert explained_variance(rows, by_episode=True) == pytest.approx(0.75)
    rows.append(([0.0] * 4, [0.0] * 4))
    assert explained_variance(rows, by_episode=True) == pytest.approx(1 - (1 / 18) / (2 / 9))
    assert explained_variance(rows, by_episode=False) == pytest.approx(1 - (7 / 256) / (15 / 64))
    assert explained_variance([([1.0], [0.2]), ([1.0], [0.9])], by_episode=True) is None


def test_copies_of_one_task_are_one_task():
    events = event_log([0] * 100, [4] * 100)
    events[3]["copy_of"] = [0] * 100
    report = make_report(events)
    assert (report.verdict, report.tasks, report.gained, report.envs["x"]["tasks"]) == ("inconclusive", 1, ["0"], 1)
    assert "only 1 different" in report.findings[0].message


def test_tasks_that_were_trained_on_are_left_out():
    events = event_log([0] * 40 + [2] * 200, [4] * 40 + [2] * 200)
    assert make_report(events).verdict == "improved"
    events[3]["trained_on"] = [True] * 40 + [False] * 200
    report = make_report(events)
    assert (report.verdict, report.tasks, report.after) == ("no_change", 200, 0.5)


def graded(before, after, threshold=1):
    events = event_log(
        *([sum(each is not None and each >= threshold for each in row) for row in side] for side in (before, after))
    )
    for event, rewards in zip(events[1::2], (before, after), strict=True):
        event |= {"rewards": rewards, "samples": len(rewards[0]), "task_ids": {"x": [*map(str, range(len(rewards)))]}}
    return events


@pytest.mark.parametrize("scale", [1, 0.001, 100])
def test_a_graded_reward_is_judged_on_the_reward(scale):
    low, high = ([[scale * (mean + step) for step in (-0.1, 0.1)]] * 30 for mean in (0.44, 0.86))
    report = make_report(graded(low, high, scale))
    assert (report.verdict, report.gain, report.reward_gain) == ("improved", 0, pytest.approx(0.42 * scale))
    assert 0 < report.reward_gain_ci95[0] < report.reward_gain and "Gain in reward" in describe_report(report)
    assert make_report(graded(high, low, scale)).verdict == "worse"
    assert make_report(graded(low * 4, low * 4, scale)).verdict == "no_change"


@pytest.mark.parametrize("wrong", [0, -1])
def test_a_reward_of_two_values_is_judged_on_success(wrong):
    report = make_report(graded([[wrong, None]] * 30, [[1, wrong]] * 30))
    assert (report.gain, report.reward_gain) == (0.5, None)


@pytest.mark.parametrize(
    "ending",
    [{"type": "checkpoint"}, {"type": "stop", "reason": "interrupted"}, {"type": "stop", "reason": "failed"}],
)
def test_a_run_that_has_not_finished_has_no_verdict(ending):
    report = make_report(event_log([0] * 40, [4] * 40, ending))
    assert (report.verdict, report.after, report.findings[0].code) == ("not_evaluated", 1, "unfinished")


def test_a_finished_run_that_goes_on_has_no_verdict():
    events = event_log([0] * 40, [4] * 40)
    assert make_report([*events, events[0]]).verdict == "not_evaluated"
