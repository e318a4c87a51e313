"""Checkpoints: one folder each, atomic, and checked by hash before use."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import Field

from atoll.core.settings import Settings
from atoll.store.files import file_hash, remove_folder, write_folder

# Training runs this many times as long as the last checkpoint took before the next is due: a cost of 4%.
SPACING = 24
# Until one has been timed.
BYTES_PER_SECOND = 5e8


class CheckpointSettings(Settings):
    every: int | None = Field(default=None, ge=1)
    """Steps between checkpoints. By default, as often as costs under 5% of the time."""
    keep: int = Field(default=2, ge=1)
    """How many of the latest are kept."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    state: dict[str, Any]


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def latest(folder: Path, reach: float = math.inf) -> tuple[Checkpoint | None, list[Path]]:
    """The newest whole checkpoint up to step `reach`, and any newer ones, which count as damaged."""
    damaged: list[Path] = []
    for path in reversed(_all(folder)):
        if (checkpoint := read(path)) and checkpoint.step <= reach:
            return checkpoint, damaged
        damaged.append(path)
    return None, damaged


def read(path: Path) -> Checkpoint | None:
    try:
        state = json.loads((path / "state.json").read_bytes())
        whole = [*state][:1] == ["step"] or state.pop("sha256") == _state_hash(state)  # early ones have no hash
        whole = whole and all(file_hash(path / name) == digest for name, digest in state["files"].items())
        return Checkpoint(path, state["step"], state) if whole else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def _state_hash(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def _all(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("step-*") if path.name.removeprefix("step-").isdigit())


def is_saved(name: str) -> bool:
    """Whether a checkpoint has a file of this path."""
    return name == "state.json" or name.startswith(("actor/", "critic/", "sync/")) or name == "sync"


def _remove(path: Path) -> None:
    _keep_others_files(path)
    remove_folder(path)


def _keep_others_files(path: Path) -> None:
    """Move what the user put in a checkpoint's folder to `kept-step-N`."""
    for entry in [*path.glob("*")]:
        if not is_saved(entry.name + "/" * entry.is_dir()):
            names = (path.with_name(f"kept-{path.name}{f'-{n}' if n else ''}") / entry.name for n in count())
            os.renames(entry, next(name for name in names if not os.path.lexists(name)))


class Checkpoints:
    def __init__(self, folder: Path, settings: CheckpointSettings, step: int, expected_bytes: int) -> None:
        self.folder, self.settings, self.step = folder, settings, step
        # The run has gone back from these. Once it had passed their steps again, a whole one could pass for its own.
        for path in _all(folder):
            if path.name > folder_name(step):
                _remove(path)
        self._due_at = time.monotonic() + SPACING * (0.01 + expected_bytes / BYTES_PER_SECOND)

    def due(self, step: int) -> bool:
        every = self.settings.every
        return step % every == 0 if every else time.monotonic() >= self._due_at

    def save(self, step: int, state: dict[str, Any], write: Callable[[Path], None]) -> float:
        """Returns the seconds that it took."""
        start = time.monotonic()
        _keep_others_files(self.folder / folder_name(step))
        with write_folder(self.folder / folder_name(step)) as draft:
            write(draft)
            files = {f.relative_to(draft).as_posix(): file_hash(f) for f in sorted(draft.rglob("*")) if f.is_file()}
            state = {"step": step, **state, "files": files}
            (draft / "state.json").write_text(json.dumps({"sha256": _state_hash(state), **state}))
        for path in _all(self.folder)[: -self.settings.keep]:
            _remove(path)
        seconds = time.monotonic() - start
        self.step, self._due_at = step, time.monotonic() + SPACING * seconds
        return seconds
