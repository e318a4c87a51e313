"""Work out from a run's event log how long it ran, and where that time went."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from atoll.core.records import Event
from atoll.report.curves import POINTS, downsample
from atoll.viewer.runs import Json, Run

# These can be written before the `start` of a resume, when the clock of a run that was killed must not go on.
BEFORE_A_START = ("placed", "checkpoint")


class _StepTime(NamedTuple):
    step: int
    rollouts: float
    learning: float
    islands: float


def running_times(events: Sequence[Event]) -> dict[str, float]:
    """Return for how many seconds the run had been running at each event, by the event's `prev`, which is unique.

    `events` are all those of the log. The time between a stop or a kill and the next start does not count.
    """
    times = {}
    elapsed = 0.0
    clock: float | None = None  # the time of the last event, while the run is going
    for event in events:
        is_work = event["type"] not in BEFORE_A_START or event.get("seconds")
        if event["type"] == "start":
            clock = event["time"]
        elif clock is not None and is_work:
            elapsed += max(0, event["time"] - clock)
            clock = None if event["type"] == "stop" else event["time"]
        times[event["prev"]] = elapsed
    return times


def where_the_time_went(run: Run) -> Json:
    """Return the seconds of each part of each step, and those of the whole run, which add up to its running time."""
    all_events = run.folder.log.events
    times = running_times(all_events)
    steps = _step_times(run.events)
    kept = {event["prev"] for event in run.events}
    total = {
        "Waiting for rollouts": sum(step.rollouts for step in steps),
        "Learning and updating the sampler": sum(step.learning for step in steps),
        "Waiting for other islands": sum(map(_waited, run.events)),
        "Evaluating": sum(_evaluating(run.events, times)),
        "Saving checkpoints": sum(event.get("seconds", 0) for event in run.events if event["type"] == "checkpoint"),
        "Steps that were not saved": sum(
            event["seconds"] for event in all_events if event["type"] == "step" and event["prev"] not in kept
        ),
    }
    running_time = max(times.values(), default=0)
    total["Starting, stopping and the rest"] = max(0, running_time - sum(total.values()))
    return {"steps": downsample(steps, POINTS // 3), "total": total}


def _step_times(events: Sequence[Event]) -> list[_StepTime]:
    steps: list[_StepTime] = []
    for event in events:
        if event["type"] == "step":
            rollouts, islands = event.get("rollout_seconds", 0), _waited(event)
            steps.append(_StepTime(event["step"], rollouts, max(0, event["seconds"] - rollouts - islands), islands))
        elif event["type"] == "synced" and steps:  # the final sync ends the last step
            steps[-1] = steps[-1]._replace(islands=steps[-1].islands + _waited(event))
    return steps


def _waited(event: Event) -> float:
    """Return how long a step or the final sync waited for other islands. A user's own sync may report anything."""
    if event["type"] not in ("step", "synced"):
        return 0
    sync = event.get("sync", event)
    waited = sync.get("waited") if isinstance(sync, dict) else None
    return waited if isinstance(waited, int | float) else 0


def _evaluating(events: Sequence[Event], times: dict[str, float]) -> Iterator[float]:
    """Yield the seconds of each evaluation, less those in which training went on beside it."""
    training = [_span(event, times) for event in events if event["type"] in ("step", "checkpoint")]
    for event in events:
        if event["type"] == "eval":
            start, end = _span(event, times)
            shared = 0.0
            for first, last in islice(training, bisect_right(training, start, key=lambda span: span[1]), None):
                if first >= end:
                    break
                shared += min(end, last) - max(start, first)
            yield max(0, end - start - shared)


def _span(event: Event, times: dict[str, float]) -> tuple[float, float]:
    end = times[event["prev"]]
    return end - event.get("seconds", 0), end
