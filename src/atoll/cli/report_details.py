"""Format the parts of a report that come from its episodes: breakdowns, tasks never solved, and what changed."""

from collections.abc import Iterator, Sequence

from atoll.report.breakdown import Breakdown, Part
from atoll.report.changes.wording import describe_steps, heading, most_telling
from atoll.report.links import Counted
from atoll.report.verdict import Report

MOST_CHANGES = 4  # in each direction. The viewer and the JSON have more


def breakdown_lines(report: Report, in_full: bool) -> Iterator[str]:
    breakdowns = list(report.by.values())
    if in_full:
        for breakdown in breakdowns:
            yield from _breakdown_table(breakdown)
    elif breakdowns:
        column = _short(breakdowns[0].column)
        lowest = sorted(breakdowns[0].parts, key=_latest)[:3]
        parts = ", ".join(f"{_short(part.value)} {_latest(part):.2f} ({part.tasks} tasks)" for part in lowest)
        yield f"Lowest success by {column}: {parts}. See all with: atoll report RUN --by {column}"


def _latest(part: Part) -> float:
    return list(part.success.values())[-1]


def _breakdown_table(breakdown: Breakdown) -> Iterator[str]:
    first = breakdown.parts[0]
    sides = list(first.success)
    heads = [_short(breakdown.column), "tasks", *(sides if sides[1:] else ["success"])]
    heads += ["gain"] if first.gain_ci95 else []
    heads += ["gain in reward"] if first.reward_gain_ci95 else []
    rows = [heads]
    for part in breakdown.parts:
        row = [_short(part.value), str(part.tasks)]
        row += [_with_interval(part.success[side], part.success_ci95[side], ".2f") for side in sides]
        for gain, interval in ((part.gain, part.gain_ci95), (part.reward_gain, part.reward_gain_ci95)):
            if gain is not None and interval:
                row.append(_with_interval(gain, interval, "+.2f"))
        rows.append(row)
    yield f"Held-out success by {heads[0]}, with 95% intervals. Each holds by itself, so about 1 in 20 may miss:"
    yield from _aligned(rows)
    if breakdown.left_out:
        yield f"  and {breakdown.left_out} more values, with no more tasks than these"


def _with_interval(value: float, interval: tuple[float, float], form: str) -> str:
    return f"{value:{form}} ({interval[0]:{form}} to {interval[1]:{form}})"


def never_solved_lines(report: Report, in_full: bool) -> Iterator[str]:
    for split, unsolved in report.never_solved.items():
        tasks = "held-out tasks" if split == "eval" else f"tasks of training {describe_steps(unsolved.steps)}"
        if report.hosted and report.hosted["split"] == "train":
            tasks = "training tasks"
        line = f"Never solved: {unsolved.count} of the {unsolved.of} {tasks}"
        if in_full:
            yield line
            yield from _aligned(
                [
                    [task.env, task.task_id, _episodes(task.episodes, task.failed), _short(task.prompt[-70:], 70)]
                    for task in unsolved.tasks
                ]
            )
            if unsolved.count > len(unsolved.tasks):
                yield f"  and {unsolved.count - len(unsolved.tasks)} more"
        elif unsolved.count:
            names = [_short(task.task_id) for task in unsolved.tasks[:3]]
            rest = ", …" if unsolved.count > len(names) else ""
            yield f"{line} ({', '.join(names)}{rest})"
    if not in_full and any(unsolved.count > 3 for unsolved in report.never_solved.values()):
        yield "  To list them all: atoll report RUN --unsolved"


def _episodes(episodes: int, failed: int) -> str:
    counted = "1 episode" if episodes == 1 else f"{episodes} episodes"
    return f"{counted}, {failed} failed" if failed else counted


def change_lines(report: Report) -> Iterator[str]:
    comparisons = most_telling(report.changes)
    for changes in comparisons:
        rows = []
        for direction, listed in {"rose": changes.rose, "fell": changes.fell}.items():
            for change in listed[:MOST_CHANGES]:
                shares = f"{change.before.share:.0%} to {change.after.share:.0%} of episodes"
                example = _example(change.after if direction == "rose" else change.before)
                rows.append([direction, _short(change.label), shares, example])
        for length in changes.lengths:
            if length.changed:
                direction = "rose" if length.after > length.before else "fell"
                values = f"{length.before:.1f} to {length.after:.1f}"
                rows.append([direction, length.name.lower(), values, _example(length.episodes_after)])
        yield heading(changes, name_env=len(comparisons) > 1) + (":" if rows else ": nothing, beyond chance")
        yield from _aligned(rows)
    if any(changes.found_any for changes in comparisons):
        yield "  To open the episodes behind each, run atoll view, and choose What changed."


def _example(counted: Counted) -> str:
    example = counted.examples[0]
    return f"{_short(example.task_id, 24)}: {_short(example.reply, 50)}"


def _short(text: str, most: int = 40) -> str:
    text = " ".join(text.encode(errors="replace").decode().replace("\n", " ⏎ ").split())
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield ("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))).rstrip()
