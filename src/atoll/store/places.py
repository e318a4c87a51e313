"""Open or claim a run wherever it is: in a folder, or at a URL."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from atoll.core.errors import RunError, UserError
from atoll.core.settings import is_url
from atoll.store.checkpoints import Checkpoint, read
from atoll.store.download import local
from atoll.store.events import EVENT_LOG, EventLog, has_finished
from atoll.store.files import LOCK, remove_folder, take_lock, write_folder
from atoll.store.folder import IN_USE, ISLANDS, RunFolder, check_place
from atoll.store.mirror import Mirror, checkpoint_names, pull
from atoll.store.objects import StorageError, Store, cache


class RemoteRun(RunFolder):
    """A run at a URL. Its files are fetched as they are needed.

    A run that is claimed for writing works in a folder in this machine's cache, which its `mirror` uploads.
    """

    def __init__(self, store: Store, log_data: bytes | None) -> None:
        """`log_data` is the content of the remote event log. If it is None, the local folder's log is used."""
        path = cache("runs", store.url)
        super().__init__(path, EventLog(path / EVENT_LOG, log_data, f"{store.url}/{EVENT_LOG}"), store.url)
        self.store = store
        self.mirror: Mirror | None = None

    @property
    def must_stop(self) -> bool:
        return bool(self.mirror and self.mirror.failure)

    def islands(self) -> list[RunFolder]:
        runs = []
        for name, info in self.store.files(ISLANDS).items():
            island, _, file = name.partition("/")
            if file == EVENT_LOG and info["size"]:
                runs.append(open_run(f"{self.name}/{ISLANDS}/{island}"))
        return runs

    def kept_checkpoints(self) -> list[str]:
        on_disk = super().kept_checkpoints() if self.mirror else []
        files = [name.split("/") for name in self.store.files("checkpoints") if name.startswith("step-")]
        return sorted({*on_disk, *(parts[0] for parts in files if parts[1:] == ["state.json"])})

    def _read_if_exists(self, name: str) -> bytes | None:
        if not self.mirror:
            return self.store.read(name)
        if data := super()._read_if_exists(name):
            return data
        # Only episodes and images are not pulled at the start. For anything else, an outage must not hold up the run.
        return self.store.read(name) if name.startswith(("episodes/", "images/")) else None

    def _has_model(self) -> bool:
        return True  # the remote event log refers only to files that have been uploaded

    def _find_checkpoint(self) -> tuple[Checkpoint | None, list[Path]]:
        """Prefer a checkpoint in the local folder, unless the URL has a newer one."""
        on_disk, damaged = super()._find_checkpoint() if self.mirror else (None, [])
        for name in reversed(checkpoint_names(self.log.events)):
            if on_disk and on_disk.path == self.path / name:
                break
            files = self.store.files(name)
            if "state.json" not in files:
                continue
            path = self._download_checkpoint(name, files)
            if checkpoint := read(path):
                return checkpoint, [other for other in damaged if other.name > path.name]
            if path not in damaged:
                damaged.append(path)
        return on_disk, damaged

    def _download_checkpoint(self, name: str, files: Iterable[str]) -> Path:
        """A writer needs the checkpoint in its working folder. A reader gets it through the download cache."""
        if not self.mirror:
            return local(f"{self.name}/{name}")
        with write_folder(self.path / name) as draft:
            for file in files:
                self.store.get(f"{name}/{file}", draft / file)
        return self.path / name


def is_run(place: str) -> bool:
    return bool(Store(place).info(EVENT_LOG)) if is_url(place) else Path(place, EVENT_LOG).exists()


def open_run(place: str | os.PathLike[str]) -> RunFolder:
    """Open the run in a folder or at a URL for reading."""
    place = os.fspath(place)
    if not is_url(place):
        return RunFolder.open(Path(place))
    store = Store(place)
    log_data = store.read(EVENT_LOG)
    if not log_data:
        raise UserError(f"{place} is not a run: it has no {EVENT_LOG}, or nothing in it yet")
    return RemoteRun(store, log_data)


