"""Make the copy of a task's row that its episodes keep. It is short, and has no credentials."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from atoll.core.credentials import MASK, is_credential, redact_error
from atoll.core.explanation import MARGIN
from atoll.core.records import Task

MAX_COLUMNS = 64
MAX_ROW = 8000  # characters, which the columns share equally
MAX_COLUMN = 2000  # characters
MAX_NAME = 100  # characters
ITEM_COST = 10  # each item of a list or an object counts as this many characters more, so that empty ones count too
CUT = "…"
NAME = re.compile(r"[\w-]{1,60}")  # of a variable, a header or a flag


def stored_row(task: Task) -> dict[str, Any]:
    """Return the task's columns, without the `id` and the `prompt`, which an episode has already."""
    secrets: set[str] = set()
    row = _copy(task, secrets)
    # A column may quote a credential that only a later one names, as a `check` that logs in does.
    return _copy(task, secrets) if secrets else row


def _copy(task: Task, secrets: set[str]) -> dict[str, Any]:
    names = list(islice((name for name in task.data if name not in ("id", "prompt")), MAX_COLUMNS))
    room = min(MAX_COLUMN, MAX_ROW // max(1, len(names)))
    return {
        _short_text(str(name), MAX_NAME, secrets): _Shortener(room, secrets).of(task.data[name], (str(name),))
        for name in names
    }


@dataclass
class _Shortener:
    """Copies one column's value until its room is used up. The work is bounded too, however large the value is."""

    room: int
    secrets: set[str]  # the row's credentials that have been found so far

    def of(self, value: Any, names: tuple[str, ...]) -> Any:
        """`names` are all that the value stands under, so every part of a column of `cookies` is a credential."""
        if isinstance(value, Mapping):
            return self._of_mapping(value, names)
        if isinstance(value, list | tuple):
            return self._of_list(value, names)
        if value is None or isinstance(value, bool):
            return value
        if not isinstance(value, str | int | float):
            return f"({type(value).__name__})"
        text = str(value)[:MARGIN]
        if any(is_credential(name, text) for name in names):
            self.secrets.add(text)
            return MASK
        if not isinstance(value, str):
            return None if isinstance(value, float) and not math.isfinite(value) else value
        return self._of_text(value, self.room)

    def _of_mapping(self, mapping: Mapping[Any, Any], names: tuple[str, ...]) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for number, (key, item) in enumerate(mapping.items()):
            if self.room <= 0:
                return kept | {CUT: f"{len(mapping) - number} more"}
            self.room -= ITEM_COST
            name = self._of_text(str(key), MAX_NAME)
            label = _as_name(mapping.get("name") or mapping.get("key")) if key == "value" else str(key)
            kept[name] = self.of(item, (*names, label))
        return kept

    def _of_list(self, items: list[Any] | tuple[Any, ...], names: tuple[str, ...]) -> list[Any]:
        kept: list[Any] = []
        label = ""
        for item in items:
            if self.room <= 0:
                return [*kept, f"{CUT} {len(items) - len(kept)} more"]
            self.room -= ITEM_COST
            kept.append(self.of(item, (*names, label)))
            # A flag of a command names the item after it, and so does the first of a pair, such as a header.
            label = _as_name(item) if len(items) == 2 or _as_name(item).startswith("--") else ""
        return kept

    def _of_text(self, text: str, limit: int) -> str:
        short = _short_text(text, max(0, limit), self.secrets)
        self.room -= len(short)
        return short


def _as_name(value: Any) -> str:
    return value if isinstance(value, str) and NAME.fullmatch(value) else ""


def _short_text(text: str, limit: int, secrets: Iterable[str]) -> str:
    safe = redact_error(text[: limit + MARGIN], secrets)
    return safe if len(safe) <= limit and len(text) <= limit + MARGIN else safe[:limit] + CUT
