"""Say what state a run is in, and whether its event log can be trusted."""

from collections.abc import Sequence
from typing import Literal

from atoll.core.errors import UserError
from atoll.core.records import Event
from atoll.report.gate_logs import integrity_failures
from atoll.store.events import secret
from atoll.store.folder import RunFolder

# "unsigned" is for a log that is not keyed although a secret is set here: anyone could have written it.
Check = Literal["wrong_secret", "no_secret", "unsigned", "checked"]
WORST_FIRST: tuple[Check, ...] = ("wrong_secret", "no_secret", "unsigned", "checked")


def state_of(last_event: Event, in_use: bool | None) -> str:
    """Return why the run stopped. If its log does not say, it is "running", "killed", or just "unfinished"."""
    if last_event.get("type") == "stop":
        return last_event["reason"]
    if in_use is None:
        return "unfinished"
    return "running" if in_use else "killed"


def check_of(folders: Sequence[RunFolder]) -> Check | None:
    """Return how well the least trustworthy of these logs was checked, or None if no secret is involved.

    Raise `UserError` if one was edited, so that no verdict is ever shown for it.
    """
    checks = {_check(folder) for folder in folders}
    return next((check for check in WORST_FIRST if check in checks), None)


def _check(folder: RunFolder) -> Check | None:
    log = folder.log
    if log.lacks_secret:
        return "wrong_secret" if secret() else "no_secret"
    for failure in integrity_failures(folder):
        if failure.kind == "unsigned":
            return "unsigned"
        # A log with no seal is merely that of a run that has not stopped, which has no verdict.
        if failure.kind == "edited" or log.sealed:
            raise UserError(failure.message)
    return "checked" if log.keyed else None
