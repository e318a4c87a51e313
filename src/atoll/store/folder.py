"""The run folder: what it holds, and who may write to it."""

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
from atoll.store.checkpoints import Checkpoint, latest
from atoll.store.episodes import image_file, plain, restored
from atoll.store.events import EVENT_LOG, SECRET, EventLog, secret
from atoll.store.files import LOCK, PARTIAL, take_lock, write_file

FORMAT = 1
IN_USE = "{} is in use by another run: wait for it, or choose another `out`"
PART = "eval_part"  # an event with episodes that the evaluation will store again when it ends
ISLANDS = "islands"  # holds the run folders of the other islands, which write them themselves
OWN = {EVENT_LOG, LOCK, ISLANDS, "recipe.toml", "episodes", "images", "checkpoints", "model", "merged", "evals", "logs"}
OWN |= {"evidence.key", "taste.cache", "hints.cache", "tensorboard", "wandb"}


class RunFolder:
    """One on this machine. `places.py` opens those at a URL too."""

    def __init__(self, path: Path, tape: EventLog | None = None, name: str | None = None) -> None:
        self.path, self.name, self.log = path, name or str(path), tape or EventLog(path / EVENT_LOG)
        if self.log.events and (found := self.log.events[0].get("format")) != FORMAT:
            raise UserError(f"{self.name} has format {found}; this atoll reads format {FORMAT}")

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """For reading."""
        if not (path / EVENT_LOG).is_file():
            raise UserError(
                f"{path} is not a run folder: {f'it has no {EVENT_LOG}' if path.exists() else 'no such folder'}"
            )
        return cls(path)

    @classmethod
    @contextmanager
    def claim(cls, path: Path) -> Iterator["RunFolder"]:
        """For writing. A folder in which nothing was written is removed again."""
        check_place(path)
        lock = take_lock(path / LOCK, IN_USE.format(path))
        try:
            with lock:
                folder = cls(path)
                folder.refuse_locked()
                yield folder
        finally:
            if [entry.name for entry in path.iterdir()] in ([], [LOCK]):
                shutil.rmtree(path, ignore_errors=True)

    def refuse_locked(self) -> None:
        if self.log.locked:
            raise UserError(f"the tape of {self.name} is keyed: set {SECRET} to go on with it")

    @property
    def must_stop(self) -> bool:
        """Whether what is written here can no longer be kept."""
        return False

    def _bytes(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UserError(f"{self.path / name}: {error.strerror}") from None

    def _latest(self) -> tuple[Checkpoint | None, list[Path]]:
        return latest(self.path / "checkpoints", self.step)

    def _has_model(self) -> bool:
        return (self.path / "model").is_dir()

    @property
    def step(self) -> int:
        """The last that stands. To go on from a later checkpoint would leave trained tasks off the tape."""
        return next((event["step"] for event in reversed(self.log.live()) if event["type"] == "step"), 0)

    @property
    def has_trained(self) -> bool:
        return any(event["type"] == "step" for event in self.log.events)

    @property
    def precision(self) -> str | None:
        """The floating-point precision that the run has trained in, or None before it has trained."""
        start = self.last("start")
        return start.get("precision") if start and self.has_trained else None

    def last(self, kind: str) -> Event | None:
        return next((event for event in reversed(self.log.events) if event["type"] == kind), None)

    def evaluation(self, step: int, settings: str, weights: str | None = None) -> Event | None:
        """One that stands and can be used again. One with failures cannot: their cause may have been mended."""
        wanted = {"type": "eval", "step": step, "settings": settings} | ({"weights": weights} if weights else {})
        return next((e for e in reversed(self.log.live()) if wanted.items() <= e.items() and not e["failures"]), None)

    @property
    def model(self) -> str | None:
        """Where the trained model is, if one was saved after the last step."""
        kinds = [event["type"] for event in self.log.live() if event["type"] in ("step", "model")]
        return f"{self.name}/model" if kinds[-1:] == ["model"] and self._has_model() else None

    def trained(self) -> Checkpoint:
        """The latest checkpoint, for reading."""
        saved, damaged = self._latest()
        if damaged or not saved:
            raise UserError(f"{damaged[0]} is damaged" if damaged else f"{self.name} has no checkpoint")
        return saved

    def resume_point(self, steps: int) -> tuple[Checkpoint | None, list[Path]]:
        """Where training goes on from, and any later checkpoints that are damaged."""
        saved, damaged = self._latest()
        if not saved and (damaged or self.last("checkpoint")):
            lost = f"{damaged[0]} is damaged, and there is no earlier one" if damaged else "its checkpoints are gone"
            raise UserError(f"{self.name} cannot be resumed: {lost}. Choose another `out` to start again")
        if saved and saved.step > steps:
            raise UserError(f"{self.name} is already at step {saved.step}, past steps = {steps}")
        return saved, damaged

    def key(self) -> bytes:
        """Signs verifiers' evidence: the run's secret if its tape is keyed, or else a key kept in the folder."""
        if self.log.keyed:
            return secret()
        return self._bytes("evidence.key") or b""

    def make_key(self) -> None:
        if not self.key():
            write_file(self.path / "evidence.key", secrets.token_hex(32).encode(), 0o600)

    def write_episodes(self, name: str, episodes: Iterable[Episode]) -> dict[str, Any]:
        """Returns what the tape says of the file, and of the images that are new with it."""
        images: dict[str, Image] = {}
        nodes = (node for episode in episodes for node in episode.flattened())
        lines = (json.dumps(node, default=partial(plain, images), separators=(",", ":")) + "\n" for node in nodes)
        file, data = f"episodes/{name}.jsonl", "".join(lines).encode()
        # A step that is done again gets a new file, since a copy of the tape elsewhere may still stand by the old one.
        if file in self.log.named:
            file = f"episodes/{name}-{len(self.log.events)}.jsonl"
        write_file(self.path / file, data)
        # By the tape and not the disk: after a kill an image may be here, and yet never have been uploaded.
        for hash in (new := sorted(hash for hash in images if hash not in self.log.named)):
            write_file(self.path / image_file(hash), images[hash].png)
        return {"file": file, "sha256": hashlib.sha256(data).hexdigest()} | ({"images": new} if new else {})

    def file(self, name: str) -> bytes:
        if (data := self._bytes(name)) is None:
            raise UserError(f"{self.name}/{name}: No such file")
        return data

    def episodes(self) -> Iterator[Episode]:
        """Those of every step and evaluation that stands. A file or evidence that was altered is refused."""
        signed: list[str] = []
        key = self.key()
        for event in self.log.live():
            signed = event.get("signed_envs", signed)
            if event.get("file") and event["type"] != PART:
                for episode in self.read(event["file"], event["sha256"]):
                    # A child has no evidence: no verifier ran for it.
                    if episode.env in signed and not (episode.parent or episode.depth or self.log.locked):
                        try:
                            evidence.verify(episode, key)
                        except ValueError as error:
                            raise UserError(f"{self.name}/{event['file']}: {error}") from None
                    yield episode
        for island in self.islands():
            yield from island.episodes()

    def islands(self) -> "list[RunFolder]":
        return [RunFolder(tape.parent) for tape in sorted(self.path.glob(f"{ISLANDS}/*/{EVENT_LOG}"))]

    def read(self, file: str, sha256: str) -> Iterator[Episode]:
        lines = self.file(file).splitlines()
        if hashlib.sha256(b"".join(line + b"\n" for line in lines)).hexdigest() != sha256:
            raise UserError(
                f"{self.name}/{file} is damaged or was edited: it does not have the hash that the tape gives"
            )
        for row in map(json.loads, lines):
            yield restored(row, self.name, self.file)

    def tidy(self) -> None:
        """Remove what a killed run was in the middle of writing."""
        for leftover in [*self.path.glob(f"*{PARTIAL}"), *self.path.glob(f"*/*{PARTIAL}")]:
            if leftover.parent != self.path / ISLANDS:
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


def check_place(path: Path) -> None:
    """Refuse an `out` that holds something else, or cannot be written."""
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    if not nearest.is_dir() or not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        raise UserError(f"{path} cannot be made: {nearest} is not a folder that you may write to")
    if nearest == path and not (path / EVENT_LOG).exists() and set(os.listdir(path)) - {LOCK, ISLANDS}:
        raise UserError(f"{path} is not empty and is not a run folder: choose another `out`")


def refuse_a_runs_place(out: Path) -> None:
    """Refuse a command's output where a run keeps its own files, now or later."""
    path = out.resolve()
    for folder in (path, *path.parents):
        inside = path.relative_to(folder).parts[:1]
        if (folder / EVENT_LOG).is_file() and (not inside or inside[0] in OWN or path.name.endswith(PARTIAL)):
            raise UserError(f"{out} is where the run {folder} keeps its own files: choose another --out")


def refuse_differences(source: str, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    if different := [key.replace("_", " ") for key in ours if theirs.get(key) != ours[key]]:
        raise UserError(f"{source} was made with another {' and '.join(different)} than this recipe's")
