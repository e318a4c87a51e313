"""The tape: an append-only file of events, each with the hash of the line before it."""

import hashlib
import hmac
import io
import json
import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from atoll.core.errors import RunError, UserError
from atoll.core.nesting import deeper
from atoll.core.records import Event

SECRET = "ATOLL_SECRET"
EVENT_LOG = "events.jsonl"
MAX_LINE = 2**28  # bytes. An evaluation names each of its tasks
MAX_DEPTH = 100


def secret() -> bytes:
    return os.environb.get(SECRET.encode(), b"") if os.supports_bytes_environ else os.environ.get(SECRET, "").encode()


def _link(line: bytes, key: bytes) -> str:
    return hmac.new(key, line, "sha256").hexdigest() if key else hashlib.sha256(line).hexdigest()


class EventLog:
    """Reads and checks the file, which need not exist. Only the holder of the run folder's lock may append.

    A keyed tape can be read without its secret, unchecked, but not added to.
    """

    def __init__(self, path: Path, data: bytes | None = None, name: str | None = None) -> None:
        """With `data`, the tape was read from elsewhere, and `name` says where."""
        self.path, self.name = path, name or str(path)
        self.events: list[Event] = []
        self.keyed = bool(secret())
        self.named: set[str] = set()  # the episode files and the images' hashes of every event
        self._size, self._last = 0, b""
        with path.open("rb") if data is None and path.exists() else io.BytesIO(data or b"") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), b""), 1):
                if len(line) > MAX_LINE:
                    raise UserError(
                        f"{self.name}, line {number}: it is over {MAX_LINE >> 20} MB, so the tape is damaged"
                    )
                if not line.endswith(b"\n"):  # torn by a kill or a full disk, or being written
                    break
                self._check(number, line[:-1].removesuffix(b"\r"))
                self._size += len(line)

    def _check(self, number: int, line: bytes) -> None:
        if not (event := _event(line)):
            raise UserError(f"{self.name}, line {number}: this is not an event, so the tape is damaged")
        if number == 1:
            self.keyed = bool(event.get("keyed"))
        if not self.locked and event["prev"] != _link(self._last, self._key):
            cause = f"{SECRET} is not this run's, or the tape was edited" if self.keyed else "the tape was edited"
            raise UserError(f"{self.name}, line {number}: it does not follow from the line before: {cause}")
        self._add(event, line)

    def _add(self, event: Event, line: bytes) -> None:
        self.events.append(event)
        self.named.update([event.get("file", ""), *event.get("images", ())])
        self._last = line

    @property
    def locked(self) -> bool:
        return self.keyed and not secret()

    @property
    def sealed(self) -> bool:
        """Whether it ends with a `stop` line that is as it was written."""
        event = dict(self.events[-1]) if self.events else {}
        seal = event.pop("seal", None)
        return seal == _link(b"seal " + json.dumps(event).encode(), self._key)

    @property
    def _key(self) -> bytes:
        return secret() if self.keyed else b""

    def append(self, kind: str, **fields: Any) -> Event:
        event = {"type": kind, "time": round(time.time(), 3), **fields, "prev": _link(self._last, self._key)}
        if not self.events:
            event["keyed"] = self.keyed
        if kind == "stop":  # no later line vouches for it
            event["seal"] = _link(b"seal " + json.dumps(event).encode(), self._key)
        line = json.dumps(event, allow_nan=False).encode()
        if len(line) >= MAX_LINE or not (written := _event(line)):
            limits = f"{MAX_LINE >> 20} MB or {MAX_DEPTH} levels"
            raise RunError(f"the {kind} event is malformed, or is over {limits}, too much for the tape")
        with self.path.open("ab") as file:
            file.truncate(self._size)
            file.write(line + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._add(written, line)
        self._size += len(line) + 1
        return written

    def live(self) -> list[Event]:
        return live(self.events)


def _event(line: bytes) -> Event | None:
    """None unless it has what every reader relies on."""
    match event := _json(line):
        case {"type": str(kind), "prev": str()}:
            images, step = event.get("images", []), event.get("step", None if kind == "rollback" else 0)
            names = [event.get("file", ""), *images] if isinstance(images, list) else [None]
            sound = isinstance(step, int) and all(isinstance(name, str) for name in names)
            return event if sound and not deeper(event, MAX_DEPTH) else None
    return None


def _json(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def live(events: Sequence[Event]) -> list[Event]:
    """The events, less those that a rollback undid."""
    kept: list[Event] = []
    for event in events:
        if event["type"] == "rollback":
            kept = [earlier for earlier in kept if earlier.get("step", 0) <= event["step"]]
        kept.append(event)
    return kept
