"""Break the held-out results down by a column of the tasks, such as a family or a database."""

import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from atoll.core.errors import UserError
from atoll.core.records import Event
from atoll.report.links import episodes_link, figure_name
from atoll.report.pairs import distinct_tasks, mean_by_task, reward_gains, success_gains
from atoll.report.statistics import gain_interval, rate_interval
from atoll.report.stored import stored_episodes, task_row
from atoll.store.folder import RunFolder

FIGURE = "column"  # the first part of the names of these figures
MAX_VALUES = 200  # that are listed: those with the most tasks
MAX_COLUMNS = 100  # of one task
MAX_LABEL = 200  # characters
MAX_NUMBERS = 30  # a column with more different numbers is divided into ranges
RANGES = 5
MOST_SUGGESTED = 4
MISSING = "(none)"
# These say what to do or how it is graded, so they are no kinds of task.
_NOT_SUGGESTED = {"answer", "check", "solution", "system", "choices", "tests", "files", "hint"}
NO_ROWS = (
    "This run has no columns of its held-out tasks: either they have only a prompt, or an earlier version of atoll did "
    "not store them. In the second case, run `atoll eval RECIPE --checkpoint RUN`, and look at that evaluation."
)

Interval = tuple[float, float]
Cell = str | int | float


@dataclass(frozen=True)
class Part:
    """The held-out tasks that have one value in a column. Each interval is a 95% one, for this part by itself."""

    value: str
    tasks: int
    success: dict[str, float]  # pass@1 by evaluation, which is "before" or "after"
    success_ci95: dict[str, Interval]
    links: dict[str, str]  # to the episodes, for each evaluation that the run folder has
    gain: float | None = None
    gain_ci95: Interval | None = None
    reward_gain: float | None = None  # if the reward gives partial credit
    reward_gain_ci95: Interval | None = None


@dataclass(frozen=True)
class Breakdown:
    column: str
    parts: list[Part]  # the lowest success first, or in the order of the numbers
    left_out: int  # values past `MAX_VALUES`


