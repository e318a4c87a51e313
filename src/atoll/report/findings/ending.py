"""Findings about a run that did not simply take all of its steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from atoll.core.records import Event
from atoll.core.settings import REFERENCE
from atoll.report.findings.history import Finding, History
from atoll.store.events import has_finished, last_event

NO_ENDING = "it is running, or was killed"


def how_it_ended(run: History) -> Iterator[Finding]:
    if run.events and not has_finished(run.events):
        yield Finding("unfinished", f"The run has not finished: {_why_unfinished(run.events[-1])}.")

    planned = run.setting("steps")
    mastered = last_event(run.events, "step", "mastered")
    if mastered.get("type") == "mastered":
        message = (
            f"Training ended after {mastered['step']} of {planned} steps, as the tasks had nothing left to teach: "
            f"{mastered['message']}. To go on, train on harder tasks."
        )
        yield Finding("mastered", message)

    if was_replayed(run.events):
        message = (
            "The syncer had counted this island's steps before, so the weights are those of an earlier run. "
            "For a new run, give the syncer a new --folder."
        )
        yield Finding("replayed", message)

    synced = last_event(run.events, "step", "synced")
    if synced.get("type") == "synced" and synced["step"] < planned:
        message = (
            f"This island was told to stop after {synced['step']} of {planned} steps, and took the others' weights. "
            "If a quorum finished without it, raise islands.grace."
        )
        yield Finding("stopped_early", message, "islands.grace")


def was_replayed(events: Sequence[Event]) -> bool:
    """Return whether the syncer had already counted the steps of an island that has never been resumed.

    That is normal after a resume. In a new run folder, it means that the syncer's folder is from an earlier run.
    """
    starts = [event for event in events if event["type"] == "start"]
    if len(starts) != 1:
        return False
    syncer = starts[0].get("identity", {}).get("islands", {}).get("syncer", "")
    if REFERENCE.fullmatch(syncer):
        return False  # the user's own sync may record anything
    syncs = [event.get("sync") or {} for event in events] + [event for event in events if event["type"] == "synced"]
    return any(exchange["outcome"] == "replayed" for sync in syncs for exchange in sync.get("landed", ()))


def with_state_of_lock(findings: Sequence[Finding], in_use: bool | None) -> list[Finding]:
    """An event log cannot tell a run that is going on from one that was killed. The lock of its folder can."""
    if in_use is None:
        return list(findings)
    why = "it is running" if in_use else "no process is writing to its folder, so it was killed or this is a copy"
    return [
        replace(finding, message=finding.message.replace(NO_ENDING, why)) if finding.code == "unfinished" else finding
        for finding in findings
    ]


def _why_unfinished(last: Event) -> str:
    if last.get("error"):
        return last["error"]
    return "it was interrupted" if last["type"] == "stop" else NO_ENDING
