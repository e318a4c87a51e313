"""Find the runs under a folder, and read their files. Nothing outside that folder is ever read."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError, describe
from atoll.core.records import Event
from atoll.core.settings import is_url
from atoll.report.verdict import Report, before_and_after, make_report
from atoll.store.events import EVENT_LOG, EventLog, WrongSecret
from atoll.store.files import LOCK, is_locked
from atoll.store.folder import ISLANDS, PART, RunFolder
from atoll.viewer.status import check_of, state_of

Json = dict[str, Any]
DEPTH = 4  # how many levels of folders are searched for runs
MAX_OPEN_RUNS = 12
# After reading for this long, a request answers with what it has. The page then asks again.
READ_SECONDS = 0.2


@contextmanager
def read_errors(name: str) -> Iterator[None]:
    """Turn any error into a `UserError`. A run's files may hold anything, and one bad file must not hide the others."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name} cannot be read: {describe(error)}") from None


class Run:
    """A run as it stood when its event log was read.

    A run that started `islands` is shown as a whole: it has the episodes of them all, and the verdict of the first,
    whose folder is its own. `in_use` says whether the folder was locked just before the log was read, if that is known.
    """

    def __init__(self, name: str, folder: RunFolder, in_use: bool | None = None, islands: Sequence["Run"] = ()) -> None:
        self.name = name
        self.folder = folder
        self.in_use = in_use
        self.islands = islands
        self.check = check_of([folder, *(island.folder for island in islands[1:])])
        self.events = folder.log.live()
        self.start = folder.last("start") or {}
        # The event of each episode file. Parts of evaluations are left out, since their episodes get stored again.
        self.episode_files = {
            event["file"]: event for event in self.events if event.get("file") and event["type"] != PART
        }
        if islands:
            self.episode_files = self._files_of_all_islands()
        # `index.py` keeps its index of each file here, by name and hash. A damaged file has None.
        self.indexes: dict[tuple[str, str], Any] = {}
        self._last_download: tuple[str, bytes] | None = None

    @cached_property
    def report(self) -> Report:
        return make_report(self.events, self.folder.name)

    def _files_of_all_islands(self) -> dict[str, Event]:
        events = list(self.episode_files.values())
        for island in self.islands[1:]:
            events += [event | {"file": self.path_to(island) + file} for file, event in island.episode_files.items()]
        return {event["file"]: event for event in sorted(events, key=lambda event: event["time"])}

    def path_to(self, island: "Run") -> str:
        """Return what the names of an island's files start with."""
        return "" if island.folder is self.folder else f"{island.name.removeprefix(f'{self.name}/')}/"

    def island_of(self, file: str) -> "Run":
        """Return the island that wrote this episode file, or the run itself."""
        return next((island for island in self.islands[1:] if file.startswith(self.path_to(island))), self)

    def read_from_any_island(self, name: str) -> bytes:
        """Read a file that is named by its content, such as an image."""
        for island in self.islands[1:]:
            with suppress(UserError):
                return island.read(name)
        return self.read(name)

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        if is_url(self.folder.name):
            return self._download(name)[start:][:size]
        path = _path_inside(self.folder.path, name)
        if not path or not path.is_file():
            raise UserError(f"{name} is not in the run's folder")
        with path.open("rb") as file:
            file.seek(start)
            return file.read(size)

    def _download(self, name: str) -> bytes:
        """The last file is kept, since several episodes are usually read from it in turn."""
        if not self._last_download or self._last_download[0] != name:
            self._last_download = (name, self.folder.file(name))
        return self._last_download[1]