class HeldOutTasks:
    """A run's held-out tasks, with their columns. `evaluations` may have the keys "before" and "after"."""

    def __init__(self, folder: RunFolder, evaluations: Mapping[str, Event]) -> None:
        self.evaluations = evaluations
        self.tasks = distinct_tasks(evaluations.values())  # the rows of each
        events = list(evaluations.values())
        self.rows = [(env, task) for event in events[-1:] for env, ids in event["task_ids"].items() for task in ids]
        self.prompts: dict[tuple[str, str], str] = {}
        self.problem: str | None = None
        self._cells: dict[tuple[str, str], dict[str, Cell]] = {}
        stored = [event for event in events if event.get("file")]
        try:
            for episode in stored_episodes(folder, stored[-1]) if stored else ():
                key = (episode.head["env"], episode.head["task_id"])
                self.prompts[key] = episode.head["prompt"]
                if key not in self._cells and (row := task_row(episode.tree()[0])):
                    self._cells[key] = dict(list(_flatten(row))[:MAX_COLUMNS])
        except UserError as error:
            self.prompts, self._cells, self.problem = {}, {}, str(error)

    @cached_property
    def columns(self) -> list[str]:
        return sorted({column for cells in self._cells.values() for column in cells})

    def suggested(self) -> list[str]:
        """Return the columns that look like kinds of task, with a few tasks for each value. The finest come first."""
        values_of = {}
        for column in self.columns:
            cells = [cell for cell in self._column(column) if cell is not None]
            values = len(set(cells))
            is_short = all(len(str(cell)) <= 60 for cell in cells)
            if column not in _NOT_SUGGESTED and is_short and 2 <= values <= min(50, len(cells) / 2):
                values_of[column] = values
        return sorted(values_of, key=lambda column: -values_of[column])[:MOST_SUGGESTED]

    def by(self, column: str) -> Breakdown:
        tasks_of = self.tasks_by_value(column)
        kept = set(sorted(tasks_of, key=lambda value: -len(tasks_of[value]))[:MAX_VALUES])
        parts = [self._part(column, value, tasks) for value, tasks in tasks_of.items() if value in kept]
        if any(isinstance(cell, str) for cell in self._column(column)):
            parts.sort(key=lambda part: (list(part.success.values())[-1], part.value))
        return Breakdown(column, parts, len(tasks_of) - len(parts))

    def tasks_by_value(self, column: str) -> dict[str, list[int]]:
        """Return the places in `tasks` of those with each value. Raises `UserError` if there is no such column."""
        if column not in self.columns:
            raise UserError(self.why_not(column))
        cells = self._column(column)
        numbers = [cell for cell in cells if isinstance(cell, int | float)]
        labels = [MISSING if cell is None else str(cell) for cell in cells]
        if len(set(numbers)) > MAX_NUMBERS:
            range_of = _ranges(numbers)
            labels = [range_of.get(cell, label) for cell, label in zip(cells, labels, strict=True)]
        tasks_of: dict[str, list[int]] = {}
        is_number = [isinstance(cell, int | float) for cell in cells]
        for task in sorted(range(len(cells)), key=lambda task: (0, cells[task]) if is_number[task] else (1, 0)):
            tasks_of.setdefault(labels[task], []).append(task)
        return tasks_of

    def why_not(self, column: str) -> str:
        """Say why there is no breakdown by this column."""
        if not self.evaluations:
            return "this run has no evaluation of held-out tasks to break down"
        if not self.columns:
            return self.problem or NO_ROWS
        nearest = difflib.get_close_matches(column[:MAX_LABEL], self.columns, 1)
        guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
        return f"the held-out tasks have no column {column!r:.80}.{guess} They have: {', '.join(self.columns[:30])}"

    def _column(self, column: str) -> list[Cell | None]:
        return [self._cells.get(self.rows[copies[0]], {}).get(column) for copies in self.tasks]

    @cached_property
    def _success(self) -> dict[str, np.ndarray]:
        return {
            name: np.array(mean_by_task(event["solved"], self.tasks)) / event["samples"]
            for name, event in self.evaluations.items()
        }

    @cached_property
    def _gains(self) -> dict[str, tuple[np.ndarray, float]]:
        """Each task's gain and the scale of those gains, by the name of the field that reports them."""
        if len(self.evaluations) < 2:
            return {}
        pair = self.evaluations["before"], self.evaluations["after"]
        gains = {"gain": (np.array(success_gains(*pair)), 1.0)}
        if graded := reward_gains(*pair):
            gains["reward_gain"] = (np.array(graded.gains), graded.span)
        return gains

    def _part(self, column: str, value: str, tasks: list[int]) -> Part:
        gains: dict[str, Any] = {}
        for name, (by_task, scale) in self._gains.items():
            low, high = gain_interval(by_task[tasks].tolist())
            gains |= {name: fmean(by_task[tasks]) * scale, f"{name}_ci95": (low * scale, high * scale)}
        links = {
            name: episodes_link(
                split="eval",
                file=event["file"],
                figure=figure_name(FIGURE, column, value),
                about=f"Only tasks whose {column} is {value}",
            )
            for name, event in self.evaluations.items()
            if event.get("file")
        }
        success = {name: fmean(rates[tasks]) for name, rates in self._success.items()}
        intervals = {name: rate_interval(rates[tasks].tolist()) for name, rates in self._success.items()}
        return Part(value, len(tasks), success, intervals, links, **gains)


def _flatten(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Cell]]:
    """Yield each column with its value. A table inside a row gives columns such as `metadata.level`."""
    for name, value in row.items():
        if isinstance(value, dict) and name != "files":
            yield from _flatten(value, f"{prefix}{name}.")
        elif type(value) is int or (type(value) is float and np.isfinite(value)):
            yield prefix + name, value
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield prefix + name, text[:MAX_LABEL]


def _ranges(numbers: Sequence[float]) -> dict[Cell | None, str]:
    """Divide numbers into ranges with about equally many in each, and return the range of each number."""
    ordered = sorted(numbers)
    members: dict[int, list[float]] = {}
    range_of: dict[float, int] = {}
    for place, number in enumerate(ordered):
        members.setdefault(range_of.setdefault(number, place * RANGES // len(ordered)), []).append(number)
    return {number: f"{members[at][0]:.10g} to {members[at][-1]:.10g}" for number, at in range_of.items()}
