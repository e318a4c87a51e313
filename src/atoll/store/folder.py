"""The run folder: what it holds, how to read it, and who may write to it."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from atoll.core import evidence
from atoll.core.errors import UserError
from atoll.core.images import Image
from atoll.core.records import Episode, Event
from atoll.core.settings import is_url
from atoll.store.checkpoints import Checkpoint, latest
from atoll.store.episodes import image_file, json_default, restore_episode
from atoll.store.events import EVENT_LOG, SECRET, EventLog, last_event, secret
from atoll.store.files import LOCK, PARTIAL, is_locked, take_lock, write_file

FORMAT = 1
IN_USE = "{} is in use by another run: wait for it, or choose another `out`"
# An unfinished evaluation stores its episodes so far with an event of this type. It stores them all again at its end.
PART = "eval_part"
# This folder holds the run folders of the other islands, each of which writes its own.
ISLANDS = "islands"
# A run may write any of these names in its folder.
RESERVED_NAMES = {
    EVENT_LOG,
    LOCK,
    ISLANDS,
    "recipe.toml",
    "episodes",
    "images",
    "checkpoints",
    "model",
    "merged",
    "evals",
    "logs",
    "evidence.key",
    "taste.cache",
    "hints.cache",
    "tensorboard",
    "wandb",
}


class RunFolder:
    """A run's folder on this machine. `places.py` has a subclass for a run at a URL."""

    def __init__(self, path: Path, log: EventLog | None = None, name: str | None = None) -> None:
        self.path = path
        self.name = name or str(path)  # as the user knows it: a path or a URL
        self.log = log or EventLog(path / EVENT_LOG)
        stored_format = self.log.events[0].get("format") if self.log.events else FORMAT
        if stored_format != FORMAT:
            raise UserError(f"{self.name} has format {stored_format}; this atoll reads format {FORMAT}")

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """Open an existing run for reading."""
        if not (path / EVENT_LOG).is_file():
            problem = f"it has no {EVENT_LOG}" if path.exists() else "no such folder"
            raise UserError(f"{path} is not a run folder: {problem}")
        return cls(path)

    @classmethod
    @contextmanager
    def claim(cls, path: Path) -> Iterator["RunFolder"]:
        """Lock a new or existing run for writing. If nothing gets written, the folder is removed again."""
        check_place(path)
        lock = take_lock(path / LOCK, IN_USE.format(path))
        try:
            with lock:
                folder = cls(path)
                folder.require_secret()
                yield folder
        finally:
            if all(entry.name == LOCK for entry in path.iterdir()):
                shutil.rmtree(path, ignore_errors=True)

    def require_secret(self) -> None:
        if self.log.lacks_secret:
            raise UserError(f"the event log of {self.name} is keyed: set {SECRET} to go on with it")

    @property
    def must_stop(self) -> bool:
        """Whether the run must stop because its results can no longer be stored. Only a run at a URL ever must."""
        return False

    @property
    def in_use(self) -> bool | None:
        """Whether some process has claimed the run, or None if that cannot be known, as for a run at a URL."""
        return None if is_url(self.name) else is_locked(self.path / LOCK)

    @property
    def step(self) -> int:
        """The last step in the event log that no rollback has undone."""
        return last_event(self.log.live(), "step").get("step", 0)

    @property
    def has_trained(self) -> bool:
        return any(event["type"] == "step" for event in self.log.events)

    @property
    def precision(self) -> str | None:
        """The floating-point precision that the run has trained in, or None before it has trained."""
        start = self.last("start")
        return start.get("precision") if start and self.has_trained else None

    @property
    def model(self) -> str | None:
        """The trained model's folder, or None if no model was saved after the last step."""
        is_current = last_event(self.log.live(), "step", "model").get("type") == "model"
        return f"{self.name}/model" if is_current and self._has_model() else None

    def last(self, kind: str) -> Event | None:
        """Return the last event of this type, even if a rollback has undone it."""
        return last_event(self.log.events, kind) or None

    def evaluation(self, step: int, settings: str, weights: str | None = None) -> Event | None:
        """Return an earlier evaluation that can be reused. One with failures cannot, as their cause may be fixed."""
        wanted = {"type": "eval", "step": step, "settings": settings}
        if weights:
            wanted["weights"] = weights
        for event in reversed(self.log.live()):
            if wanted.items() <= event.items() and not event["failures"]:
                return event
        return None

    def latest_checkpoint(self) -> Checkpoint:
        """Return the latest checkpoint for reading. Unlike a resume, this never falls back to an earlier one."""
        checkpoint, damaged = self._find_checkpoint()
        if damaged:
            raise UserError(f"{damaged[0]} is damaged")
        if not checkpoint:
            raise UserError(f"{self.name} has no checkpoint")
        return checkpoint

    def kept_checkpoints(self) -> list[str]:
        """Return the names of the checkpoints that have not been deleted, oldest first."""
        return sorted(path.name for path in self.path.glob("checkpoints/step-*") if not path.suffix)

    def resume_point(self, steps: int) -> tuple[Checkpoint | None, list[Path]]:
        """Return the checkpoint that training resumes from, and any later checkpoints that are damaged."""
        checkpoint, damaged = self._find_checkpoint()
        if not checkpoint and (damaged or self.last("checkpoint")):
            cause = f"{damaged[0]} is damaged, and there is no earlier one" if damaged else "its checkpoints are gone"
            raise UserError(f"{self.name} cannot be resumed: {cause}. Choose another `out` to start again")
        if checkpoint and checkpoint.step > steps:
            raise UserError(f"{self.name} is already at step {checkpoint.step}, past steps = {steps}")
        return checkpoint, damaged

    def key(self) -> bytes:
        """Return the key that signs verifiers' evidence: the secret if the log is keyed, or else the folder's own."""
        if self.log.keyed:
            return secret()
        return self._read_if_exists("evidence.key") or b""

    def make_key(self) -> None:
        if not self.key():
            write_file(self.path / "evidence.key", secrets.token_hex(32).encode(), 0o600)

    def write_episodes(self, name: str, episodes: Iterable[Episode]) -> dict[str, Any]:
        """Store episodes and their new images. Return the fields by which an event refers to them."""
        images: dict[str, Image] = {}
        encoder = json.JSONEncoder(default=partial(json_default, images), separators=(",", ":"))
        data = "".join(encoder.encode(node) + "\n" for root in episodes for node in root.flattened()).encode()
        file = f"episodes/{name}.jsonl"
        # A step that is done again gets a new file, since a copy of the log elsewhere may still refer to the old one.
        if file in self.log.referenced:
            file = f"episodes/{name}-{len(self.log.events)}.jsonl"
        write_file(self.path / file, data)
        fields: dict[str, Any] = {"file": file, "sha256": hashlib.sha256(data).hexdigest()}

        # The log decides what is new, not the disk: after a kill, an image may be here but never have been uploaded.
        if new_images := sorted(hash for hash in images if hash not in self.log.referenced):
            for hash in new_images:
                write_file(self.path / image_file(hash), images[hash].png)
            fields["images"] = new_images
        return fields

    def file(self, name: str) -> bytes:
        data = self._read_if_exists(name)
        if data is None:
            raise UserError(f"{self.name}/{name}: No such file")
        return data

    def episodes(self) -> Iterator[Episode]:
        """Yield the episodes of every step and evaluation that no rollback has undone, and then those of the islands.

        Raise `UserError` if a file or a verifier's evidence has been altered.
        """
        signed_envs: list[str] = []
        key = self.key()
        for event in self.log.live():
            signed_envs = event.get("signed_envs", signed_envs)
            if not event.get("file") or event["type"] == PART:
                continue
            for episode in self.read(event["file"], event["sha256"]):
                is_child = episode.parent or episode.depth  # a child has no evidence, since no verifier ran for it
                if episode.env in signed_envs and not is_child and not self.log.lacks_secret:
                    try:
                        evidence.verify(episode, key)
                    except ValueError as error:
                        raise UserError(f"{self.name}/{event['file']}: {error}") from None
                yield episode
        for island in self.islands():
            yield from island.episodes()

    def islands(self) -> "list[RunFolder]":
        return [RunFolder(log.parent) for log in sorted(self.path.glob(f"{ISLANDS}/*/{EVENT_LOG}"))]

    def read(self, file: str, sha256: str) -> Iterator[Episode]:
        """Yield the episodes of one file, after checking its hash."""
        lines = self.file(file).splitlines()
        if hashlib.sha256(b"".join(line + b"\n" for line in lines)).hexdigest() != sha256:
            raise UserError(f"{self.name}/{file} is damaged or was edited: its hash is not the one in the event log")
        for line in lines:
            yield restore_episode(json.loads(line), self.name, self.file)

    def tidy(self) -> None:
        """Remove what a killed run was in the middle of writing."""
        for leftover in [*self.path.glob(f"*{PARTIAL}"), *self.path.glob(f"*/*{PARTIAL}")]:
            if leftover.parent == self.path / ISLANDS:
                continue
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()

    # A run at a URL overrides `kept_checkpoints` and the three methods below.

    def _read_if_exists(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UserError(f"{self.path / name}: {error.strerror}") from None

    def _find_checkpoint(self) -> tuple[Checkpoint | None, list[Path]]:
        """Resuming from a checkpoint past the log's last step would leave trained tasks out of the log."""
        return latest(self.path / "checkpoints", max_step=self.step)

    def _has_model(self) -> bool:
        return (self.path / "model").is_dir()


def check_place(path: Path) -> None:
    """Refuse an `out` that holds something other than a run, or that cannot be written."""
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    if not nearest.is_dir() or not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        raise UserError(f"{path} cannot be made: {nearest} is not a folder that you may write to")
    if nearest == path and not (path / EVENT_LOG).exists() and set(os.listdir(path)) - {LOCK, ISLANDS}:
        raise UserError(f"{path} is not empty and is not a run folder: choose another `out`")


def refuse_a_runs_place(out: Path) -> None:
    """Refuse a command's `--out` if a run keeps its own files there, or may do so later."""
    path = out.resolve()
    for folder in (path, *path.parents):
        is_reserved = folder == path or path.relative_to(folder).parts[0] in RESERVED_NAMES
        if (folder / EVENT_LOG).is_file() and (is_reserved or path.name.endswith(PARTIAL)):
            raise UserError(f"{out} is where the run {folder} keeps its own files: choose another --out")


def refuse_differences(source: str, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    """Refuse `source` if what it was made for, such as the base model, is not what this recipe has."""
    if different := [key.replace("_", " ") for key in ours if theirs.get(key) != ours[key]]:
        raise UserError(f"{source} was made with another {' and '.join(different)} than this recipe's")
