"""Seeds of a recipe are grouped, and the interval between two recipes covers the truth."""

import json

import numpy as np
import pytest

from atoll.cli.commands import app
from atoll.cli.several_runs import describe_comparison
from atoll.core.errors import UserError
from atoll.report import statistics
from atoll.report.seeds import SeededRun, compare_runs
from atoll.report.statistics import student_t

SAMPLES = 4


def run(lr, seed, before, after, grading="g", failures=0):
    events = [{"type": "start", "evaluation": "s", "grading": grading, "identity": {"seed": seed}}]
    for step, solved in enumerate((before, after)):
        rewards = [[1] * count + [0] * (SAMPLES - count) for count in solved]
        events.append(
            {"type": "eval", "step": step, "settings": "s", "samples": SAMPLES, "solved": solved, "rewards": rewards}
            | {"task_ids": {"x": solved}, "failures": {"grader": failures}, "episodes": SAMPLES * len(solved)}
        )
    return SeededRun(f"{lr}-{seed}", [*events, {"type": "stop", "reason": "finished"}], {"lr": lr, "steps": 1})


def simulated(rng, seeds, tasks, seed_spread, task_spread, difference):
    """A recipe suits some tasks more than others, and a seed shifts all of a run's tasks."""
    difficulty, runs = rng.uniform(0.35, 0.55, tasks), []
    for lr, (count, shift) in enumerate(zip(seeds, (0, difference), strict=True)):
        suits = rng.uniform(-task_spread, task_spread, tasks)
        for seed in range(count):
            chances = np.clip(difficulty + suits + shift + rng.normal(0, seed_spread), 0, 1)
            runs.append(run(lr, seed, [0] * tasks, rng.binomial(SAMPLES, chances).tolist()))
    return compare_runs(runs).differences[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seeds", "tasks", "seed_spread", "task_spread"),
    [((2, 2), 100, 0.08, 0), ((3, 3), 100, 0.08, 0.1), ((2, 6), 50, 0.08, 0.1), ((5, 5), 30, 0, 0.3)],
)
def test_the_interval_covers_the_true_difference(monkeypatch, seeds, tasks, seed_spread, task_spread):
    monkeypatch.setattr(statistics, "RESAMPLES", 500)
    rng = np.random.default_rng(0)
    found = [simulated(rng, seeds, tasks, seed_spread, task_spread, 0.05) for _ in range(300)]
    coverage = np.mean([each.difference_ci95[0] <= 0.05 <= each.difference_ci95[1] for each in found])
    tasks_alone = np.mean([each.tasks_ci95[0] <= 0.05 <= each.tasks_ci95[1] for each in found])
    print(f"coverage {coverage:.3f}, over tasks alone {tasks_alone:.3f}")
    assert coverage >= 0.95
    assert tasks_alone < 0.85 or not seed_spread


def test_a_real_difference_is_found():
    rng = np.random.default_rng(0)
    assert sum(simulated(rng, (5, 5), 100, 0.03, 0.1, 0.15).verdict == "better" for _ in range(20)) >= 16


def test_students_t():
    assert [student_t(degrees) for degrees in (1, 2, 9, 100)] == pytest.approx([12.706, 4.303, 2.262, 1.984], abs=1e-3)


def test_one_seed_decides_nothing_however_large_the_difference():
    comparison = compare_runs([run(1, 0, [0] * 50, [0] * 50), run(2, 0, [0] * 50, [4] * 50)])
    [difference] = comparison.differences
    assert (difference.verdict, difference.difference_ci95) == ("inconclusive", None) and difference.tasks_ci95[0] > 0.8
    assert "One seed cannot show" in describe_comparison(comparison)


def test_runs_that_cannot_be_compared_are_refused_and_unfinished_ones_are_named():
    first = run(1, 0, [0], [1])
    for other, cause in [
        (first, "the same seed"),
        (run(2, 0, [0], [1], grading="other"), "grade them differently"),
        (run(2, 0, [0], [1], failures=1), "2 of the 8 held-out episodes"),
    ]:
        with pytest.raises(UserError, match=cause):
            compare_runs([first, other])
    assert compare_runs([first, SeededRun("killed", first.events[:-1], {})]).left_out == ["killed"]


@pytest.mark.slow
def test_the_command_groups_real_runs(project, capsys):
    project.hold_out(4)
    runs = {"a0": [], "b0": ["algorithm.lr=0.1"], "a1": ["seed=1", "concurrency=3"], "other": ["envs.0.threshold=0.1"]}
    reports = {name: project.train("steps=1", f"out={project.folder / name}", *words) for name, words in runs.items()}

    def report(*names):
        words = ["report", *(reports[name].out for name in names), "--json"]
        app(words, exit_on_error=False, result_action="return_value")
        return json.loads(capsys.readouterr().out)

    first, second = report("a0", "b0", "a1")["recipes"]
    assert (first["seeds"], first["settings"], second["settings"]) == (
        [0, 1],
        {"algorithm.lr": 0.01},
        {"algorithm.lr": 0.1},
    )
    assert first["after"] == pytest.approx([reports["a0"].reward_after, reports["a1"].reward_after])
    with pytest.raises(UserError, match="grade them differently"):
        report("a0", "other")
