"""The run folder: what it holds, who may write to it, and what a resume may change."""

import json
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
from atoll.run.files import PARTIAL, write_file
from atoll.run.tape import SECRET, Tape, secret

FORMAT = 1
LOCK = ".lock"
# Where it runs, how long, and what is logged or evaluated. Task files are compared by content, so they may move.
FREE = re.compile(
    r"out|steps|concurrency|model\.device|sampling\.cache_mb|(eval|checkpoint|learner|gateway)\..*"
    r"|envs\.\d+\.(eval_tasks|threshold)"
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
            path.mkdir(parents=True, exist_ok=True)
            if not (path / "events.jsonl").exists() and any(entry.name != LOCK for entry in path.iterdir()):
                raise UserError(f"{path} is not empty and is not a run folder: choose another `out`")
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

    def report(self) -> Report:
        model = self.path / "model"
        return judge(self.tape.live(), str(self.path), str(model) if model.is_dir() else None)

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

    def write_episodes(self, name: str, episodes: Iterable[Episode]) -> str:
        lines = (json.dumps(episode, default=_plain, separators=(",", ":")) + "\n" for episode in episodes)
        write_file(self.path / "episodes" / f"{name}.jsonl", "".join(lines).encode())
        return f"episodes/{name}.jsonl"

    def episodes(self) -> Iterator[Episode]:
        """Those of every step and evaluation that stands. One whose evidence does not hold is refused."""
        signed: list[str] = []
        for event in self.tape.live():
            signed = event.get("signed_envs", signed)
            if event.get("file"):
                for episode in self._read(self.path / event["file"]):
                    if episode.env in signed and not self.tape.locked:
                        try:
                            evidence.verify(episode, self.key())
                        except ValueError as error:
                            raise UserError(f"{self.path / event['file']}: {error}") from None
                    yield episode

    def _read(self, file: Path) -> Iterator[Episode]:
        number = 0
        try:
            with file.open("rb") as lines:
                for number, line in enumerate(lines, 1):  # noqa: B007 (named in the error)
                    row = json.loads(line)
                    turns = [Turn(**turn | {"versions": [*map(tuple, turn["versions"])]}) for turn in row["turns"]]
                    yield Episode(**row | {"turns": turns})
        except OSError as error:
            raise UserError(f"{file}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError):
            raise UserError(f"{file}, line {number}: this is not an episode, so the file is damaged") from None

    def tidy(self) -> None:
        """Remove what a killed run was in the middle of writing."""
        for leftover in [*self.path.glob(f"*{PARTIAL}"), *self.path.glob(f"*/*{PARTIAL}")]:
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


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
