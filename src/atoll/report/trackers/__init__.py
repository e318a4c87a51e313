"""Send the tape's figures to trackers. Each has a process of its own, so none can stop or slow training."""

import hashlib
import json
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic import Field

from atoll.core import extras
from atoll.core.records import Episode, Event
from atoll.core.settings import Settings
from atoll.report.figures import figures
from atoll.report.verdict import report_on

if TYPE_CHECKING:
    from atoll.store.folder import RunFolder

PATIENCE = 60.0  # how long a run that has ended waits for a tracker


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
    """A watcher. Once any rollback is marked, it sends what the tape holds, and then each new event."""

    def __init__(
        self, settings: TrackSettings, config: dict[str, Any], folder: "RunFolder", tell: Callable[[str], None]
    ) -> None:
        self._settings, self._config, self._folder, self._tell = settings, config, folder, tell
        self._children: list[_Child] = []
        self._sent = 0

    def __call__(self, event: Event, episodes: Sequence[Episode]) -> None:
        tape = self._folder.log
        if event["type"] not in ("publish", "step", "eval", "held_out"):
            return
        if not self._sent:
            opening = {
                "project": self._settings.wandb,
                "name": _name(self._folder.name),
                "id": hashlib.sha256(json.dumps(tape.events[0]).encode()).hexdigest()[:16],
                "config": self._config,
            }
            self._children = [_Child(name, self._folder, opening, self._tell) for name in self._settings.names]
        standing = {*map(id, tape.live())} if not self._sent else None
        for line, each in enumerate(tape.events[self._sent :], self._sent):
            if (standing is None or id(each) in standing) and (values := figures(each)):
                self._send({"line": line, "step": each["step"], "time": each["time"], "values": values})
        self._sent = len(tape.events)

    def close(self) -> None:
        if self._children:
            report = vars(report_on(self._folder))
            summary = {key: report[key] for key in ("verdict", "before", "after", "gain", "gain_ci95")}
            self._send({"summary": summary, "failed": self._folder.log.events[-1].get("reason") != "finished"})
        for child in self._children:
            child.close()

    def _send(self, message: dict[str, Any]) -> None:
        for child in self._children:
            child.waiting.put(message)


def _name(out: str) -> str:
    """Its folder's, which for an island or a later evaluation is only a number."""
    return re.sub(r"^.*?([^/]+(/(islands|evals)/\d+)*)/*$", r"\1", out)


class _Child:
    def __init__(self, name: str, folder: "RunFolder", opening: dict[str, Any], tell: Callable[[str], None]) -> None:
        self._name, self._folder, self._tell = name, folder.path, tell
        self.waiting = queue.SimpleQueue[dict[str, Any] | None]()
        self.waiting.put(opening)
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._feed, name=f"atoll-{name}", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.waiting.put(None)
        try:
            self._thread.join(PATIENCE)
        finally:
            if self._process and self._process.poll() is None:
                self._process.kill()
                self._thread.join()

    def _feed(self) -> None:
        log = self._folder / "logs" / f"{self._name}.log"
        command = [sys.executable, "-P", "-m", "atoll.report.trackers.worker", self._name, str(self._folder)]
        with suppress(OSError):
            log.parent.mkdir(exist_ok=True)
            with log.open("ab") as output:
                # Ctrl-C is for the run, which has more to send. If that is killed, the pipe closes.
                process = self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
                )
            assert process.stdin
            with process.stdin as pipe:
                while message := self.waiting.get():
                    pipe.write(json.dumps(message).encode() + b"\n")
                    pipe.flush()
        if not self._process or self._process.wait():
            self._tell(
                f"The tracker {self._name} failed, or did not answer: see {log}. The run is not affected, "
                "and the same command sends what is missing."
            )
