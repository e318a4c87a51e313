"""Compare the evaluations from before and after training, over all held-out tasks and for each environment."""

from collections.abc import Mapping
from itertools import groupby
from statistics import fmean
from typing import Any

from atoll.core.records import Event
from atoll.report.pairs import distinct_tasks, mean_by_task, reward_gains, success_gains
from atoll.report.statistics import gain_interval, pass_at_k

# These keys of an `eval` event have one entry for each held-out row.
PER_ROW_KEYS = ("solved", "rewards", "copy_of", "trained_on")


def compare(evaluations: Mapping[str, Event]) -> dict[str, Any]:
    """Return the held-out fields of a `Report`. `evaluations` may have the keys "before" and "after"."""
    tasks = distinct_tasks(evaluations.values())
    curves = {name: _pass_at_k_curve(event, tasks) for name, event in evaluations.items()}
    figures: dict[str, Any] = {
        "tasks": len(tasks),
        "before": curves["before"][0] if "before" in curves else None,
        "after": curves["after"][0] if "after" in curves else None,
        "gain": None,
        "gain_ci95": None,
        "reward_gain": None,
        "reward_gain_ci95": None,
        "pass_at_k": curves,
        "failed": {name: event["failures"] for name, event in evaluations.items()},
        "gained": [],
        "lost": [],
    }
    if len(evaluations) < 2:
        return figures

    before, after = evaluations["before"], evaluations["after"]
    gains = success_gains(before, after)
    figures["gain"] = fmean(gains)
    figures["gain_ci95"] = gain_interval(gains)
    if graded := reward_gains(before, after):
        low, high = gain_interval(graded.gains)
        figures["reward_gain"] = fmean(graded.gains) * graded.span
        figures["reward_gain_ci95"] = (low * graded.span, high * graded.span)
    figures["gained"], figures["lost"] = _gained_and_lost(before, after, tasks)
    return figures


def compare_by_environment(evaluations: Mapping[str, Event]) -> dict[str, dict[str, Any]]:
    """Return what `compare` does, for each environment by itself."""
    if not evaluations:
        return {}
    # The evaluations have the same tasks, and each lists its rows one environment after another.
    task_ids = next(iter(evaluations.values()))["task_ids"]
    figures = {}
    start = 0
    for env, ids in task_ids.items():
        rows = slice(start, start + len(ids))
        figures[env] = compare({name: _restrict(event, env, rows) for name, event in evaluations.items()})
        start = rows.stop
    return figures


def _restrict(evaluation: Event, env: str, rows: slice) -> Event:
    """Return the part of an evaluation that is about one environment."""
    return {
        "samples": evaluation["samples"],
        **{key: evaluation[key][rows] for key in PER_ROW_KEYS if key in evaluation},
        "failures": evaluation.get("envs", {}).get(env, {}).get("failures", {}),
        "task_ids": {env: evaluation["task_ids"][env]},
    }


def _gained_and_lost(before: Event, after: Event, tasks: list[list[int]]) -> tuple[list[str], list[str]]:
    """Return the ids of the tasks that are solved only after training, and of those that were solved only before."""
    env_of_row = [env for env, ids in before["task_ids"].items() for _ in ids]
    id_of_row = [task_id for ids in before["task_ids"].values() for task_id in ids]
    gained, lost = [], []
    for rows in tasks:
        for _, same_env in groupby(rows, lambda row: env_of_row[row]):
            copies = list(same_env)
            solved_before = any(before["solved"][row] for row in copies)
            solved_after = any(after["solved"][row] for row in copies)
            if solved_after and not solved_before:
                gained.append(id_of_row[copies[0]])
            elif solved_before and not solved_after:
                lost.append(id_of_row[copies[0]])
    return gained, lost


def _pass_at_k_curve(evaluation: Event, tasks: list[list[int]]) -> list[float]:
    """Return pass@1, pass@2 and so on, up to the number of rollouts of each task."""
    samples = evaluation["samples"]
    curve = []
    for k in range(1, samples + 1):
        by_row = [pass_at_k(solved, samples, k) for solved in evaluation["solved"]]
        curve.append(fmean(mean_by_task(by_row, tasks)))
    return curve