def claim(out: str, keep: int, notify: Callable[[str], None]) -> AbstractContextManager[RunFolder]:
    """Lock the run in a folder or at a URL for writing.

    A URL keeps `keep` checkpoints. `notify` gets messages about upload problems, from another thread.
    """
    return _claim_url(Store(out), keep, notify) if is_url(out) else RunFolder.claim(Path(out))


@contextmanager
def _claim_url(store: Store, keep: int, notify: Callable[[str], None]) -> Iterator[RunFolder]:
    path = cache("runs", store.url)
    with take_lock(_lock_file(store.url), IN_USE.format(store.url)):
        remote_log = _read_remote_log(store)
        pull(store, path, remote_log, notify)
        folder = RemoteRun(store, None)
        folder.require_secret()
        if not remote_log:
            store.put(EVENT_LOG, b"")  # this proves that we may write there, and marks the URL as a run's
        _record_unlogged_checkpoints(folder)
        folder.mirror = Mirror(store, folder.log, remote_log, keep, notify)
        run_failed = False
        try:
            yield folder
        except Exception:
            run_failed = True
            raise
        finally:
            try:
                folder.mirror.close()
                remove_folder(path)
                if not folder.log.events:
                    with suppress(StorageError):
                        store.remove(EVENT_LOG)
            except RunError as error:
                if not run_failed:
                    raise
                notify(str(error))  # raising it would hide the run's own error


def _record_unlogged_checkpoints(folder: RunFolder) -> None:
    """A kill can come between a checkpoint and its event. Add the event, or the checkpoint would never be uploaded."""
    logged = {folder.path / name for name in checkpoint_names(folder.log.events)}
    for path in set(folder.path.glob("checkpoints/step-*")) - logged:
        checkpoint = None if path.suffix else read(path)  # a folder with a suffix is a draft
        if checkpoint and checkpoint.step <= folder.step:
            folder.log.append("checkpoint", step=checkpoint.step, seconds=0.0)


def _lock_file(place: str) -> Path:
    """A URL's lock is beside its working folder and not inside it, since that folder is removed and made again."""
    return Path(f"{cache('runs', place)}{LOCK}") if is_url(place) else Path(place, LOCK)


def _read_remote_log(store: Store) -> bytes:
    """Return the complete lines of the event log at a URL. Refuse a URL that holds something other than a run."""
    data = store.read(EVENT_LOG) if store.info(EVENT_LOG) else None
    if data is None and not store.is_empty(ISLANDS):
        raise UserError(f"{store.url} is not empty and is not a run: choose another `out`")
    return data[: data.rfind(b"\n") + 1] if data else b""


def evaluation_place(out: str, settings: str) -> str:
    """Return where `atoll eval` writes. If `out` is a run already, that is `evals/N`, so its event log stays as it is.

    The last evaluation's folder is used again if that evaluation was interrupted and had the same settings.
    """
    if not is_run(out):
        return out
    last = out
    number = 1
    while True:
        place = f"{out.rstrip('/')}/evals/{number}"
        is_taken = not Store(place).is_empty() if is_url(out) else os.path.exists(place)
        if not is_taken:
            return last if _is_interrupted_evaluation(last, settings) else place
        last = place
        number += 1


def _is_interrupted_evaluation(place: str, settings: str) -> bool:
    try:
        with take_lock(_lock_file(place), IN_USE.format(place)):
            events = open_run(place).log.events
    except (OSError, UserError):  # it is under way, or cannot be read
        return False
    starts = [event for event in events if event["type"] == "start"]
    is_same_evaluation = all(start.get("trains") is False and start["evaluation"] == settings for start in starts)
    return bool(starts) and is_same_evaluation and not has_finished(events)


def inspect_out(out: str) -> RunFolder:
    """Open `out` without writing to it or downloading a checkpoint. Raise `UserError` if a run could not use it."""
    if is_url(out):
        store = Store(out)
        return RemoteRun(store, _read_remote_log(store))
    check_place(Path(out))
    return RunFolder(Path(out))
