"""Gather a run's event logs for the gate, and check that nobody has edited them or cut them short."""

import os
from collections.abc import Iterator, Sequence

from atoll.core.errors import UserError
from atoll.core.settings import is_url
from atoll.report.gate import Failure, Proof, from_logs, island_index
from atoll.store.events import SECRET, UNFINISHED, secret
from atoll.store.folder import RunFolder
from atoll.store.places import is_run, open_run


def from_runs(places: Sequence[str]) -> Proof:
    """Run the gate on these run folders or URLs, and on any islands under them."""
    source = "signed event logs" if secret() else "event logs"
    by_location: dict[str, RunFolder] = {}  # so that an island that is also named by itself counts once
    for place in places:
        try:
            main_run = open_run(place)
            for run in [main_run, *main_run.islands()]:
                by_location[run.name if is_url(run.name) else os.path.realpath(run.name)] = run
        except UserError as error:
            if not is_run(place):
                raise
            return Proof(source, [Failure("edited", str(error))])

    runs = _without_abandoned_islands(list(by_location.values()))
    if failures := [failure for run in runs for failure in integrity_failures(run)]:
        return Proof(source, failures)
    return from_logs({run.name: run.log.live() for run in runs}, source)


def _without_abandoned_islands(runs: list[RunFolder]) -> list[RunFolder]:
    """Leave out an island that was killed, if the others finished without it. Its log rightly has no `stop` event."""
    syncs = [event for run in runs if run.log.sealed for event in run.log.live() if event["type"] == "synced"]
    finished = {index for sync in syncs for index in sync.get("finished", ())}
    if not finished:
        return runs
    return [run for run in runs if _ends_with_stop(run) or island_index(run.log.events) in finished]


def integrity_failures(run: RunFolder) -> Iterator[Failure]:
    """Yield the reason, if there is one, why the run's event log cannot be trusted to be whole."""
    log = run.log
    if log.lacks_secret:
        yield Failure("unchecked", f"{run.name}: the event log is signed, and cannot be checked without {SECRET}")
    elif _ends_with_stop(run) and not log.sealed:
        yield Failure("edited", f"{run.name}: the last line of the event log is not as it was written")
    elif secret() and not log.keyed:
        yield Failure("unsigned", f"{run.name}: {SECRET} is set, but anyone could have written this event log")
    elif log.keyed and (not log.sealed or _has_later_checkpoint(run)):
        yield Failure("truncated", f"{run.name}: the event log was cut short, or the run is going on or was killed")


def _ends_with_stop(run: RunFolder) -> bool:
    """A `seal` counts too, since someone may have edited the type of the last event."""
    return any(event["type"] == "stop" or "seal" in event for event in run.log.events[-1:])


def _has_later_checkpoint(run: RunFolder) -> bool:
    """A log that was cut back to an earlier `stop` looks whole. Only a checkpoint of a later step gives it away."""
    numbers = [path.name.removeprefix("step-") for path in run.path.glob("checkpoints/step-*")]
    saved_step = max((int(number) for number in numbers if number.isdecimal()), default=0)
    return saved_step > max(event.get("step", 0) for event in run.log.events if event["type"] != UNFINISHED)
