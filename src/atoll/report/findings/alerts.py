"""Report a run's findings while it trains."""

from collections.abc import Callable, Sequence

from atoll.core.records import Episode, Event
from atoll.report.findings import NewFindings


class Alerts:
    """A watcher that passes each event on to another watcher, and adds a `finding` event for each new finding."""

    def __init__(
        self, read_events: Callable[[], Sequence[Event]], watcher: Callable[[Event, Sequence[Episode]], None]
    ) -> None:
        self._read_events = read_events
        self._watcher = watcher
        self._new_findings = NewFindings()
        self._planned_steps = 0
        self._has_checked = False

    def __call__(self, event: Event, episodes: Sequence[Episode]) -> None:
        self._watcher(event, episodes)
        if event["type"] == "start":
            self._planned_steps = event["identity"]["steps"]
        elif self._check_is_due(event):
            self._has_checked = True
            for finding in self._new_findings(self._read_events()):
                self._watcher({"type": "finding", **vars(finding)}, ())

    def _check_is_due(self, event: Event) -> bool:
        match event["type"]:
            case "publish":  # the first one comes after any rollback, and before any rollout
                return not self._has_checked
            case "step":  # a check reads the whole event log, so checks get rarer as the log grows
                return event["step"] % (1 + event["step"] // 100) == 0
            case "eval":  # the last evaluation needs no check, since the report follows it
                return event["step"] < self._planned_steps
        return False
