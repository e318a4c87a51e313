"""Gather a run's tapes for the gate, and see that they are as they were written."""

import os
from collections.abc import Iterator, Sequence

from atoll.core.errors import UserError
from atoll.core.settings import is_url
from atoll.report.gate import Failure, Proof, from_tapes, island_index
from atoll.store.events import SECRET, secret
from atoll.store.folder import RunFolder
from atoll.store.places import is_run, open_run


def from_runs(places: Sequence[str]) -> Proof:
    source, found = "signed tapes" if secret() else "tapes", {}
    for place in places:
        try:
            for run in [first := open_run(place), *first.islands()]:
                found[run.name if is_url(run.name) else os.path.realpath(run.name)] = run
        except UserError as error:
            if not is_run(place):
                raise
            return Proof(source, [Failure("edited", str(error))])
    runs = list(found.values())
    # An island that the others finished without may have been killed, which leaves a tape with no end.
    ends = [event for run in runs if run.log.sealed for event in run.log.live() if event["type"] == "synced"]
    if finished := {index for end in ends for index in end.get("finished", ())}:
        runs = [run for run in runs if _has_end(run) or island_index(run.log.events) in finished]
    if failures := [failure for run in runs for failure in _forged(run)]:
        return Proof(source, failures)
    return from_tapes({run.name: run.log.live() for run in runs}, source)


def _forged(run: RunFolder) -> Iterator[Failure]:
    tape = run.log
    if tape.locked:
        yield Failure("unchecked", f"{run.name}: the tape is signed, and is unchecked without {SECRET}")
    elif secret() and not tape.keyed:
        yield Failure("unsigned", f"{run.name}: {SECRET} is set, but anyone could have written this tape")
    elif _has_end(run) and not tape.sealed:
        yield Failure("edited", f"{run.name}: the last line of the tape is not as it was written")
    elif tape.keyed and not (tape.sealed and _saved_step(run) <= max(event.get("step", 0) for event in tape.events)):
        yield Failure("truncated", f"{run.name}: the tape was cut short, or the run is going on or was killed")


def _has_end(run: RunFolder) -> bool:
    return any(event["type"] == "stop" or "seal" in event for event in run.log.events[-1:])


def _saved_step(run: RunFolder) -> int:
    """A tape that was cut back to an earlier stop looks whole, but for the checkpoints that came later."""
    names = [each.name.removeprefix("step-") for each in run.path.glob("checkpoints/step-*")]
    return max((int(name) for name in names if name.isdecimal()), default=0)
