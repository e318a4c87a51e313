"""Build a run's overview from its event log alone: its report, its curves, and where its time went."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

from atoll.core.records import Event
from atoll.report.curves import POINTS, downsample, grader_title
from atoll.viewer.runs import Json, Run, summary

ALL = ""  # the name of the line for all environments together

# Returns a curve's value from an event, or from the event's metrics for one environment.
Reader = Callable[[Json], float | None]


class Curve(NamedTuple):
    event_type: str
    read: Reader


def _metric(*path: str) -> Reader:
    def read(metrics: Json) -> float | None:
        for key in path[:-1]:
            metrics = metrics.get(key, {})
        return metrics.get(path[-1])

    return read


def _per_episode(key: str) -> Reader:
    return lambda metrics: metrics[key] / metrics["episodes"] if metrics.get("episodes") and key in metrics else None


def _share_of_episodes(key: str) -> Reader:
    def read(metrics: Json) -> float | None:
        return sum(metrics[key].values()) / metrics["episodes"] if key in metrics and metrics["episodes"] else None

    return read


def _success_if_rewarded(metrics: Json) -> float | None:
    return None if metrics.get("reward") is None else metrics.get("success")


CURVES = {
    "Held-out success": Curve("eval", _metric("success")),
    "Training reward": Curve("step", _metric("reward")),
    "Training success": Curve("step", _success_if_rewarded),
    "Judge's score": Curve("step", _metric("judge", "score")),
    "Taste": Curve("step", _metric("taste", "mean")),
    "Groups rescued by a hint": Curve("step", _metric("hints", "rescued")),
    "Entropy": Curve("step", _metric("entropy")),
    "Sampled tokens an episode": Curve("step", _per_episode("sampled_tokens")),
    "Share of episodes failed": Curve("step", _share_of_episodes("failures")),
    "Share of episodes crashed": Curve("step", _share_of_episodes("crashes")),
    "Loss": Curve("step", _metric("loss")),
    "Gradient norm": Curve("step", _metric("grad_norm")),
    "Share of tokens masked": Curve("step", _metric("masked")),
    "Critic's explained variance": Curve("step", _metric("critic", "explained_variance")),
    "Sampler's gap to the learner": Curve("step", _metric("gap", "0", "mean")),
    "Share of routings that differ": Curve("step", _metric("gap", "0", "experts")),
}


def overview(run: Run) -> Json:
    return summary(run) | {
        "name": run.name,
        "report": {
            key: value for key, value in asdict(run.report).items() if key not in ("out", "model", "served", "curves")
        },
        "unchecked": run.folder.log.lacks_secret,
        "curves": _curves(run),
        "seconds": _seconds(run.events),
    }


def _curves(run: Run) -> Json:
    """Return the points of each line of each chart."""
    settings = run.start.get("evaluation")
    values: dict[str, dict[str, dict[int, float]]] = {title: {} for title in CURVES}  # by chart, line and step
    for event in run.events:
        # An evaluation under other settings does not belong on the same line.
        if event.get("settings", settings) == settings:
            for title, line, value in _points(event):
                values.setdefault(title, {}).setdefault(line, {})[event["step"]] = value
    return {
        title: {line: downsample(sorted(by_step.items())) for line, by_step in lines.items()}
        for title, lines in values.items()
        if lines
    }


def _points(event: Event) -> Iterator[tuple[str, str, float]]:
    """Yield the chart's title, the line's name and the value of each point that an event adds."""
    for title, curve in CURVES.items():
        if event["type"] == curve.event_type:
            for line, metrics in [(ALL, event), *event.get("envs", {}).items()]:
                value = curve.read(metrics)
                if value is not None:
                    yield title, line, value
    if event["type"] in ("step", "eval"):
        for line, metrics in [(ALL, event), *event.get("envs", {}).items()]:
            for name, score in metrics.get("graders", {}).items():
                yield grader_title(name) if event["type"] == "step" else f"Held-out grader: {name}", line, score
    if event["type"] == "held_out":
        for measure, value in event["measures"].items():
            yield f"Held-out rows: {measure.replace('_', ' ')}", ALL, value


class _StepTime(NamedTuple):
    step: int
    rollouts: float
    learning: float
    islands: float


def _seconds(events: Sequence[Event]) -> Json:
    """Return where the time went, in each step and in the whole run."""
    steps = [_step_time(event) for event in events if event["type"] == "step"]
    total = {
        "Waiting for rollouts": sum(step.rollouts for step in steps),
        "Learning and publishing": sum(step.learning for step in steps),
        "Waiting for islands": sum(step.islands for step in steps),
        "Evaluating": sum(event.get("seconds", 0) for event in events if event["type"] == "eval"),
        "Saving checkpoints": sum(event.get("seconds", 0) for event in events if event["type"] == "checkpoint"),
    }
    return {"steps": downsample(steps, POINTS // 3), "total": total}


def _step_time(event: Event) -> _StepTime:
    rollouts = event.get("rollout_seconds", 0)
    sync = event.get("sync")  # a user's own sync may put anything there
    islands = sync.get("waited", 0) if isinstance(sync, dict) else 0
    return _StepTime(event["step"], rollouts, max(0, event["seconds"] - (rollouts + islands)), islands)
