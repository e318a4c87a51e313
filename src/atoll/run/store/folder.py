"""The run folder: what it holds, who may write to it, and what a resume may change."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from atoll.core import credentials, evidence
from atoll.core.errors import UserError
from atoll.core.images import Image
from atoll.core.records import Episode, Event
from atoll.report.verdict import Report, judge
from atoll.run.store.checkpoints import Checkpoint, latest
from atoll.run.store.stored import image_file, plain, restored
from atoll.run.store.tape import SECRET, TAPE, Tape, secret
from atoll.storage.files import LOCK, PARTIAL, take_lock, write_file

FORMAT = 1
IN_USE = "{} is in use by another run: wait for it, or choose another `out`"
PART = "eval_part"  # an event with episodes that the evaluation will store again when it ends
ISLANDS = "islands"  # holds the run folders of the other islands, which write them themselves
OWN = {TAPE, LOCK, ISLANDS, "recipe.toml", "episodes", "images", "checkpoints", "model", "merged", "evals", "logs"}
OWN |= {"evidence.key", "taste.cache", "hints.cache", "tensorboard", "wandb"}
# Where it runs, how long, and what is logged or evaluated. Tasks, model and template are compared by content.
FREE = re.compile(
    r"envs\.\d+\.(folder|url|key_variable|secrets|sessions|start_timeout|call_timeout)|"
    r"out|steps|concurrency|secrets|model\.(device|attention)|sampling\.cache_mb|lora\.merge|tinker\.url"
    r"|(eval|track|checkpoint|learner|gateway|sampler|cluster|cloud)\..*|islands\.(syncer|quorum|grace|timeout)"
    r"|(hints|taste)\.models\.\d+\.(url|key_variable|timeout|retries|concurrency)"
    r"|envs\.\d+\.(eval_tasks|eval_filter(\..*)?|threshold)|model\.name|chat\.template|agent\.folder|algorithm\.(teacher|critic\.pretrained)"
)


class RunFolder:
    """One on this machine. `places.py` opens those at a URL too."""

    def __init__(self, path: Path, tape: Tape | None = None, name: str | None = None) -> None:
        self.path, self.name, self.tape = path, name or str(path), tape or Tape(path / TAPE)
        if self.tape.events and (found := self.tape.events[0].get("format")) != FORMAT:
            raise UserError(f"{self.name} has format {found}; this atoll reads format {FORMAT}")

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """For reading."""
        if not (path / TAPE).is_file():
            raise UserError(f"{path} is not a run folder: {f'it has no {TAPE}' if path.exists() else 'no such folder'}")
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
        if self.tape.locked:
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
        return next((event["step"] for event in reversed(self.tape.live()) if event["type"] == "step"), 0)

    @property
    def has_trained(self) -> bool:
        return any(event["type"] == "step" for event in self.tape.events)

    @property
    def precision(self) -> str | None:
        """The floating-point precision that the run has trained in, or None before it has trained."""
        start = self.last("start")
        return start.get("precision") if start and self.has_trained else None

    def last(self, kind: str) -> Event | None:
        return next((event for event in reversed(self.tape.events) if event["type"] == kind), None)

    def evaluation(self, step: int, settings: str, weights: str | None = None) -> Event | None:
        """One that stands and can be used again. One with failures cannot: their cause may have been mended."""
        wanted = {"type": "eval", "step": step, "settings": settings} | ({"weights": weights} if weights else {})
        return next((e for e in reversed(self.tape.live()) if wanted.items() <= e.items() and not e["failures"]), None)

    def report(self) -> Report:
        events = self.tape.live()
        last = next((event["type"] for event in reversed(events) if event["type"] in ("step", "model")), None)
        return judge(events, self.name, f"{self.name}/model" if last == "model" and self._has_model() else None)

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

    def refuse_changes(self, identity: dict[str, Any], made_for: dict[str, Any]) -> None:
        """A folder that has trained belongs to the recipe that trained it."""
        start = self.last("start")
        if not start or not self.has_trained:
            return
        old, new = dict(flatten(credentials.hide(start["identity"])[0])), dict(flatten(identity))
        changes = [
            f"{key} has other tasks" if key.endswith(".tasks") else f"{key} was {old.get(key)!r}, now {new.get(key)!r}"
            for key in {**old, **new}
            if old.get(key) != new.get(key) and not FREE.fullmatch(key)
        ]
        changes = changes or [
            f"its {key.replace('_', ' ')} has changed" for key in made_for if made_for[key] != start["made_for"][key]
        ]
        if changes:
            raise UserError(
                f"{self.name} was made by another recipe ({'; '.join(changes[:5])}). "
                "Undo that to resume, or choose another `out`"
            )

    def key(self) -> bytes:
        """Signs verifiers' evidence: the run's secret if its tape is keyed, or else a key kept in the folder."""
        if self.tape.keyed:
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
        if file in self.tape.named:
            file = f"episodes/{name}-{len(self.tape.events)}.jsonl"
        write_file(self.path / file, data)
        # By the tape and not the disk: after a kill an image may be here, and yet never have been uploaded.
        for hash in (new := sorted(hash for hash in images if hash not in self.tape.named)):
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
        for event in self.tape.live():
            signed = event.get("signed_envs", signed)
            if event.get("file") and event["type"] != PART:
                for episode in self.read(event["file"], event["sha256"]):
                    # A child has no evidence: no verifier ran for it.
                    if episode.env in signed and not (episode.parent or episode.depth or self.tape.locked):
                        try:
                            evidence.verify(episode, key)
                        except ValueError as error:
                            raise UserError(f"{self.name}/{event['file']}: {error}") from None
                    yield episode
        for island in self.islands():
            yield from island.episodes()

    def islands(self) -> "list[RunFolder]":
        return [RunFolder(tape.parent) for tape in sorted(self.path.glob(f"{ISLANDS}/*/{TAPE}"))]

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
    if nearest == path and not (path / TAPE).exists() and set(os.listdir(path)) - {LOCK, ISLANDS}:
        raise UserError(f"{path} is not empty and is not a run folder: choose another `out`")


def refuse_a_runs_place(out: Path) -> None:
    """Refuse a command's output where a run keeps its own files, now or later."""
    path = out.resolve()
    for folder in (path, *path.parents):
        inside = path.relative_to(folder).parts[:1]
        if (folder / TAPE).is_file() and (not inside or inside[0] in OWN or path.name.endswith(PARTIAL)):
            raise UserError(f"{out} is where the run {folder} keeps its own files: choose another --out")


def refuse_differences(source: str, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    if different := [key.replace("_", " ") for key in ours if theirs.get(key) != ours[key]]:
        raise UserError(f"{source} was made with another {' and '.join(different)} than this recipe's")


def flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and prefix in ("envs.", "hints.models.", "taste.models."):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from flatten(item, f"{prefix}{key}.")
    elif value != {}:
        yield prefix[:-1], value
