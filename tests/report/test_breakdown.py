"""Held-out results by a column of the tasks, and the tasks that are never solved."""

import random
from pathlib import Path
from statistics import fmean

import pytest

from atoll import UserError
from atoll.cli.text import describe_report
from atoll.report.statistics import rate_interval
from atoll.report.verdict import report_on
from atoll.store.folder import RunFolder
from atoll.viewer import learned
from atoll.viewer.runs import Run


def test_results_by_a_column_and_tasks_never_solved(project):
    rows = [{"db": "a/b" if n % 4 else "hard", "reward": int(n % 4 > 0), "meta": {"size": n}} for n in range(40)]
    copy, leak = rows[0] | {"prompt": "test 0"}, {"prompt": "train 0", "db": "leaked"}
    project.tasks([{"db": "leaked"}] + [{}] * 3)
    project.tasks([*rows, copy, leak, {"outage": True}], "eval_tasks")
    result = project.train("steps=1", "eval.samples=2")
    parts = result.by["db"].parts
    assert [(part.value, part.tasks, part.success["after"]) for part in parts] == [
        ("(none)", 1, 0),
        ("hard", 10, 0),
        ("a/b", 30, 1),
    ]
    assert sum(part.tasks * part.success["before"] for part in parts) / result.tasks == pytest.approx(result.before)
    # Ten failures leave room for a success rate of 0.31, as Clopper and Pearson's interval does.
    assert parts[1].success_ci95["after"] == pytest.approx((0, 0.31), abs=0.015)
    assert parts[1].gain == 0 and parts[1].gain_ci95[0] < -0.25

    folder = RunFolder.open(project.out)
    ranges = report_on(folder, by=["meta.size"]).by["meta.size"].parts
    assert [part.value for part in ranges] == ["0 to 7", "8 to 15", "16 to 23", "24 to 31", "32 to 39", "(none)"]
    run = Run("run", folder)
    stored = [episode for episode in folder.episodes() if episode.row.get("db") == "a/b"]
    assert learned.episodes_of(run, "column/db/a%2Fb") == {episode.id for episode in stored}
    for figure in ("column/db", "changes/eval/0/0/x/1/env/late/tool/bash", "column/none/1"):
        with pytest.raises(UserError):
            learned.episodes_of(run, figure)

    unsolved = result.never_solved["eval"]
    assert (unsolved.count, unsolved.of) == (11, 41)
    assert [(task.task_id, task.episodes, task.failed) for task in unsolved.tasks] == [
        *((f"test{n}", 4, 0) for n in range(0, 40, 4)),
        ("test42", 4, 4),
    ]
    assert "test36  4 episodes" in describe_report(result, unsolved=True)


@pytest.mark.parametrize("tasks", [3, 10])
def test_the_interval_of_a_small_part_covers_its_rate(tasks):
    rng = random.Random(0)
    rates = [[float(rng.random() < 0.15) for _ in range(tasks)] for _ in range(2000)]
    intervals = {sum(each): rate_interval(each) for each in {sum(each): each for each in rates}.values()}
    assert fmean(intervals[sum(each)][0] <= 0.15 <= intervals[sum(each)][1] for each in rates) >= 0.95


def test_a_run_of_the_first_release_says_that_it_has_no_columns():
    folder = RunFolder.open(Path(__file__).parents[1] / "fixtures/format-1/run")
    result = report_on(folder)
    assert not result.by and result.changes and result.never_solved["eval"].of == result.tasks
    assert "unreadable" not in [finding.code for finding in result.findings]
    with pytest.raises(UserError, match="an earlier version of atoll did not store them"):
        report_on(folder, by=["family"])
    assert "an earlier version" in learned.by_column(Run("run", folder), None)["why_not"]
