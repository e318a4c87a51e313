"""Choose the best checkpoint on one half of the held-out tasks, and measure it on the other.

The highest of several noisy scores is too high, so no figure for the best checkpoint comes from a task that chose it.
The verdict takes no notice of the choice: it is about the last weights, on all held-out tasks.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

from atoll.core.records import Event
from atoll.report.comparison import compare
from atoll.report.pairs import distinct_tasks, verdict_gains
from atoll.store.events import last_event

FIGURES = ("tasks", "before", "after", "gain", "gain_ci95", "reward_gain", "reward_gain_ci95")
# The held-out rows of a file choose by the first of these measures that they have. The sign makes higher better.
ROW_MEASURES = {"kl_to_teacher": -1, "preference_accuracy": 1, "loss": -1}


def choosing_rows(evaluation: Event) -> list[int]:
    """Return the rows of the tasks that choose. The half is as if random, and a task's copies stay together."""
    tasks = distinct_tasks([evaluation])
    tasks.sort(key=lambda rows: hashlib.sha256(b"%d" % rows[0]).digest())
    return sorted(row for rows in tasks[: (len(tasks) + 1) // 2] for row in rows)


def is_better(candidate: Event, best: Event) -> bool:
    """Compare two `eval` events on the tasks that choose, or two `held_out` events."""
    if candidate["type"] == "held_out":
        measure = next(name for name in ROW_MEASURES if name in candidate["measures"])
        return ROW_MEASURES[measure] * (candidate["measures"][measure] - best["measures"][measure]) > 0
    rows = choosing_rows(candidate)
    return fmean(verdict_gains(_only(best, rows), _only(candidate, rows))) > 1e-9  # less is rounding


def evaluations_by_step(events: Sequence[Event], kind: str, settings: str | None) -> dict[int, Event]:
    """Return the last `eval` or `held_out` event of each step, among those that had these settings."""
    return {event["step"]: event for event in events if event["type"] == kind and event["settings"] == settings}


def best_figures(events: Sequence[Event]) -> dict[str, Any] | None:
    """Return the `best` of a `Report`: the best checkpoint's step, and its figures on tasks that did not choose it."""
    settings = last_event(events, "start").get("evaluation")
    choices = [event for event in events if event["type"] == "best" and event["settings"] == settings]
    if not choices:
        return None
    step = choices[-1]["step"]
    evaluations = evaluations_by_step(events, "eval", settings)
    figures: Mapping[str, Any] = dict.fromkeys(FIGURES) | {"tasks": 0}
    if 0 in evaluations and step in evaluations:
        before, after = evaluations[0], evaluations[step]
        chose = {row for choice in choices for row in choice["rows"]}
        others = [row for rows in distinct_tasks([before, after]) if chose.isdisjoint(rows) for row in rows]
        if others:
            figures = compare({"before": _only(before, others), "after": _only(after, others)})
    return {"step": step} | {key: figures[key] for key in FIGURES}


def _only(evaluation: Event, rows: Collection[int]) -> Event:
    """Return the evaluation with every other row marked as seen, which leaves it out of all figures."""
    kept = set(rows)
    return evaluation | {"trained_on": [row not in kept for row in range(len(evaluation["solved"]))]}
