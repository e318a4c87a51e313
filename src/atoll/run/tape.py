"""The tape: an append-only file of events, each with the hash of the line before it."""

import hashlib
import hmac
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError
from atoll.core.records import Event

SECRET = "ATOLL_SECRET"
TAPE = "events.jsonl"


def secret() -> bytes:
    return os.environb.get(SECRET.encode(), b"") if os.supports_bytes_environ else os.environ.get(SECRET, "").encode()


def _link(line: bytes, key: bytes) -> str:
    return hmac.new(key, line, "sha256").hexdigest() if key else hashlib.sha256(line).hexdigest()


class Tape:
    """Reads and checks the file, which need not exist. Only the holder of the run folder's lock may append.

    A keyed tape can be read without its secret, unchecked, but not added to.
    """

    def __init__(self, path: Path, data: bytes | None = None, name: str | None = None) -> None:
        """With `data`, the tape was read from elsewhere, and `name` says where."""
        self.path, self.name = path, name or str(path)
        if data is None:
            data = path.read_bytes() if path.exists() else b""
        self.events: list[Event] = []
        self.keyed = bool(secret())
        # What follows the last newline was torn by a kill or a full disk, or is being written.
        *lines, _ = data.split(b"\n")
        self._size, self._last = 0, b""
        for number, line in enumerate(lines, 1):
            self._check(number, line.removesuffix(b"\r"))
            self._size += len(line) + 1

    def _check(self, number: int, line: bytes) -> None:
        try:
            event = json.loads(line)
            link, _ = event["prev"], event["type"]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise UserError(f"{self.name}, line {number}: this is not an event, so the tape is damaged") from None
        if number == 1:
            self.keyed = bool(event.get("keyed"))
        if not self.locked and link != _link(self._last, self._key):
            cause = f"{SECRET} is not this run's, or the tape was edited" if self.keyed else "the tape was edited"
            raise UserError(f"{self.name}, line {number}: it does not follow from the line before: {cause}")
        self.events.append(event)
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
        with self.path.open("ab") as file:
            file.truncate(self._size)
            file.write(line + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.events.append(event := json.loads(line))
        self._size, self._last = self._size + len(line) + 1, line
        return event

    def live(self) -> list[Event]:
        return live(self.events)


def live(events: Sequence[Event]) -> list[Event]:
    """The events, less those that a rollback undid."""
    kept: list[Event] = []
    for event in events:
        if event["type"] == "rollback":
            kept = [earlier for earlier in kept if earlier.get("step", 0) <= event["step"]]
        kept.append(event)
    return kept
