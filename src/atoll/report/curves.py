"""The curves that a report carries, and each grader's own figures."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, TypeVar

from atoll.core.records import Event

POINTS = 300  # the most points in a line. In a longer run, each point is the mean of several steps

T = TypeVar("T")
Points = list[list[float]]  # each is a step and a value


def curves(steps: Sequence[Event], evaluations: Sequence[Event]) -> dict[str, Points]:
    """Return the lines that have any points, by title."""
    lines: dict[str, dict[int, float | None]] = {
        "Training reward": {step["step"]: step["reward"] for step in steps},
        "Held-out success": {event["step"]: event.get("success") for event in evaluations},
    }
    if all(step["reward"] is None for step in steps):  # episodes from a file have no reward
        lines["Loss"] = {step["step"]: step.get("loss") for step in steps}
    for step in steps:
        for name, score in step.get("graders", {}).items():
            lines.setdefault(grader_title(name), {})[step["step"]] = score
    points = {title: [point for point in sorted(line.items()) if point[1] is not None] for title, line in lines.items()}
    return {title: downsample(line) for title, line in points.items() if line}


def grader_title(name: str) -> str:
    return f"Grader: {name}"


def grader_figures(steps: Sequence[Event], evaluations: Mapping[str, Event]) -> dict[str, dict[str, float]]:
    """Return each grader's mean score: held out "before" and "after", and in training at "first" and at "last"."""
    tenth = max(1, len(steps) // 10)
    periods = {name: [event] for name, event in evaluations.items()} | {"first": steps[:tenth], "last": steps[-tenth:]}
    scores: dict[str, dict[str, list[float]]] = {}
    for period, events in periods.items():
        for event in events:
            for name, score in event.get("graders", {}).items():
                scores.setdefault(name, {}).setdefault(period, []).append(score)
    return {name: {period: fmean(values) for period, values in found.items()} for name, found in scores.items()}


def downsample(rows: Sequence[Sequence[Any]], max_rows: int = POINTS) -> Points:
    """Merge consecutive rows of (step, value, ...). A merged row has the last step, and the mean of each value."""
    merged = []
    for chunk in chunks(rows, max_rows):
        steps, *columns = zip(*chunk, strict=True)
        merged.append([steps[-1], *(rounded(fmean(column)) for column in columns)])
    return merged


def chunks(rows: Sequence[T], most: int = POINTS) -> list[list[T]]:
    """Cut the rows into at most `most` runs of consecutive rows. Each becomes one point of a line."""
    size = math.ceil(len(rows) / most) or 1
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


def rounded(value: float) -> float:
    return float(f"{value:.5g}")
