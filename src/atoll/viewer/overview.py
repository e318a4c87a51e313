"""What the tape alone says of a run: its report, its curves, and where its time went."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from atoll.core.records import Event
from atoll.viewer.runs import Json, Run, summary

POINTS = 300  # of a line, at most; past that, each is the mean of several steps
ALL = ""  # the line of all environments together


def _each(key: str) -> Callable[[Json], float | None]:
    return lambda facts: facts[key] / facts["episodes"] if facts.get("episodes") and key in facts else None


def _share(key: str) -> Callable[[Json], float | None]:
    return lambda facts: sum(facts[key].values()) / facts["episodes"] if key in facts and facts["episodes"] else None


# Each is read from an event, and from what it says of each environment.
CURVES: dict[str, tuple[str, Callable[[Json], float | None]]] = {
    "Held-out success": ("eval", lambda facts: facts.get("success")),
    "Training reward": ("step", lambda facts: facts.get("reward")),
    "Training success": ("step", lambda facts: None if facts.get("reward") is None else facts.get("success")),
    "Taste": ("step", lambda facts: facts.get("taste", {}).get("mean")),
    "Groups rescued by a hint": ("step", lambda facts: facts.get("hints", {}).get("rescued")),
    "Entropy": ("step", lambda facts: facts.get("entropy")),
    "Sampled tokens an episode": ("step", _each("sampled_tokens")),
    "Share of episodes failed": ("step", _share("failures")),
    "Share of episodes crashed": ("step", _share("crashes")),
    "Loss": ("step", lambda facts: facts.get("loss")),
    "Gradient norm": ("step", lambda facts: facts.get("grad_norm")),
    "Share of tokens masked": ("step", lambda facts: facts.get("masked")),
    "Critic's explained variance": ("step", lambda facts: facts.get("critic", {}).get("explained_variance")),
    "Sampler's gap to the learner": ("step", lambda facts: facts.get("gap", {}).get("0", {}).get("mean")),
}


def overview(run: Run) -> Json:
    curves: dict[str, dict[str, dict[int, float]]] = {title: {} for title in CURVES}
    settings = run.start.get("evaluation")  # one under other settings does not belong on the same line
    for title, line, step, value in _measures([e for e in run.events if e.get("settings", settings) == settings]):
        curves.setdefault(title, {}).setdefault(line, {})[step] = value
    return summary(run) | {
        "name": run.name,
        "report": {key: value for key, value in asdict(run.report).items() if key not in ("out", "model", "served")},
        "unchecked": run.folder.log.locked,
        "curves": {
            title: {line: _thinned(sorted(points.items())) for line, points in lines.items()}
            for title, lines in curves.items()
            if lines
        },
        "seconds": _seconds(run.events),
    }


def _measures(events: Sequence[Event]) -> Iterator[tuple[str, str, int, float]]:
    for event in events:
        envs = event.get("envs", {})
        for title, (kind, read) in CURVES.items():
            for line, facts in [(ALL, event), *envs.items()] if event["type"] == kind else ():
                if (value := read(facts)) is not None:
                    yield title, line, event["step"], value
        if event["type"] == "held_out":
            for measure, value in event["measures"].items():
                yield f"Held-out rows: {measure.replace('_', ' ')}", ALL, event["step"], value


def _seconds(events: Sequence[Event]) -> Json:
    """Those of each step by what it was doing, and the whole run's."""
    steps = [event for event in events if event["type"] == "step"]
    rows = []
    for step in steps:
        sync = step.get("sync")  # a user's own may put anything there
        waited = [step.get("rollout_seconds", 0), sync.get("waited", 0) if isinstance(sync, dict) else 0]
        rows.append((step["step"], waited[0], max(0, step["seconds"] - sum(waited)), waited[1]))
    parts = ["Waiting for rollouts", "Learning and publishing", "Waiting for islands"]
    total = {part: sum(row[column] for row in rows) for column, part in enumerate(parts, 1)}
    for part, kind in {"Evaluating": "eval", "Saving checkpoints": "checkpoint"}.items():
        total[part] = sum(event.get("seconds", 0) for event in events if event["type"] == kind)
    return {"steps": _thinned(rows, POINTS // 3), "total": total}


def _thinned(rows: Sequence[Sequence[Any]], most: int = POINTS) -> list[list[float]]:
    """Rows start with their step. One that stands for several has the last step, and the mean of the rest."""
    size = math.ceil(len(rows) / most) or 1
    chunks = ([*zip(*rows[start : start + size], strict=True)] for start in range(0, len(rows), size))
    return [[steps[-1], *(float(f"{fmean(column):.5g}") for column in columns)] for steps, *columns in chunks]
