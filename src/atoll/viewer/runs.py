"""Find the runs under a folder, and read their files without leaving it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError, describe
from atoll.core.settings import is_url
from atoll.report.verdict import Report, report_on
from atoll.store.events import EVENT_LOG
from atoll.store.folder import ISLANDS, RunFolder

Json = dict[str, Any]
DEPTH = 4  # of the folders searched for runs
PATIENCE = 0.2  # seconds of reading after which a request answers with what it has; the page then asks again


@contextmanager
def readable(what: str) -> Iterator[None]:
    """A run's files may hold anything, and one of them must not cost the page the others."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what} cannot be read: {describe(error)}") from None


class Run:
    """A run as it stood when its tape was read. `known` is what was learned of its files, and outlives it."""

    def __init__(self, name: str, folder: RunFolder, known: Json | None = None) -> None:
        self.name, self.folder, self.known = name, folder, {} if known is None else known
        self.events = folder.log.live()
        self.start = folder.last("start") or {}
        # The parts of an evaluation have files too, whose episodes it stores again when it ends.
        self.stored = {e["file"]: e for e in self.events if e.get("file") and e["type"] in ("step", "eval")}

    @cached_property
    def report(self) -> Report:
        return report_on(self.folder)

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        if is_url(self.folder.name):
            if self.known.get("fetched", [None])[0] != name:
                self.known["fetched"] = name, self.folder.file(name)
            return self.known["fetched"][1][start:][:size]
        if (path := _within(self.folder.path, name)) and path.is_file():
            with path.open("rb") as file:
                file.seek(start)
                return file.read(size)
        raise UserError(f"{name} is not in the run's folder")


class Runs:
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise UserError(f"{root}: no such folder. Name a run folder, or a folder of them")
        self.root = root.resolve()
        self._open: dict[str, tuple[str, Run]] = {}
        self._summaries: dict[str, Json] = {}
        self._paths: dict[str, Path] = {}

    def listing(self) -> list[Json]:
        """The latest first. One whose tape there was no time to read has only its name."""
        base = self.root.parent if (self.root / EVENT_LOG).is_file() else self.root
        self._paths = {path.relative_to(base).as_posix(): path for path in _find(self.root, DEPTH)}
        stamps = {name: _stamp(path) for name, path in self._paths.items()}
        deadline, found = time.monotonic() + PATIENCE, []
        for name in sorted(stamps, key=stamps.__getitem__, reverse=True):
            if self._summaries.get(name, {}).get("stamp") != stamps[name] and time.monotonic() < deadline:
                self._summaries[name] = {"name": name, "stamp": stamps[name]} | self._summary(name)
            found.append(self._summaries.get(name, {"name": name}))
        return found

    def _summary(self, name: str) -> Json:
        try:
            with readable(name):
                return summary(self.open(name))
        except UserError as error:
            return {"error": str(error)}

    def open(self, name: str) -> Run:
        """Only a name that the search found is ever made into a path."""
        if name not in self._paths:
            self.listing()
        if name not in self._paths:
            raise UserError(f"there is no run named {name!r} here")
        stamp, (last, run) = _stamp(self._paths[name]), self._open.pop(name, (None, None))
        if not run or stamp != last:
            run = Run(name, RunFolder.open(self._paths[name]), run.known if run else None)
        self._open = dict([*self._open.items()][-11:]) | {name: (stamp, run)}
        return run


def summary(run: Run) -> Json:
    recipe, last = run.start.get("identity", {}), run.events[-1] if run.events else {}
    model = recipe.get("model", {}).get("name", "")
    return {key: getattr(run.report, key) for key in ("verdict", "steps", "before", "after", "gain", "gain_ci95")} | {
        "state": last["reason"] if last.get("type") == "stop" else "unfinished",
        "time": last.get("time"),
        "envs": sorted({name for event in run.stored.values() for name in event.get("envs", ())}),
        "planned": recipe.get("steps"),
        "model": os.path.basename(model) if os.path.isabs(model) else model,
        "algorithm": recipe.get("algorithm", {}).get("name") if run.folder.has_trained else None,
    }


def _find(folder: Path, depth: int) -> Iterator[Path]:
    inside = [folder]
    if (tape := _within(folder, EVENT_LOG)) and os.path.isfile(tape):
        yield folder
        inside, depth = [each for name in (ISLANDS, "evals") if not os.path.islink(each := folder / name)], 1
    for parent in inside if depth else ():
        for name in next(os.walk(parent), ("", [], []))[1]:
            if not name.startswith(".") and not os.path.islink(parent / name):
                yield from _find(parent / name, depth - 1)


def _within(folder: Path, name: str) -> Path | None:
    path = Path(os.path.realpath(folder / name))
    return path if path.is_relative_to(os.path.realpath(folder)) else None


def _stamp(folder: Path) -> str:
    """Changes with the tape, and sorts by time."""
    try:
        status = (folder / EVENT_LOG).stat()
    except OSError:
        return ""
    return f"{status.st_mtime_ns:020d}-{status.st_size}"
