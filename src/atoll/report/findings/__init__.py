"""Why a run may have learned less than it could: the cause, the evidence, and the setting to change."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from atoll.core.records import Event
from atoll.core.settings import REFERENCE
from atoll.report.findings import episodes, held_out, revised, rewards, updates
from atoll.report.findings.history import Finding, History

__all__ = ["Early", "Finding", "diagnose", "replayed"]


def diagnose(
    events: Sequence[Event], evaluations: Mapping[str, Event], changed: bool, undecided: bool
) -> list[Finding]:
    """`evaluations` are those `before` and `after` training. `undecided` says that they were inconclusive."""
    run = History(events)
    # One that is under way, or that will be resumed, is held to the evidence that it would be told on.
    so_far = History(events, live=bool(events) and events[-1].get("reason") not in ("finished", "failed"))
    found = [*_tasks(run), *_ending(run), *_training(so_far, changed)]
    places = {"training": run.steps} | {f"the evaluation {name} training": [e] for name, e in evaluations.items()}
    broken = [finding for where, each in places.items() for finding in episodes.failures(run, where, each)]
    found += [finding for finding in broken if finding.code == "failures"]
    found += _new((finding for finding in broken if finding.code == "crashes"), set())
    found += episodes.tampering(run)
    found += _new(
        (finding for where, each in places.items() for finding in episodes.limits(so_far, where, each)), set()
    )
    return found + ([held_out.undecided(run, evaluations, changed)] if undecided else [])


class Early:
    """The findings of a run that is under way, each once."""

    def __init__(self) -> None:
        self._told: set[tuple[str, str | None]] = set()

    def __call__(self, events: Sequence[Event]) -> list[Finding]:
        run = History(events, live=True)
        changed = len({event["hash"] for event in events if event["type"] == "publish"}) > 1
        found = [*_tasks(run), *held_out.too_few(run), *_training(run, changed), *episodes.tampering(run)]
        for where, each in {"training": run.steps, "the latest evaluation": run.evaluations[-1:]}.items():
            found += [*episodes.failures(run, where, each), *episodes.limits(run, where, each)]
        return _new(found, self._told)


def _new(findings: Iterable[Finding], told: set[tuple[str, str | None]]) -> list[Finding]:
    new = []
    for finding in findings:
        if (finding.code, finding.about) not in told:
            told.add((finding.code, finding.about))
            new.append(finding)
    return new


def _tasks(run: History) -> list[Finding]:
    notes = [Finding("tasks", note, about=f"note {n}") for n, note in enumerate(run.start.get("notes", []), 1)]
    return [*notes, *held_out.leaks(run), *held_out.copies(run)]


def _training(run: History, changed: bool) -> Iterator[Finding]:
    if run.steps:
        collapsed = [*updates.collapse(run)]  # then it is why steps are skipped, and larger ones would not help
        silent = [each for each in rewards.signal(run) if not (collapsed and each.code == "skipped")]
        yield from collapsed + silent
        if not (collapsed or any(each.code != "skipped" for each in silent) or held_out.learns(run)):
            yield from rewards.little_signal(run)
        yield from held_out.fall(run)
        yield from updates.lost(run, changed)
        for look in (updates.off_policy, updates.critic, held_out.no_transfer, revised.hints, revised.taste):
            yield from look(run)


def _ending(run: History) -> Iterator[Finding]:
    events = run.events
    if events and not (events[-1]["type"] == "stop" and events[-1]["reason"] == "finished"):
        why = events[-1].get("error") or (
            "it was interrupted" if events[-1]["type"] == "stop" else "it is running, or was killed"
        )
        yield Finding("unfinished", f"The run has not finished: {why}.")
    last = next((event for event in reversed(events) if event["type"] in ("step", "mastered")), {})
    if last.get("type") == "mastered":
        message = f"Training ended after {last['step']} of {run.value('steps')} steps, as the tasks had nothing left to"
        yield Finding("mastered", f"{message} teach: {last['message']}. To go on, train on harder tasks.")
    if replayed(events):
        message = "The syncer had counted this island's steps before, so the weights are those of an earlier life."
        yield Finding("replayed", f"{message} For a new run, give the syncer a new --folder.")
    end = next((event for event in reversed(events) if event["type"] in ("step", "synced")), {})
    if end.get("type") == "synced" and end["step"] < (wanted := run.value("steps")):
        message = f"This island was told to stop after {end['step']} of {wanted} steps, and took the others' weights."
        message += " If a quorum finished without it, raise islands.grace."
        yield Finding("stopped_early", message, "islands.grace")


def replayed(events: Sequence[Event]) -> bool:
    """Whether an island's first life found its steps counted already."""
    starts = [event for event in events if event["type"] == "start"]
    facts = [event.get("sync") or {} for event in events] + [event for event in events if event["type"] == "synced"]
    own = len(starts) == 1 and not REFERENCE.fullmatch(
        starts[0].get("identity", {}).get("islands", {}).get("syncer", "")
    )
    return own and any(each["outcome"] == "replayed" for fact in facts for each in fact.get("landed", ()))
