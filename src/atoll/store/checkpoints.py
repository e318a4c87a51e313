"""Save and find checkpoints. Each is one folder, which is written atomically and checked by hash before use."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from atoll.core.records import Event
from atoll.core.settings import Settings
from atoll.store.files import file_hash, remove_folder, write_folder

# The next checkpoint is due after this many times the duration of the last one, so that checkpoints cost 4%.
SPACING = 24
# This write speed is assumed until a checkpoint has been timed.
BYTES_PER_SECOND = 5e8


class CheckpointSettings(Settings):
    every: int | None = Field(default=None, ge=1)
    """The number of steps between checkpoints. By default, they are saved as often as costs under 5% of the time."""
    keep: int = Field(default=2, ge=1)
    """The number of checkpoints to keep. Older ones are deleted, apart from the best."""
    best: bool | None = None
    """Also keep the checkpoint that does best on held-out tasks. By default, a run with `eval.every` does."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    state: dict[str, Any]


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def best_steps(events: Sequence[Event]) -> dict[str, int]:
    """Return the step of the best checkpoint, by the evaluation settings that chose it. `events` must be live.

    Scores under other settings cannot be compared, so a change of settings leaves the earlier best where it is.
    """
    return {event["settings"]: event["step"] for event in events if event["type"] == "best"}


def latest(folder: Path, max_step: float = math.inf) -> tuple[Checkpoint | None, list[Path]]:
    """Return the newest intact checkpoint up to `max_step`, and the paths of newer ones, which count as damaged."""
    damaged: list[Path] = []
    for path in reversed(_checkpoint_folders(folder)):
        checkpoint = read(path)
        if checkpoint and checkpoint.step <= max_step:
            return checkpoint, damaged
        damaged.append(path)
    return None, damaged


def read(path: Path) -> Checkpoint | None:
    """Return the checkpoint in this folder, or None if it is damaged."""
    try:
        state = json.loads((path / "state.json").read_bytes())
        stored_hash = state.pop("sha256")
        if stored_hash != _state_hash(state):
            return None
        if any(file_hash(path / name) != digest for name, digest in state["files"].items()):
            return None
        return Checkpoint(path, state["step"], state)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def _state_hash(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def _checkpoint_folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("step-*") if path.name.removeprefix("step-").isdigit())


def is_checkpoint_file(name: str) -> bool:
    """Return whether atoll writes this path inside a checkpoint. Any other file there is the user's."""
    return name == "state.json" or name.startswith(("actor/", "critic/", "sync/")) or name == "sync"


def _remove(path: Path) -> None:
    _keep_user_files(path)
    remove_folder(path)


def _keep_user_files(path: Path) -> None:
    """Move any files that the user put in a checkpoint's folder to `kept-step-N`, so that they outlive it."""
    for entry in list(path.glob("*")):
        if not is_checkpoint_file(f"{entry.name}/" if entry.is_dir() else entry.name):
            target = path.with_name(f"kept-{path.name}") / entry.name
            number = 0
            while os.path.lexists(target):
                number += 1
                target = path.with_name(f"kept-{path.name}-{number}") / entry.name
            os.renames(entry, target)


class Checkpoints:
    """Decides when a run's next checkpoint is due, saves it, and deletes the old ones."""

    def __init__(self, folder: Path, settings: CheckpointSettings, step: int, expected_bytes: int) -> None:
        self.folder = folder
        self.settings = settings
        self.step = step  # of the last checkpoint
        self.spared: set[int] = set()  # the steps of older checkpoints that must stay
        # Later checkpoints were rolled back. If they stayed, one could be mistaken for this run's once it got that far.
        for path in _checkpoint_folders(folder):
            if path.name > folder_name(step):
                _remove(path)
        self._due_at = time.monotonic() + SPACING * (0.01 + expected_bytes / BYTES_PER_SECOND)

    def due(self, step: int) -> bool:
        every = self.settings.every
        return step % every == 0 if every else time.monotonic() >= self._due_at

    def has(self, step: int) -> bool:
        return (self.folder / folder_name(step)).is_dir()

    def prune(self) -> None:
        spared = {folder_name(step) for step in self.spared}
        for path in _checkpoint_folders(self.folder)[: -self.settings.keep]:
            if path.name not in spared:
                _remove(path)

    def save(self, step: int, state: dict[str, Any], write: Callable[[Path], None]) -> float:
        """Save `state` and the files that `write` puts in the folder that it is given. Return the seconds taken."""
        start = time.monotonic()
        _keep_user_files(self.folder / folder_name(step))
        with write_folder(self.folder / folder_name(step)) as draft:
            write(draft)
            files = [file for file in sorted(draft.rglob("*")) if file.is_file()]
            hashes = {file.relative_to(draft).as_posix(): file_hash(file) for file in files}
            state = {"step": step, **state, "files": hashes}
            (draft / "state.json").write_text(json.dumps({"sha256": _state_hash(state), **state}))
        self.prune()
        seconds = time.monotonic() - start
        self.step = step
        self._due_at = time.monotonic() + SPACING * seconds
        return seconds
