"""Send the event log's metrics to trackers. Each has a process of its own, so none can stop or slow training."""

import hashlib
import json
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import Field

from atoll.core import extras
from atoll.core.processes import Child
from atoll.core.records import Episode, Event
from atoll.core.settings import Settings
from atoll.report.figures import figures
from atoll.report.verdict import make_report
from atoll.store.folder import RunFolder

CLOSE_SECONDS = 60.0  # how long a run that has ended waits for a tracker


class TrackSettings(Settings):
    wandb: str | None = Field(default=None, pattern=r"^([^/\\#?%:]+/)?[^/\\#?%:]+$")
    """A Weights & Biases project, as `PROJECT` or `ENTITY/PROJECT`."""
    tensorboard: bool | None = None
    """Write TensorBoard's files to `tensorboard/` in the run folder."""

    @property
    def names(self) -> list[str]:
        return [name for name, value in self if value]

    def require(self) -> None:
        for name in self.names:
            extras.require(name, name, f"track.{name}")


class Trackers:
    """Watches a run's events. It first sends the history that no rollback has undone, and then each new event."""

    def __init__(
        self, settings: TrackSettings, config: dict[str, Any], folder: RunFolder, warn: Callable[[str], None]
    ) -> None:
        self._settings = settings
        self._config = config
        self._folder = folder
        self._warn = warn
        self._trackers: list[_Tracker] = []
        self._events_sent = 0

    def __call__(self, event: Event, episodes: Sequence[Episode]) -> None:
        # By the time of any of these events, a resumed run has marked its rollback.
        if event["type"] not in ("publish", "step", "eval", "held_out"):
            return
        log = self._folder.log
        unsent = list(enumerate(log.events[self._events_sent :], self._events_sent))
        if not self._events_sent:
            self._start()
            live = {id(logged) for logged in log.live()}
            unsent = [(line, logged) for line, logged in unsent if id(logged) in live]
        for line, logged in unsent:
            if values := figures(logged):
                self._send({"line": line, "step": logged["step"], "time": logged["time"], "values": values})
        self._events_sent = len(log.events)

    def close(self) -> None:
        if self._trackers:
            report = vars(make_report(self._folder.log.live()))
            summary = {key: report[key] for key in ("verdict", "before", "after", "gain", "gain_ci95")}
            self._send({"summary": summary, "failed": self._folder.log.events[-1].get("reason") != "finished"})
        for tracker in self._trackers:
            tracker.close()

    def _start(self) -> None:
        header = {
            "project": self._settings.wandb,
            "name": _name(self._folder.name),
            "id": hashlib.sha256(json.dumps(self._folder.log.events[0]).encode()).hexdigest()[:16],
            "config": self._config,
        }
        self._trackers = [_Tracker(name, self._folder, self._warn) for name in self._settings.names]
        self._send(header)

    def _send(self, message: dict[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.messages.put(message)


def _name(out: str) -> str:
    """Name a run after its folder. An island's or a later evaluation's is only a number, so it keeps its parents."""
    return re.sub(r"^.*?([^/]+(/(islands|evals)/\d+)*)/*$", r"\1", out)


class _Tracker:
    """One tracker's process, and a thread that writes the queued messages to it."""

    def __init__(self, name: str, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._name = name
        self._folder = folder.path
        self._warn = warn
        self.messages = queue.SimpleQueue[dict[str, Any] | None]()  # None marks the end
        self._child: Child | None = None
        self._thread = threading.Thread(target=self._write_messages, name=f"atoll-{name}", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.messages.put(None)
        try:
            self._thread.join(CLOSE_SECONDS)
        finally:
            if self._child and self._child.status is None:
                self._child.kill()
                self._thread.join()

    def _write_messages(self) -> None:
        log = self._folder / "logs" / f"{self._name}.log"
        command = [sys.executable, "-P", "-m", "atoll.report.trackers.worker", self._name, str(self._folder)]
        with suppress(OSError):
            log.parent.mkdir(exist_ok=True)
            # It has no guard: if the run is killed, its input ends, and it uploads what it has and reports a failure.
            self._child = Child(command, guard=None, log=log, stdin=subprocess.PIPE)
            assert self._child.process.stdin
            with self._child.process.stdin as pipe:
                while message := self.messages.get():
                    pipe.write(json.dumps(message).encode() + b"\n")
                    pipe.flush()
        if not self._child or self._child.process.wait():
            self._warn(
                f"The tracker {self._name} failed, or did not answer: see {log}. The run is not affected, "
                "and the same command sends what is missing."
            )
