"""Draw a report and a run's progress in a notebook, as HTML with inline SVG.

There is no script, so it shows in a notebook that is not trusted. All text goes through `_tag`, which escapes it.
"""

import html
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from atoll.core.printable import step_count
from atoll.report.breakdown import Breakdown
from atoll.report.changes import Changes
from atoll.report.changes.wording import heading, most_telling
from atoll.report.curves import Points
from atoll.report.links import Counted
from atoll.report.never_solved import NeverSolved
from atoll.report.usage import describe_usage

WIDTH, HEIGHT = 280, 130  # of a chart, in pixels
LEFT, RIGHT, TOP, BOTTOM = 48, 270, 10, 110  # the edges of its plot
COLOUR = "#2b8cbe"  # it can be seen on a light page and on a dark one
MOST_UNSOLVED = 100  # tasks that are listed
# Jupyter would typeset the text between two dollar signs, unless it is inside an element with these classes.
NO_MATH = {"class": "tex2jax_ignore mathjax_ignore"}


class Html(str):
    """Markup, as opposed to text that has yet to be escaped."""


def in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel. It does not import IPython."""
    ipython = sys.modules.get("IPython")
    return bool(ipython) and getattr(ipython and ipython.get_ipython(), "kernel", None) is not None


def report_html(report: Mapping[str, Any]) -> str:
    """`report` has the fields of a `Report`."""
    title = f"Verdict: {report['verdict'].replace('_', ' ')}, after {step_count(report['steps'])}"
    if not report["steps"] and (report["before"] is not None or report["held_out"]):
        title = "Evaluation"
    rows = [_tag("tr", _cell("th", label), _cell("td", value)) for label, value in _figures(report) if value]
    findings = [_tag("li", finding.message, _examples("Examples", finding.evidence)) for finding in report["findings"]]
    charts = _charts(report["curves"] if report["steps"] else {})
    changes = most_telling(report["changes"])
    details = [
        *(_changes(each, name_env=len(changes) > 1) for each in changes),
        *map(_breakdown, report["by"].values()),
        *(_never_solved(split, unsolved) for split, unsolved in report["never_solved"].items() if unsolved.count),
    ]
    return _tag("div", _tag("h3", title), _tag("table", *rows), charts, _tag("ul", *findings), *details, **NO_MATH)


def progress_html(label: str, done: int, total: int, status: str, curves: Mapping[str, Points]) -> str:
    bar = _tag("progress", value=done, max=total)
    return _tag("div", _tag("p", f"{label} {done}/{total} ", bar, f" {status}"), _charts(curves), **NO_MATH)


def _figures(report: Mapping[str, Any]) -> Iterator[tuple[str, str | None]]:
    which = "Training tasks'" if report["hosted"] and report["hosted"]["split"] == "train" else "Held-out"
    yield f"{which} success (pass@1, {report['tasks']} tasks)", _change(report["before"], report["after"])
    yield "Gain", _gain(report["gain"], report["gain_ci95"])
    yield f"{which} reward", _change(report["reward_before"], report["reward_after"])
    yield "Gain in reward, on which the verdict rests", _gain(report["reward_gain"], report["reward_gain_ci95"])
    if len(report["envs"]) > 1:
        for name, env in report["envs"].items():
            yield f"Held-out success in {name}", _change(env["before"], env["after"])
    for name, scores in report["graders"].items():
        yield f"Grader {name}, held out", _change(scores.get("before"), scores.get("after"))
    rows = report["held_out"]
    for measure in next(iter(rows.values()), ()):
        values = [rows.get(evaluation, {}).get(measure) for evaluation in ("before", "after")]
        yield f"Held-out rows, {measure.replace('_', ' ')}", _change(*values)
    for evaluation, failed in report["failed"].items():
        counts = ", ".join(f"{count} {kind}" for kind, count in failed.items())
        yield f"Failed rollouts {evaluation}, counted as unsolved", counts
    yield "Training reward", _change(report["train_reward_first"], report["train_reward_last"])
    for line in describe_usage(report["judge"], report["hosted"]):
        label, _, value = line.rpartition(": ")
        yield label, value
    yield "Run folder", report["out"]
    yield "Model", report["model"]


def _changes(changes: Changes, name_env: bool) -> Html:
    rows = []
    for direction, listed in {"Rose": changes.rose, "Fell": changes.fell}.items():
        for change in listed:
            sides = [_examples(f"{side.share:.0%} of episodes", side) for side in (change.before, change.after)]
            rows.append([direction, change.label, *sides])
    for length in changes.lengths:
        if length.changed:
            before = _examples(f"{length.before:.1f}", length.episodes_before)
            after = _examples(f"{length.after:.1f}", length.episodes_after)
            rows.append(["Rose" if length.after > length.before else "Fell", length.name, before, after])
    body = _table(["", "Behaviour", "Before", "After"], rows) if rows else _tag("p", "Nothing, beyond chance.")
    return _tag("div", _tag("h4", heading(changes, name_env)), body)


def _examples(label: str, counted: Counted | None) -> str:
    """A notebook has no viewer to link to, so a figure unfolds into its examples."""
    if not counted:
        return ""
    items = [
        _tag("li", f"{example.prompt} (reward {example.reward:g})", _tag("pre", example.reply))
        for example in counted.examples
    ]
    return _tag("details", _tag("summary", label), _tag("ul", *items)) if items else label


def _breakdown(breakdown: Breakdown) -> Html:
    rows = []
    for part in breakdown.parts:
        low, high = list(part.success_ci95.values())[-1]
        success = f"{_change(*part.success.values())} (95% interval {low:.3f} to {high:.3f})"
        rows.append([part.value, str(part.tasks), success, _gain(part.gain, part.gain_ci95) or ""])
    table = _table([breakdown.column, "Tasks", "Success", "Gain"], rows)
    return _tag("details", _tag("summary", f"Held-out success by {breakdown.column}"), table)


def _never_solved(split: str, unsolved: NeverSolved) -> Html:
    kind = "held-out" if split == "eval" else "training"
    rows = [[task.task_id, task.prompt, str(task.episodes)] for task in unsolved.tasks[:MOST_UNSOLVED]]
    shown = f" (the first {len(rows)} are listed)" if len(rows) < unsolved.count else ""
    summary = _tag("summary", f"Never solved: {unsolved.count} of {unsolved.of} {kind} tasks{shown}")
    return _tag("details", summary, _table(["Task", "Prompt", "Episodes"], rows))


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> Html:
    lines = [_tag("tr", *(_cell("td", cell) for cell in row)) for row in rows]
    return _tag("table", _tag("tr", *(_cell("th", head) for head in heads)), *lines)


def _change(*values: float | None) -> str:
    return " → ".join(f"{value:.3f}" for value in values if value is not None)


def _gain(gain: float | None, interval: Sequence[float] | None) -> str | None:
    if gain is None or not interval:
        return None
    return f"{gain:+.3f} (95% interval {interval[0]:+.3f} to {interval[1]:+.3f})"


def _cell(name: str, text: str) -> Html:
    return _tag(name, text, style="text-align: left")


def _charts(curves: Mapping[str, Points]) -> Html:
    charts = [_chart(title, points) for title, points in curves.items()]
    return _tag("div", *charts, style="display: flex; flex-wrap: wrap; gap: 12px")


def _chart(title: str, points: Points) -> Html:
    first, last = points[0][0], points[-1][0]
    values = [value for _, value in points]
    low, high = min(0.0, *values), max(0.0, *values)
    if high == low:
        high = 1.0

    def place(step: float, value: float) -> tuple[float, float]:
        x = LEFT + (RIGHT - LEFT) * (step - first) / (last - first or 1)
        y = BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low)
        return round(x, 1), round(y, 1)

    places = [place(step, value) for step, value in points]
    line = " ".join(f"{x},{y}" for x, y in places)
    dots = [_tag("circle", cx=x, cy=y, r=2, fill=COLOUR) for x, y in places] if len(places) <= 30 else []
    drawing = _tag(
        "svg",
        _tag("path", d=f"M{LEFT} {TOP}V{BOTTOM}H{RIGHT}", fill="none", stroke="gray"),
        _tag("polyline", points=line, fill="none", stroke=COLOUR, stroke_width=1.5),
        *dots,
        _label(f"{high:.3g}", LEFT - 4, TOP + 4, "end"),
        _label(f"{low:.3g}", LEFT - 4, BOTTOM, "end"),
        _label(f"step {first:.0f}", LEFT, HEIGHT - 4, "start"),
        _label(f"{last:.0f}", RIGHT, HEIGHT - 4, "end"),
        width=WIDTH,
        height=HEIGHT,
        role="img",
        aria_label=title,
    )
    return _tag("div", _tag("div", title), drawing)


def _label(text: str, x: int, y: int, anchor: str) -> Html:
    return _tag("text", text, x=x, y=y, text_anchor=anchor, font_size=11, fill="currentColor")


def _tag(name: str, /, *children: str, **attributes: object) -> Html:
    written = "".join(f' {key.replace("_", "-")}="{html.escape(str(value))}"' for key, value in attributes.items())
    content = "".join(child if isinstance(child, Html) else html.escape(child) for child in children)
    return Html(f"<{name}{written}>{content}</{name}>")
