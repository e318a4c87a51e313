"""The event log is a run's append-only file of JSON events.

Each event holds in `prev` the hash of the line before it, so an edit breaks the chain. If ATOLL_SECRET was set when the
run started, the log is keyed: its hashes are HMACs, which nobody can forge without the secret.
"""

import hashlib
import hmac
import io
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from atoll.core.errors import RunError, UserError
from atoll.core.nesting import is_deeper_than
from atoll.core.records import Event

SECRET = "ATOLL_SECRET"
EVENT_LOG = "events.jsonl"
# A run that fails stores the episodes that no step or evaluation has with an event of this type.
UNFINISHED = "unfinished"
MAX_LINE = 2**28  # bytes. A line can be long, since an evaluation lists all of its tasks
MAX_DEPTH = 100


def secret() -> bytes:
    return os.fsencode(os.environ.get(SECRET, ""))


class WrongSecret(UserError):
    """A keyed log's very first line fails its check, as every line would under another secret."""


class EventLog:
    """Reads and checks the file, which need not exist. Only the holder of the run folder's lock may append.

    Without its secret, a keyed log can be read, but it cannot be checked or added to.
    """

    def __init__(self, path: Path, data: bytes | None = None, name: str | None = None, use_secret: bool = True) -> None:
        """If the log was read from elsewhere, `data` is its content, and `name` says where from.

        Without `use_secret`, a keyed log is read as if no secret were set.
        """
        self._use_secret = use_secret
        self.path = path
        self.name = name or str(path)
        self.events: list[Event] = []
        self.keyed = bool(secret())
        self.referenced: set[str] = set()  # every episode file and image hash that an event names
        self._size = 0  # the bytes of the complete lines
        self._last_line = b""
        with path.open("rb") if data is None and path.exists() else io.BytesIO(data or b"") as file:
            while line := file.readline(MAX_LINE + 1):
                if len(line) > MAX_LINE:
                    raise self._bad_line(f"it is over {MAX_LINE >> 20} MB, so the event log is damaged")
                if not line.endswith(b"\n"):  # it is being written, or was cut off by a kill or a full disk
                    break
                self._load(line[:-1].removesuffix(b"\r"))
                self._size += len(line)

    @property
    def lacks_secret(self) -> bool:
        return self.keyed and not (self._use_secret and secret())

    @property
    def sealed(self) -> bool:
        """Whether the log ends with a `stop` event that has not been edited."""
        event = dict(self.events[-1]) if self.events else {}
        stored_seal = event.pop("seal", None)
        return stored_seal == self._seal(event)

    def append(self, kind: str, **fields: Any) -> Event:
        """Write an event to disk, and return it as a reader would get it."""
        event = {"type": kind, "time": round(time.time(), 3), **fields, "prev": self._hash(self._last_line)}
        if not self.events:
            event["keyed"] = self.keyed
        if kind == "stop":  # no later line will hold its hash, so it holds its own
            event["seal"] = self._seal(event)
        line = json.dumps(event, allow_nan=False).encode()
        written = _parse(line) if len(line) < MAX_LINE else None
        if not written:
            limits = f"{MAX_LINE >> 20} MB or {MAX_DEPTH} levels"
            raise RunError(f"the {kind} event is malformed, or is over {limits}, too much for the event log")
        with self.path.open("ab") as file:
            file.truncate(self._size)  # removes an incomplete last line
            file.write(line + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._add(written, line)
        self._size += len(line) + 1
        return written

    def live(self) -> list[Event]:
        """Return the events that no rollback has undone."""
        return live(self.events)

    def _load(self, line: bytes) -> None:
        event = _parse(line)
        if not event:
            raise self._bad_line("this is not an event, so the event log is damaged")
        if not self.events:
            self.keyed = bool(event.get("keyed"))
        if not self.lacks_secret and event["prev"] != self._hash(self._last_line):
            cause = "the event log was edited"
            if self.keyed:
                cause = f"{SECRET} is not this run's, or {cause}"
            error = self._bad_line(f"it does not follow from the line before: {cause}")
            raise WrongSecret(str(error)) if self.keyed and not self.events else error
        self._add(event, line)

    def _bad_line(self, problem: str) -> UserError:
        return UserError(f"{self.name}, line {len(self.events) + 1}: {problem}")

    def _add(self, event: Event, line: bytes) -> None:
        self.events.append(event)
        self.referenced.update([event.get("file", ""), *event.get("images", ())])
        self._last_line = line

    def _hash(self, data: bytes) -> str:
        key = secret() if self.keyed else b""
        return hmac.new(key, data, "sha256").hexdigest() if key else hashlib.sha256(data).hexdigest()

    def _seal(self, event: Event) -> str:
        return self._hash(b"seal " + json.dumps(event).encode())


def live(events: Sequence[Event]) -> list[Event]:
    """Return the events that no rollback has undone. A resume rolls back the steps after its checkpoint.

    It also runs the tasks of an unfinished step or evaluation again, so those episodes no longer count.
    """
    kept: list[Event] = []
    for event in events:
        if event["type"] == "start":
            kept = [earlier for earlier in kept if earlier["type"] != UNFINISHED]
        if event["type"] == "rollback":
            kept = [earlier for earlier in kept if earlier.get("step", 0) <= event["step"]]
        kept.append(event)
    return kept


def last_event(events: Sequence[Event], *kinds: str) -> Event:
    """Return the last event of one of these types, or an empty dict."""
    return next((event for event in reversed(events) if event["type"] in kinds), {})


def has_finished(events: Sequence[Event]) -> bool:
    """Return whether the run came to its end, and has not been started again since."""
    return bool(events) and events[-1]["type"] == "stop" and events[-1]["reason"] == "finished"


def _parse(line: bytes) -> Event | None:
    """Return the line's event, or None if it lacks something that every reader relies on."""
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match event:
        case {"type": str(), "prev": str()} if _has_valid_fields(event) and not is_deeper_than(event, MAX_DEPTH):
            return event
    return None


def _has_valid_fields(event: Event) -> bool:
    if event["type"] == "rollback" and "step" not in event:
        return False
    images = event.get("images", [])
    return (
        isinstance(event.get("step", 0), int)
        and isinstance(event.get("file", ""), str)
        and isinstance(images, list)
        and all(isinstance(image, str) for image in images)
    )
