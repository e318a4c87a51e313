"""Make the copy of a task's row that its episodes keep. It is short, and has no credentials."""

import math
from collections.abc import Mapping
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


def stored_row(task: Task) -> dict[str, Any]:
    """Return the task's columns, without the `id` and the `prompt`, which an episode has already."""
    names = list(islice((name for name in task.data if name not in ("id", "prompt")), MAX_COLUMNS))
    room = min(MAX_COLUMN, MAX_ROW // max(1, len(names)))
    return {_short_text(str(name), MAX_NAME): _Shortener(room).of(task.data[name], str(name)) for name in names}


@dataclass
class _Shortener:
    """Copies one column's value until its room is used up. The work is bounded too, however large the value is."""

    room: int

    def of(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return self._of_mapping(value)
        if isinstance(value, list | tuple):
            return self._of_list(value, name)
        if value is None or isinstance(value, bool):
            return value
        if not isinstance(value, str | int | float):
            return f"({type(value).__name__})"
        if is_credential(name, str(value)[:MARGIN]):
            return MASK
        if not isinstance(value, str):
            return None if isinstance(value, float) and not math.isfinite(value) else value
        return self._of_text(value, self.room)

    def _of_mapping(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for number, (key, item) in enumerate(mapping.items()):
            if self.room <= 0:
                return kept | {CUT: f"{len(mapping) - number} more"}
            self.room -= ITEM_COST
            name = self._of_text(str(key), MAX_NAME)
            kept[name] = self.of(item, str(key))
        return kept

    def _of_list(self, items: list[Any] | tuple[Any, ...], name: str) -> list[Any]:
        kept: list[Any] = []
        for item in items:
            if self.room <= 0:
                return [*kept, f"{CUT} {len(items) - len(kept)} more"]
            self.room -= ITEM_COST
            kept.append(self.of(item, name))
        return kept

    def _of_text(self, text: str, limit: int) -> str:
        short = _short_text(text, max(0, limit))
        self.room -= len(short)
        return short


def _short_text(text: str, limit: int) -> str:
    safe = redact_error(text[: limit + MARGIN])
    return safe if len(safe) <= limit and len(text) <= limit + MARGIN else safe[:limit] + CUT
