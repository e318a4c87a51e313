"""The run folder: what it holds, who may write to it, and what a resume may change."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from atoll.core import evidence
from atoll.core.errors import UserError
from atoll.core.records import Episode, Event, Turn
from atoll.report.verdict import Report, judge
from atoll.run.checkpoints import Checkpoint, latest
from atoll.run.files import PARTIAL, write_file
from atoll.run.tape import SECRET, Tape, secret

FORMAT = 1
LOCK = ".lock"
# Where it runs, how long, and what is logged or evaluated. Tasks, model and template are compared by content.
FREE = re.compile(
    r"out|steps|concurrency|secrets|model\.(device|attention)|sampling\.cache_mb|lora\.merge|tinker\.url"
    r"|(eval|checkpoint|learner|gateway|sampler|cluster|cloud|storage)\..*"
    r"|envs\.\d+\.(eval_tasks|threshold)|model\.name|chat\.template|agent\.folder|algorithm\.critic\.pretrained"
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tape = Tape(path / "events.jsonl")
        if self.tape.events and self.tape.events[0].get("format") != FORMAT:
            raise UserError(f"{path} has format {self.tape.events[0].get('format')}; this atoll reads format {FORMAT}")

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """For reading."""
        if not (path / "events.jsonl").is_file():
            raise UserError(
                f"{path} is not a run folder: {'it has no events.jsonl' if path.exists() else 'no such folder'}"
            )
        return cls(path)

    @classmethod
    @contextmanager
    def claim(cls, path: Path) -> Iterator["RunFolder"]:
        """For writing. The lock dies with the process, so a kill never leaves it behind."""
        lock = FileLock(path / LOCK, blocking=False, thread_local=False)
        try:
            check_place(path)
            path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(f"{path} is in use by another run: wait for it, or choose another `out`") from None
        except OSError as error:
            raise UserError(f"{path} cannot be a run folder: {error.strerror}") from None
        try:
            folder = cls(path)
            if folder.tape.locked:
                raise UserError(f"the tape of {path} is keyed: set {SECRET} to go on with it")
            yield folder
        finally:
            lock.release()
            if [entry.name for entry in path.iterdir()] in ([], [LOCK]):
                shutil.rmtree(path, ignore_errors=True)

    @property
    def has_trained(self) -> bool:
        return any(event["type"] == "step" for event in self.tape.events)

    def last(self, kind: str) -> Event | None:
        return next((event for event in reversed(self.tape.events) if event["type"] == kind), None)

    def evaluation(self, step: int, settings: str, weights: str | None = None) -> Event | None:
        """One that stands and can be used again. One with failures cannot: their cause may have been mended."""
        wanted = {"type": "eval", "step": step, "settings": settings} | ({"weights": weights} if weights else {})
        return next((e for e in reversed(self.tape.live()) if wanted.items() <= e.items() and not e["failures"]), None)

    def report(self) -> Report:
        events, model = self.tape.live(), self.path / "model"
        last = next((event["type"] for event in reversed(events) if event["type"] in ("step", "model")), None)
        return judge(events, str(self.path), str(model) if last == "model" and model.is_dir() else None)

    def trained(self) -> Checkpoint:
        """The latest checkpoint, for reading."""
        saved, damaged = latest(self.path / "checkpoints")
        if damaged or not saved:
            raise UserError(f"{damaged[0]} is damaged" if damaged else f"{self.path} has no checkpoint")
        return saved

    def resume_point(self, steps: int) -> tuple[Checkpoint | None, list[Path]]:
        """Where training goes on from, and any later checkpoints that are damaged."""
        saved, damaged = latest(self.path / "checkpoints")
        if not saved and (damaged or self.last("checkpoint")):
            lost = f"{damaged[0]} is damaged, and there is no earlier one" if damaged else "its checkpoints are gone"
            raise UserError(f"{self.path} cannot be resumed: {lost}. Choose another `out` to start again")
        if saved and saved.step > steps:
            raise UserError(f"{self.path} is already at step {saved.step}, past steps = {steps}")
        return saved, damaged

    def refuse_changes(self, identity: dict[str, Any], made_for: dict[str, Any]) -> None:
        """A folder that has trained belongs to the recipe that trained it."""
        start = self.last("start")
        if not start or not self.has_trained:
            return
        old, new = dict(_flatten(start["identity"])), dict(_flatten(identity))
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
                f"{self.path} was made by another recipe ({'; '.join(changes[:5])}). "
                "Undo that to resume, or choose another `out`"
            )

    def key(self) -> bytes:
        """Signs verifiers' evidence: the run's secret if its tape is keyed, or else a key kept in the folder."""
        if self.tape.keyed:
            return secret()
        file = self.path / "evidence.key"
        return file.read_bytes() if file.exists() else b""

    def make_key(self) -> None:
        if not self.key():
            write_file(self.path / "evidence.key", secrets.token_hex(32).encode(), 0o600)

    def write_episodes(self, name: str, episodes: Iterable[Episode]) -> dict[str, str]:
        """Returns what the tape says of the file."""
        lines = (json.dumps(episode, default=_plain, separators=(",", ":")) + "\n" for episode in episodes)
        file, data = f"episodes/{name}.jsonl", "".join(lines).encode()
        write_file(self.path / file, data)
        return {"file": file, "sha256": hashlib.sha256(data).hexdigest()}

    def episodes(self) -> Iterator[Episode]:
        """Those of every step and evaluation that stands. A file or evidence that was altered is refused."""
        signed: list[str] = []
        for event in self.tape.live():
            signed = event.get("signed_envs", signed)
            if event.get("file"):
                for episode in self._read(self.path / event["file"], event["sha256"]):
                    if episode.env in signed and not self.tape.locked:
                        try:
                            evidence.verify(episode, self.key())
                        except ValueError as error:
                            raise UserError(f"{self.path / event['file']}: {error}") from None
                    yield episode

    def _read(self, file: Path, sha256: str) -> Iterator[Episode]:
        try:
            lines = file.read_bytes().splitlines()
        except OSError as error:
            raise UserError(f"{file}: {error.strerror}") from None
        if hashlib.sha256(b"".join(line + b"\n" for line in lines)).hexdigest() != sha256:
            raise UserError(f"{file} is damaged or was edited: it does not have the hash that the tape gives")
        for row in map(json.loads, lines):
            turns = [Turn(**turn | {"versions": [*map(tuple, turn["versions"])]}) for turn in row["turns"]]
            yield Episode(**row | {"turns": turns})

    def tidy(self) -> None:
        """Remove what a killed run was in the middle of writing."""
        for leftover in [*self.path.glob(f"*{PARTIAL}"), *self.path.glob(f"*/*{PARTIAL}")]:
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


def check_place(path: Path) -> None:
    """Refuse an `out` that holds something else, or cannot be written."""
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    if not nearest.is_dir() or not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        raise UserError(f"{path} cannot be made: {nearest} is not a folder that you may write to")
    if nearest == path and not (path / "events.jsonl").exists() and any(entry.name != LOCK for entry in path.iterdir()):
        raise UserError(f"{path} is not empty and is not a run folder: choose another `out`")


def refuse_differences(source: Path, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    if different := [key.replace("_", " ") for key in ours if theirs.get(key) != ours[key]]:
        raise UserError(f"{source} was made with another {' and '.join(different)} than this recipe's")


def exported(episode: Episode) -> dict[str, Any]:
    """An episode as `atoll export` prints it: each turn with its whole prompt."""
    turns = [
        {
            "prompt_ids": episode.prompt_ids(index),
            "policy_version": turn.versions[0][0] if turn.versions else None,
            **{key: value for key, value in vars(turn).items() if key not in ("parent", "shared", "new_ids")},
        }
        for index, turn in enumerate(episode.turns)
    ]
    return {**vars(episode), "turns": turns}


def _plain(value: Any) -> Any:
    # A grader's `info` may hold anything, and must not cost the run its episodes.
    return vars(value) if isinstance(value, Episode | Turn) else repr(value)


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and prefix == "envs.":
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flatten(item, f"{prefix}{key}.")
    elif value != {}:
        yield prefix[:-1], value
