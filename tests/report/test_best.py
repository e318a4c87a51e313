"""Choosing the best of many checkpoints inflates no figure, in simulated runs."""

from statistics import fmean

import numpy as np
import pytest

from atoll.report import statistics
from atoll.report.best import best_figures, choosing_rows, is_better
from atoll.report.comparison import compare
from atoll.report.verdict import make_report

TASKS, SAMPLES, STEPS = 60, 2, 12


def evaluation(step, solved, **fields):
    return {
        "type": "eval",
        "step": step,
        "settings": "s",
        "weights": str(step),
        "samples": SAMPLES,
        "solved": solved,
        "episodes": SAMPLES * len(solved),
        "failures": {},
        "reward": 0.5,
        "task_ids": {"x": [str(row) for row in range(len(solved))]},
        **fields,
    }


def simulated_run(rng, gains):
    """Each task's chance wanders from step to step, and `gains` says how much their mean does."""
    chances = rng.uniform(0.3, 0.5, TASKS) + rng.uniform(-0.3, 0.3, (STEPS + 1, TASKS)) + np.array(gains)[:, None]
    evaluations = [evaluation(step, row.tolist()) for step, row in enumerate(rng.binomial(SAMPLES, chances))]
    events, best = [{"type": "start", "evaluation": "s"}, evaluations[0]], None
    for each in evaluations[1:]:
        events.append(each)
        if not best or is_better(each, best):
            best = each
            events.append({"type": "best", "step": each["step"], "settings": "s", "rows": choosing_rows(each)})
    return [*events, {"type": "stop", "reason": "finished"}], evaluations


@pytest.mark.slow
def test_with_no_true_gain_nothing_is_inflated(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 500)
    rng, reports, naive = np.random.default_rng(0), [], []
    for _ in range(400):
        events, evaluations = simulated_run(rng, [0] * (STEPS + 1))
        reports.append(make_report(events))
        assert reports[-1].verdict == make_report([each for each in events if each["type"] != "best"]).verdict
        highest = max(evaluations[1:], key=lambda each: sum(each["solved"]))
        naive.append(compare({"before": evaluations[0], "after": highest}))

    def bias_and_rate(figures):
        return fmean(each["gain"] for each in figures), fmean(each["gain_ci95"][0] > 0 for each in figures)

    last, best, naive = map(bias_and_rate, ([vars(each) for each in reports], [each.best for each in reports], naive))
    print(f"mean gain and false rate: last {last}, best {best}, highest of all {naive}")
    assert fmean(each.verdict == "improved" for each in reports) <= 0.025
    assert abs(best[0]) < 0.02 and best[1] <= 0.025  # 0.02 is three standard errors
    assert naive[0] > 0.05 and naive[1] > 0.05


def test_a_true_peak_is_found_and_measured():
    rng = np.random.default_rng(0)
    bests = [best_figures(simulated_run(rng, [0.2 * (step == 5) for step in range(STEPS + 1)])[0]) for _ in range(40)]
    at_peak = [best["gain"] for best in bests if best["step"] == 5]
    assert len(at_peak) > 20 and fmean(at_peak) == pytest.approx(0.2, abs=0.06)


def test_copies_stay_together_and_tasks_that_were_trained_on_do_not_choose():
    rows = choosing_rows(evaluation(1, [0] * 42, copy_of=[*range(21)] * 2, trained_on=[True] + [False] * 41))
    assert len(rows) == 20 and 0 not in rows and rows[10:] == [row + 21 for row in rows[:10]]


def test_a_single_task_chooses_and_leaves_no_figure():
    events = [{"type": "start", "evaluation": "s"}, evaluation(0, [0]), evaluation(1, [2])]
    best = best_figures([*events, {"type": "best", "step": 1, "settings": "s", "rows": choosing_rows(events[-1])}])
    assert (best["tasks"], best["gain"]) == (0, None)
