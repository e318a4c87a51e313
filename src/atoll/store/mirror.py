"""Upload a run's local folder to its URL, from a background thread.

The remote event log acts as the commit record. It is always a prefix of the local log, and it grows only once every
file that it refers to has been uploaded. Each checkpoint or model folder has a marker file, without which it cannot be
loaded. The marker is uploaded last and removed first, so a half-uploaded folder is never used.
"""

import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from atoll.core.backoff import pause_after
from atoll.core.errors import RunError, describe
from atoll.core.records import Event
from atoll.store.cards import CARD, backup_name, card_action, is_unedited
from atoll.store.checkpoints import best_steps, folder_name, is_checkpoint_file
from atoll.store.episodes import image_file
from atoll.store.events import EVENT_LOG, EventLog, last_event, live
from atoll.store.exports import CONFIGS, is_exported
from atoll.store.files import link_or_copy, remove_folder, write_file
from atoll.store.objects import StorageError, Store

T = TypeVar("T")

INTERVAL = 5.0  # seconds between uploads. Each MB of event log adds one more, since the log is sent whole
LOG_INTERVAL = 60.0  # seconds between uploads of a text log or a TensorBoard file
FINAL_RETRY_SECONDS = 120.0  # how long a run that has ended waits for the storage to come back
MARKERS = ("state.json", *CONFIGS)
SMALL_FILES = ("recipe.toml", "evidence.key")  # no event refers to these, but a resume needs them
STAGING = ".uploading"  # holds hard links to the folders that are being uploaded
SENT = ".sent"  # this file marks a local folder whose event log has been uploaded at least in part


class _Upload(NamedTuple):
    mtime_ns: int  # of the file that was uploaded
    at: float  # by the monotonic clock


def checkpoint_names(events: Sequence[Event]) -> list[str]:
    """Return the checkpoints that the log records, oldest first. Any other may be of steps that were rolled back."""
    steps = {event["step"] for event in live(events) if event["type"] == "checkpoint"}
    return [f"checkpoints/{folder_name(step)}" for step in sorted(steps)]


def _best_names(events: Sequence[Event]) -> set[str]:
    return {f"checkpoints/{folder_name(step)}" for step in best_steps(live(events)).values()}


def pull(store: Store, path: Path, remote_log: bytes, notify: Callable[[str], None]) -> None:
    """Prepare the local folder to continue from the remote event log. Checkpoints and episodes are fetched later."""
    local_log = (path / EVENT_LOG).read_bytes() if (path / EVENT_LOG).exists() else b""
    remote_was_deleted = not remote_log and (path / SENT).exists()
    if local_log and local_log.startswith(remote_log) and not remote_was_deleted:
        return  # the local folder is up to date, or ahead
    if not remote_log.startswith(local_log):
        backup = path.rename(path.with_name(f"{path.name}-{time.time_ns()}"))
        notify(f"{store.url} has changed since this machine wrote to it. What this machine had is now in {backup}")
    remove_folder(path)
    path.mkdir()
    if remote_log:
        for name in [*SMALL_FILES, *(f"logs/{name}" for name in store.files("logs"))]:
            data = store.read(name)
            if data is not None:
                write_file(path / name, data, 0o600)
        (path / SENT).touch()
        write_file(path / EVENT_LOG, remote_log)


