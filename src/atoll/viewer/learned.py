"""Serve the parts of a report that come from the episodes, and find again the episodes that each figure counted."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from typing import Any
from urllib.parse import parse_qs, unquote
from weakref import WeakKeyDictionary

from atoll.core.errors import UserError
from atoll.report import breakdown
from atoll.report.breakdown import HeldOutTasks
from atoll.report.changes import signs, what_changed
from atoll.report.changes.samples import Sample, Span, read_samples
from atoll.report.findings.history import History
from atoll.report.never_solved import never_solved
from atoll.report.verdict import before_and_after, with_learned
from atoll.viewer.index import rows_of
from atoll.viewer.runs import Json, Run

MAX_FIGURES = 256  # whose episodes are remembered, for one run
MAX_EXAMPLES = 60  # that a shared file has before its random sample


class _Reading:
    """What has been worked out from one state of a run. It keeps results, and not the episodes that they came from."""

    def __init__(self, run: Run) -> None:
        self.folder = run.folder
        self.history = History(run.events)
        self.log_findings = run.report.findings
        self.figures: dict[str, set[str]] = {}

    @cached_property
    def changes(self) -> Json:
        learned = what_changed(self.folder, self.history)
        return {
            "changes": [asdict(each) for each in learned.changes],
            "findings": [asdict(finding) for finding in with_learned(self.log_findings, learned)],
        }

    @cached_property
    def held_out(self) -> HeldOutTasks:
        return HeldOutTasks(self.folder, before_and_after(self.history.events, "eval"))

    @cached_property
    def unsolved(self) -> Json:
        problems: list[str] = []
        lists = never_solved(self.folder, self.history, self.held_out, problems)
        return {"lists": {split: asdict(each) for split, each in lists.items()}, "problems": problems[:5]}


_readings: WeakKeyDictionary[Run, _Reading] = WeakKeyDictionary()


def _reading(run: Run) -> _Reading:
    if run not in _readings:
        _readings[run] = _Reading(run)
    return _readings[run]


def changes(run: Run) -> Json:
    """Return what changed, and all of the run's findings."""
    return _reading(run).changes


def unsolved(run: Run) -> Json:
    return _reading(run).unsolved


def by_column(run: Run, column: str | None) -> Json:
    """Return the held-out results by a column: the one that is asked for, or else the likeliest."""
    held_out = _reading(run).held_out
    column = column or next(iter(held_out.suggested()), None)
    steps = {side: event["step"] for side, event in held_out.evaluations.items()}
    answer = {"columns": held_out.columns, "steps": steps, "breakdown": None, "why_not": None}
    if column in held_out.columns:
        return answer | {"breakdown": asdict(held_out.by(column))}
    return answer | {"why_not": held_out.why_not(column or "") if column or not held_out.columns else None}


def episodes_of(run: Run, figure: str, samples: dict[Span, list[Sample]] | None = None) -> set[str]:
    """Return the ids of the episodes that a figure counted. `samples` keeps what was read, for the next figure."""
    known = _reading(run).figures
    if figure not in known:
        if len(known) >= MAX_FIGURES:
            known.clear()
        match [unquote(part, errors="surrogatepass") for part in figure.split("/")]:
            case [breakdown.FIGURE, column, value]:
                known[figure] = _with_value(run, column, value)
            case [signs.FIGURE, "train" | "eval" as split, *steps, env, "early" | "late" as side, kind, name] if len(
                steps
            ) == 4 and all(step.isdecimal() and len(step) < 10 for step in steps):
                a, b, c, d = map(int, steps)
                span = Span("train" if split == "train" else "eval", (a, b), (c, d))
                samples = {} if samples is None else samples
                if span not in samples:
                    samples[span] = read_samples(run.folder, _reading(run).history, span, [])
                own = [sample for sample in samples[span] if sample.env == env]
                known[figure] = {
                    each.id for sample in own for each in signs.having(sample, (kind, name), side == "late")
                }
            case _:
                raise UserError("This link names no figure of the report. Open it again from the page that has it.")
    return known[figure]


def _with_value(run: Run, column: str, value: str) -> set[str]:
    held_out = _reading(run).held_out
    tasks = held_out.tasks_by_value(column).get(value, [])
    keys = {held_out.rows[row] for task in tasks for row in held_out.tasks[task]}
    files = [event["file"] for event in held_out.evaluations.values() if event.get("file")]
    ids = set()
    for file in files:
        with suppress(UserError):  # the list says which file it is
            ids |= {row.id for row in rows_of(run, file) if (row.env, row.task) in keys}
    return ids


def shared(run: Run) -> Json:
    """Return these answers for a shared file. Of the columns, it has only those that look like kinds of task."""
    columns = _reading(run).held_out.suggested()
    breakdowns = [by_column(run, column) | {"columns": columns} for column in columns or [""]]
    return {"changes": changes(run), "unsolved": unsolved(run), "breakdowns": breakdowns}


def examples_in(run: Run, answers: Json) -> list[str]:
    """Return the addresses of one example for each finding, and for each behaviour that rose or fell."""
    comparisons = answers["changes"]["changes"]
    figures = [finding["evidence"] for finding in answers["changes"]["findings"] if finding["evidence"]]
    for each in comparisons:
        figures += [change["after"] for change in each["rose"]] + [change["before"] for change in each["fell"]]
    ids = [figure["examples"][0]["id"] for figure in figures[:MAX_EXAMPLES]]
    ranges = [each[side] for each in comparisons for side in ("steps_before", "steps_after")]
    address_of: dict[str, str] = {}
    for file, event in run.episode_files.items():
        if ids and run.island_of(file) is run and any(first <= event["step"] <= last for first, last in ranges):
            with suppress(UserError):
                address_of |= {row.id: row.at for row in rows_of(run, file) if row.id in ids}
    return [address_of[each] for each in ids if each in address_of]


def figures_in(run: Run, answers: Json, sampled: set[str]) -> dict[str, list[str]]:
    """Return for each figure that these answers link to which of the `sampled` episodes it counted."""
    figures = [figure for link in _links(answers) for figure in parse_qs(link).get("figure", ())]
    samples: dict[Span, list[Sample]] = {}
    return {figure: sorted(episodes_of(run, figure, samples) & sampled) for figure in figures}


def _links(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from [value["link"]] if "link" in value else value.get("links", {}).values()
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _links(item)