class Runs:
    """The runs under a folder. A run is read again only when its event log or its lock has changed."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise UserError(f"{root}: no such folder. Name a run folder, or a folder of them")
        self.root = root.resolve()
        self._open: dict[str, tuple[str, Run]] = {}  # each with its log's stamp, the least recently used first
        self._summaries: dict[str, Json] = {}
        self._paths: dict[str, Path] = {}
        self._islands: dict[str, list[str]] = {}  # the names of the islands of each run that started some

    def listing(self) -> list[Json]:
        """Return each run's summary, the latest first. A run that there was no time to read has only its name."""
        base = self.root.parent if (self.root / EVENT_LOG).is_file() else self.root
        self._paths = {path.relative_to(base).as_posix(): path for path in _find_runs(self.root, DEPTH)}
        self._name_islands()
        stamps = {name: self._stamp(name, is_locked(path / LOCK)) for name, path in self._paths.items()}
        deadline = time.monotonic() + READ_SECONDS
        summaries = []
        for name in sorted(stamps, key=lambda name: stamps[name], reverse=True):
            is_outdated = self._summaries.get(name, {}).get("stamp") != stamps[name]
            if is_outdated and time.monotonic() < deadline:
                self._summaries[name] = {"name": name, "stamp": stamps[name]} | self._summary(name)
            summaries.append(self._summaries.get(name, {"name": name}))
        return summaries

    def _name_islands(self) -> None:
        """Island 0 writes to the run's own folder. It gets a name like the others', so that it can be seen alone."""
        self._islands = {}
        for name in sorted(self._paths, key=lambda name: (len(name), name)):
            whole, _, number = name.rpartition(f"/{ISLANDS}/")
            first = f"{whole}/{ISLANDS}/0"
            if whole in self._paths and number.isdecimal() and first not in self._paths:
                self._islands.setdefault(whole, [first]).append(name)
        self._paths |= {islands[0]: self._paths[whole] for whole, islands in self._islands.items()}

    def _stamp(self, name: str, in_use: bool | None) -> str:
        """Return a text that changes whenever the run does, and that sorts by the time of its latest event."""
        others = [self._paths[island] for island in self._islands.get(name, [])[1:]]
        stamps = [f"{_log_stamp(path)}-{is_locked(path / LOCK)}" for path in others]
        return " ".join(sorted([f"{_log_stamp(self._paths[name])}-{in_use}", *stamps], reverse=True))

    def _summary(self, name: str) -> Json:
        try:
            with read_errors(name):
                return summary(self.open(name))
        except UserError as error:
            return {"error": str(error)}

    def open(self, name: str) -> Run:
        """Open a run by its name in the listing. A name from a request is never itself made into a path."""
        if name not in self._paths:
            self.listing()
        if name not in self._paths:
            raise UserError(f"there is no run named {name!r} here")
        # The lock comes first. Otherwise a run that finished in between would look as if it had been killed.
        in_use = is_locked(self._paths[name] / LOCK)
        stamp = self._stamp(name, in_use)
        old_stamp, old_run = self._open.pop(name, (None, None))
        if old_run and stamp == old_stamp:
            run = old_run
        else:
            islands = [self.open(island) for island in self._islands.get(name, ())]
            folder = islands[0].folder if islands else _open_folder(self._paths[name])
            run = Run(name, folder, in_use, islands)
            if old_run:
                run.indexes = old_run.indexes
        self._open[name] = (stamp, run)
        if len(self._open) > MAX_OPEN_RUNS:
            del self._open[next(iter(self._open))]
        return run


def _open_folder(path: Path) -> RunFolder:
    """A run that has another secret than ours is read without being checked, as it is when we have none."""
    try:
        return RunFolder.open(path)
    except WrongSecret:
        return RunFolder(path, EventLog(path / EVENT_LOG, use_secret=False))


def summary(run: Run) -> Json:
    """Return what the page shows of a run in its list of runs."""
    recipe = run.start.get("identity", {})
    last_event = run.events[-1] if run.events else {}
    model = recipe.get("model", {}).get("name", "")
    islands = recipe.get("islands", {})
    is_one_island = "count" in islands and run.start.get("trains") and not run.islands
    return {
        **{key: getattr(run.report, key) for key in ("verdict", "steps", "before", "after", "gain", "gain_ci95")},
        "state": state_of(last_event, run.in_use),
        "check": run.check,
        # `atoll eval --checkpoint` copies the base policy's figures, and so has no file of its episodes.
        "evaluations": {side: event.get("file") for side, event in before_and_after(run.events, "eval").items()},
        "islands": [island.name for island in run.islands],
        "island": {"index": islands.get("index", 0), "count": islands["count"]} if is_one_island else None,
        "time": last_event.get("time"),
        "envs": sorted({name for event in run.episode_files.values() for name in event.get("envs", ())}),
        "planned": recipe.get("steps"),
        "model": os.path.basename(model) if os.path.isabs(model) else model,
        "algorithm": recipe.get("algorithm", {}).get("name") if run.folder.has_trained else None,
    }


def _find_runs(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the run folders in or at `folder`, without following links."""
    log = _path_inside(folder, EVENT_LOG)
    if log and os.path.isfile(log):
        yield folder
        # Inside a run, only its islands and its later evaluations are runs too.
        for parent in (folder / ISLANDS, folder / "evals"):
            if not os.path.islink(parent):
                for child in _subfolders(parent):
                    yield from _find_runs(child, 0)
    elif depth:
        for child in _subfolders(folder):
            yield from _find_runs(child, depth - 1)


def _subfolders(folder: Path) -> list[Path]:
    """Return none if the folder is missing or cannot be read."""
    _, names, _ = next(os.walk(folder), ("", [], []))
    return [folder / name for name in names if not name.startswith(".") and not os.path.islink(folder / name)]


def _path_inside(folder: Path, name: str) -> Path | None:
    """Return the real path of a file in the folder, or None if the name or a link leads outside it."""
    path = Path(os.path.realpath(folder / name))
    return path if path.is_relative_to(os.path.realpath(folder)) else None


def _log_stamp(folder: Path) -> str:
    """Return a text that changes whenever the run's event log does, and that sorts by the time of that change."""
    try:
        status = (folder / EVENT_LOG).stat()
    except OSError:
        return ""
    return f"{status.st_mtime_ns:020d}-{status.st_size}"