class Mirror:
    """Uploads what the run adds to its folder, from now until `close`."""

    def __init__(
        self, store: Store, log: EventLog, remote_log: bytes, keep: int, notify: Callable[[str], None]
    ) -> None:
        self.failure: str | None = None  # why uploading has stopped for good
        self._store = store
        self._log = log
        self._path = log.path.parent
        self._keep = keep  # checkpoints
        self._notify = notify
        self._sent_log = remote_log
        self._attempted_log = remote_log  # an upload that seemed to fail may have arrived
        self._events_at_start = remote_log.count(b"\n")
        self._last_upload: dict[Path, _Upload] = {}  # of each file that no event refers to
        self._sent_card: bytes | None = None
        self._closing = threading.Event()
        self._abandoned = False
        self._storage_is_down = False
        self._thread = threading.Thread(target=self._work, name="atoll-upload", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Upload the rest. Raise `RunError` unless the remote then has everything."""
        self._closing.set()
        try:
            self._thread.join(INTERVAL)
            if self._thread.is_alive():
                self._notify(f"Uploading the rest to {self._store.url}. Ctrl-C leaves it for the next run here.")
                self._thread.join()
        except KeyboardInterrupt:
            self._abandoned = True
            self.failure = "the upload was stopped"
        if self.failure:
            raise RunError(
                f"not everything reached {self._store.url} ({self.failure}). It is all still in {self._path}, "
                "where the same command on this machine finds it"
            )

    @property
    def _events_sent(self) -> int:
        return self._sent_log.count(b"\n")

    def _work(self) -> None:
        try:
            while not self._closing.wait(INTERVAL + len(self._sent_log) / 1e6):
                self._upload_pending()
            self._upload_pending()
            if self._events_sent < len(self._log.events):
                raise RunError("the last checkpoint or model is gone from the local folder")
        except Exception as error:
            self.failure = str(error) if isinstance(error, RunError | StorageError) else describe(error)

    def _upload_pending(self) -> None:
        events = self._log.events[:]  # a copy, since the run goes on appending
        pending = range(self._events_sent, len(events))
        checkpoint_indices = [index for index in pending if events[index]["type"] in ("checkpoint", "best")]
        model_indices = [index for index in pending if events[index]["type"] == "model"]
        checkpoint_folders = self._checkpoints_to_upload(events)
        model_folders = []
        if model_indices:
            model_folders = ["model", "merged"] if (self._path / "merged").exists() else ["model"]

        staging = self._path / STAGING
        shutil.rmtree(staging, ignore_errors=True)
        is_staged = all(_stage(self._path / name, staging / name) for name in checkpoint_folders + model_folders)
        before_folders = events[: min([*checkpoint_indices, *model_indices, len(events)])]
        self._commit(before_folders)
        if not is_staged:
            return  # a newer folder has replaced one of these, and the next upload will find its event
        if checkpoint_folders:
            self._prune_checkpoints(before_folders)
        for name in checkpoint_folders:
            if not self._has_checkpoint(name):
                self._upload_folder(name)
        if model_folders:
            first = next(index for index in model_indices if events[index]["hash"] == _model_hash(events))
            self._replace_model(model_folders, events[:first], events)
        self._upload_cards()
        self._commit(events)
        if checkpoint_folders:
            self._prune_checkpoints(events)
        shutil.rmtree(staging, ignore_errors=True)

    def _checkpoints_to_upload(self, events: list[Event]) -> list[str]:
        """Of the checkpoints that are waiting, only the newest and the best are worth uploading."""
        pending = events[self._events_sent :]
        names = _best_names(pending) & _best_names(events)
        if last_event(pending, "checkpoint"):
            names.update(checkpoint_names(events)[-1:])
        return sorted(names)

    def _has_checkpoint(self, name: str) -> bool:
        """A checkpoint may be uploaded as the newest, and only later turn out to be the best."""
        return self._read(f"{name}/state.json") == (self._path / STAGING / name / "state.json").read_bytes()

    def _upload_cards(self) -> None:
        """A card is rewritten when the verdict comes, which is after its model was uploaded."""
        card = _read_if_exists(self._path / "model" / CARD)
        if card is None or card == self._sent_card:
            return
        for folder in ("model", "merged"):
            name = f"{folder}/{CARD}"
            old, new = self._read(name), _read_if_exists(self._path / name)
            if new is None:
                if old and is_unedited(old):
                    self._with_retries(partial(self._store.remove, name))
                continue
            action = card_action(old, new)
            if old and action == "back_up":
                self._put(f"{folder}/{backup_name(CARD, self._list(folder))}", old)
            if action != "leave":
                self._put(name, new)
        self._sent_card = card

    def _replace_model(self, folders: list[str], before_model: list[Event], events: list[Event]) -> None:
        """Upload the newest model. `before_model` are the events before the one that records it."""
        # The remote log must first move past the old model, which is about to go. If the checkpoint that was just
        # uploaded comes after the new model, the log moves past that too.
        same_checkpoints = checkpoint_names(before_model) == checkpoint_names(events)
        self._commit(before_model if same_checkpoints else events)
        # A model with the same weights is simply overwritten, so that it is never missing.
        if _model_hash(before_model) != _model_hash(events):
            is_ours = partial(is_exported, known_names=os.listdir(self._path / STAGING / "model"))
            self._remove_folder("model", is_ours)
            self._remove_folder("merged", is_ours)
        for name in folders:
            self._upload_folder(name)

    def _upload_folder(self, name: str) -> None:
        staging = self._path / STAGING
        files = [file for file in (staging / name).rglob("*") if file.is_file() and file.name != CARD]
        for file in sorted(files, key=lambda file: (file.name in MARKERS, -len(file.parts), file)):
            self._put(file.relative_to(staging).as_posix(), file)

    def _commit(self, events: list[Event]) -> None:
        """Upload the episodes and images that these events refer to, and then the log up to the last of them."""
        new_events = events[self._events_sent :]
        for event in new_events:
            names = [image_file(hash) for hash in event.get("images", ())]
            if event.get("file"):
                names.append(event["file"])
            for name in names:
                self._put(name, self._path / name)
        if len(events) > self._events_at_start:  # a run that has recorded nothing leaves the remote as it is
            self._upload_other_files()
        if new_events:
            lines = self._log.path.read_bytes().split(b"\n")[: len(events)]
            self._attempted_log = b"".join(line + b"\n" for line in lines)
            self._put(EVENT_LOG, self._attempted_log)
            self._sent_log = self._attempted_log
            (self._path / SENT).touch()

    def _upload_other_files(self) -> None:
        """Upload the files that no event refers to, if they have changed."""
        files = [self._path / name for name in SMALL_FILES]
        files += self._path.glob("logs/**/*.log")
        files += self._path.glob("tensorboard/*")
        for file in files:
            if not file.is_file():
                continue
            last = self._last_upload.get(file, _Upload(mtime_ns=0, at=-LOG_INTERVAL))
            now = time.monotonic()
            if file.name in SMALL_FILES or self._closing.is_set() or now - last.at >= LOG_INTERVAL:
                mtime_ns = file.stat().st_mtime_ns
                if mtime_ns != last.mtime_ns:
                    self._put(file.relative_to(self._path).as_posix(), file.read_bytes())
                    self._last_upload[file] = _Upload(mtime_ns, now)

    def _prune_checkpoints(self, events: list[Event]) -> None:
        """Remove the remote checkpoints that are half uploaded, not recorded in `events`, or old and not the best."""
        remote_files = {f"checkpoints/{name}" for name in self._list("checkpoints")}
        matches = [re.match(r"checkpoints/step-\d+", name) for name in remote_files]
        remote_folders = {match[0] for match in matches if match}
        complete = [name for name in checkpoint_names(events) if f"{name}/state.json" in remote_files]
        for name in remote_folders - set(complete[-self._keep :]) - _best_names(events):
            self._remove_folder(name, is_checkpoint_file)

    def _remove_folder(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        """Remove the files that atoll wrote in a remote folder, starting with its marker."""
        names = [name for name in self._list(folder) if is_ours(name)]
        for name in sorted(names, key=lambda name: name not in MARKERS):
            self._with_retries(partial(self._store.remove, f"{folder}/{name}"))

    def _list(self, folder: str) -> list[str]:
        return list(self._with_retries(partial(self._store.files, folder)))

    def _read(self, name: str) -> bytes | None:
        return self._with_retries(partial(self._store.read, name))

    def _put(self, name: str, content: bytes | Path) -> None:
        self._with_retries(partial(self._store.put, name, content))

    def _with_retries(self, action: Callable[[], T]) -> T:
        """Retry for as long as the run lasts, and a little longer. Check before each try that the URL is ours."""
        failures = 0
        deadline = None
        while not self._abandoned:
            try:
                self._check_owner()
                result = action()
            except StorageError as error:
                if not self._storage_is_down:
                    self._notify(f"Uploads fail, and are tried again. The run is safe in {self._path}. ({error})")
                self._storage_is_down = True
                if not self._closing.is_set():
                    failures += 1
                    self._closing.wait(pause_after(failures, 0.4 * INTERVAL, max_seconds=12 * INTERVAL))
                    continue
                if deadline is None:
                    deadline = time.monotonic() + FINAL_RETRY_SECONDS
                if time.monotonic() >= deadline:
                    raise
                time.sleep(INTERVAL)
            else:
                if self._storage_is_down:
                    self._notify(f"Uploads to {self._store.url} work again")
                self._storage_is_down = False
                return result
        raise RunError("the upload was stopped")

    def _check_owner(self) -> None:
        """Raise `RunError` unless the remote log is one that this run uploaded.

        Each line holds the hash of the line before, so comparing the end of the log is enough.
        """
        info = self._store.info(EVENT_LOG)
        size = info["size"] if info else 0
        start = max(0, size - 4096)
        tail = self._store.read(EVENT_LOG, start) if size else b""
        if not any(len(log) == size and log[start:] == tail for log in (self._sent_log, self._attempted_log)):
            raise RunError("another run has written to it, or it was deleted")


def _read_if_exists(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return None


def _model_hash(events: list[Event]) -> str | None:
    return last_event(events, "model").get("hash")


def _stage(folder: Path, staged: Path) -> bool:
    """Hard-link a folder's files, so that the upload can finish even if the run deletes the folder meanwhile.

    Return False if the folder is gone, or was replaced while it was being linked.
    """
    try:
        inodes = {file.name: file.stat().st_ino for file in folder.iterdir() if file.name in MARKERS}
        shutil.copytree(folder, staged, copy_function=link_or_copy)
        return bool(inodes) and all((folder / name).stat().st_ino == inode for name, inode in inodes.items())
    except OSError:
        return False
