"""Open or claim a run wherever it is: in a folder, or at a URL."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from atoll.core.errors import RunError, UserError
from atoll.core.settings import is_url
from atoll.store.checkpoints import Checkpoint, folder_name, latest, read
from atoll.store.download import local
from atoll.store.events import EVENT_LOG, EventLog
from atoll.store.files import LOCK, remove_folder, take_lock, write_folder
from atoll.store.folder import IN_USE, ISLANDS, RunFolder, check_place
from atoll.store.mirror import Mirror, checkpoint_names, pull
from atoll.store.objects import StorageError, Store, cache


class RemoteRun(RunFolder):
    """A run at a URL. Its files are fetched as they are needed, and its writer works in a local folder."""

    def __init__(self, store: Store, tape: bytes | None) -> None:
        """Without `tape`, the local folder's is used."""
        path = cache("runs", store.url)
        super().__init__(path, EventLog(path / EVENT_LOG, tape, f"{store.url}/{EVENT_LOG}"), store.url)
        self.store = store
        self.mirror: Mirror | None = None

    @property
    def must_stop(self) -> bool:
        return bool(self.mirror and self.mirror.failure)

    def _bytes(self, name: str) -> bytes | None:
        if not self.mirror:
            return self.store.read(name)
        # Only episodes and images stay behind, and for anything else an outage must not hold up the run.
        return super()._bytes(name) or (self.store.read(name) if name.startswith(("episodes/", "images/")) else None)

    def islands(self) -> list[RunFolder]:
        tapes = [
            name
            for name, info in self.store.files(ISLANDS).items()
            if name.split("/")[1:] == [EVENT_LOG] and info["size"]
        ]
        return [open_run(f"{self.name}/{ISLANDS}/{name.split('/')[0]}") for name in tapes]

    def _has_model(self) -> bool:
        return True  # the tape names nothing that is not there

    def _latest(self) -> tuple[Checkpoint | None, list[Path]]:
        here, damaged = latest(self.path / "checkpoints", self.step) if self.mirror else (None, [])
        for name in reversed(checkpoint_names(self.log.events)):
            if here and here.path == self.path / name:
                break
            if "state.json" not in (files := self.store.files(name)):
                continue
            if self.mirror:
                with write_folder(self.path / name) as draft:
                    for file in files:
                        self.store.get(f"{name}/{file}", draft / file)
            if saved := read(path := self.path / name if self.mirror else local(f"{self.name}/{name}")):
                return saved, [each for each in damaged if each.name > path.name]
            damaged += [path] * (path not in damaged)
        return here, damaged


def is_run(place: str) -> bool:
    return bool(Store(place).info(EVENT_LOG)) if is_url(place) else Path(place, EVENT_LOG).exists()


def open_run(place: str | os.PathLike[str]) -> RunFolder:
    """For reading."""
    if not is_url(place := os.fspath(place)):
        return RunFolder.open(Path(place))
    if not (tape := (store := Store(place)).read(EVENT_LOG)):
        raise UserError(f"{place} is not a run: it has no {EVENT_LOG}, or nothing on it yet")
    return RemoteRun(store, tape)


def open_checkpoint(place: str | os.PathLike[str]) -> tuple[RunFolder, Checkpoint]:
    """A run's latest, or the one at `RUN/checkpoints/step-N`, with or without its zeros."""
    place = os.fspath(place)
    if not (
        named := re.fullmatch(r"(.*)/checkpoints/step-(\d+)/?", place if is_url(place) else os.path.abspath(place))
    ):
        return (run := open_run(place)), run.trained()
    run, name = open_run(named[1]), folder_name(int(named[2]))
    if isinstance(run, RemoteRun):
        kept = sorted({file.split("/")[0] for file in run.store.files("checkpoints")})
    else:
        kept = sorted(path.name for path in run.path.glob("checkpoints/step-*"))
    if name not in kept:
        raise UserError(f"{run.name} has no checkpoint {name}; it keeps {', '.join(kept) or 'none'} (checkpoint.keep)")
    if not (saved := read(local(f"{run.name}/checkpoints/{name}"))):
        raise UserError(f"{place} is damaged")
    return run, saved


def claim(out: str, keep: int, tell: Callable[[str], None]) -> AbstractContextManager[RunFolder]:
    """For writing. A URL keeps `keep` checkpoints, and `tell` hears of trouble with it, from another thread."""
    return _claim_url(Store(out), keep, tell) if is_url(out) else RunFolder.claim(Path(out))


@contextmanager
def _claim_url(store: Store, keep: int, tell: Callable[[str], None]) -> Iterator[RunFolder]:
    path = cache("runs", store.url)
    with take_lock(_lock_file(store.url), IN_USE.format(store.url)):
        pull(store, path, remote := _remote_tape(store), tell)
        folder = RemoteRun(store, None)
        folder.refuse_locked()
        if not remote:
            store.put(EVENT_LOG, b"")  # shows that we may write, and marks what follows as a run's
        named = {path / name for name in checkpoint_names(folder.log.events)}
        for unnamed in set(path.glob("checkpoints/step-*")) - named:
            # A kill came before the tape heard of it.
            if not unnamed.suffix and (saved := read(unnamed)) and saved.step <= folder.step:
                folder.log.append("checkpoint", step=saved.step, seconds=0.0)
        folder.mirror = Mirror(store, folder.log, remote, keep, tell)
        cause: BaseException | None = None
        try:
            yield folder
        except Exception as error:
            cause = error
            raise
        finally:
            try:
                folder.mirror.close()
                remove_folder(path)
                if not folder.log.events:
                    with suppress(StorageError):
                        store.remove(EVENT_LOG)
            except RunError as error:
                if not cause:
                    raise
                tell(str(error))


def _lock_file(place: str) -> Path:
    """A URL's is beside its working folder, which comes and goes."""
    return Path(f"{cache('runs', place)}{LOCK}") if is_url(place) else Path(place, LOCK)


def _remote_tape(store: Store) -> bytes:
    if (tape := store.read(EVENT_LOG) if store.info(EVENT_LOG) else None) is None and not store.is_empty(ISLANDS):
        raise UserError(f"{store.url} is not empty and is not a run: choose another `out`")
    return tape[: tape.rfind(b"\n") + 1] if tape else b""


def evaluation_place(out: str, settings: str) -> str:
    """The last evaluation's folder if it was interrupted, or else a new one. A run's own tape is left as it is."""
    if not is_run(out):
        return out
    taken = (lambda place: not Store(place).is_empty()) if is_url(out) else os.path.exists
    last, number = out, 1
    while taken(place := f"{out.rstrip('/')}/evals/{number}"):
        last, number = place, number + 1
    return last if _interrupted(last, settings) else place


def _interrupted(place: str, settings: str) -> bool:
    try:
        with take_lock(_lock_file(place), IN_USE.format(place)):
            events = open_run(place).log.events
    except (OSError, UserError):  # it is under way, or cannot be read
        return False
    starts = [event for event in events if event["type"] == "start"]
    ours = all(start.get("trains") is False and start["evaluation"] == settings for start in starts)
    return ours and bool(starts) and events[-1].get("reason") != "finished"


def inspect_out(out: str) -> RunFolder:
    """Open `out` without writing to it or downloading a checkpoint. Raises `UserError` if a run could not use it."""
    if is_url(out):
        store = Store(out)
        return RemoteRun(store, _remote_tape(store))
    check_place(Path(out))
    return RunFolder(Path(out))
