"""Keep a URL up to date with a run's local folder, from a thread of its own.

The remote tape is the commit: it is always a prefix of the local one, and grows only once all that it names is there.
Within a folder, the file that makes it usable is written last and removed first.
"""

import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from atoll.core.errors import RunError, describe
from atoll.core.records import Event
from atoll.store.checkpoints import folder_name, is_saved
from atoll.store.episodes import image_file
from atoll.store.events import EVENT_LOG, EventLog, live
from atoll.store.exports import CONFIGS, is_exported
from atoll.store.files import link_or_copy, remove_folder, write_file
from atoll.store.objects import StorageError, Store

INTERVAL = 5.0  # seconds between passes, and one more for each MB of tape, which is sent whole
LOG_INTERVAL = 60.0
PATIENCE = 120.0  # how long a run that has ended waits for the storage to come back
SEALS = ("state.json", *CONFIGS)
FOLDERS = ("checkpoint", "model")  # the events that say that one was written
LOOSE = ("recipe.toml", "evidence.key")
PINS = ".uploading"
SENT = ".sent"  # marks a local folder whose tape the remote has held some of


def checkpoint_names(events: Sequence[Event]) -> list[str]:
    """The checkpoints that the tape stands by, oldest first. Any other may belong to steps that were rolled back."""
    steps = {event["step"] for event in live(events) if event["type"] == "checkpoint"}
    return [f"checkpoints/{folder_name(step)}" for step in sorted(steps)]


def pull(store: Store, path: Path, remote: bytes, tell: Callable[[str], None]) -> None:
    """Make the local folder go on from the remote tape. Checkpoints and episodes are fetched when they are needed."""
    ours = (path / EVENT_LOG).read_bytes() if (path / EVENT_LOG).exists() else b""
    if ours and ours.startswith(remote) and (remote or not (path / SENT).exists()):
        return
    if not remote.startswith(ours):
        aside = path.rename(path.with_name(f"{path.name}-{time.time_ns()}"))
        tell(f"{store.url} has changed since this machine wrote to it. What this machine had is now in {aside}")
    remove_folder(path)
    path.mkdir()
    if remote:
        for name in [*LOOSE, *(f"logs/{name}" for name in store.files("logs"))]:
            if (data := store.read(name)) is not None:
                write_file(path / name, data, 0o600)
        (path / SENT).touch()
        write_file(path / EVENT_LOG, remote)


class Mirror:
    def __init__(self, store: Store, tape: EventLog, sent: bytes, keep: int, tell: Callable[[str], None]) -> None:
        self.store, self.log, self.keep, self.tell = store, tape, keep, tell
        self.path = tape.path.parent
        self.sent = self._offered = sent  # a write that seemed to fail may have arrived
        self._found = sent.count(b"\n")
        self.failure: str | None = None  # why it has given up
        self._loose: dict[Path, tuple[int, float]] = {}  # the version of each that was sent, and when
        self._closing, self._abandoned, self._down = threading.Event(), False, False
        self._thread = threading.Thread(target=self._work, name="atoll-upload", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Send the rest. Raises `RunError` unless the remote has everything."""
        self._closing.set()
        try:
            self._thread.join(INTERVAL)
            if self._thread.is_alive():
                self.tell(f"Uploading the rest to {self.store.url}. Ctrl-C leaves it for the next run here.")
                self._thread.join()
        except KeyboardInterrupt:
            self._abandoned, self.failure = True, "the upload was stopped"
        if self.failure:
            raise RunError(
                f"not everything reached {self.store.url} ({self.failure}). It is all still in {self.path}, "
                "where the same command on this machine finds it"
            )

    def _work(self) -> None:
        try:
            while not self._closing.wait(INTERVAL + len(self.sent) / 1e6):
                self._pass()
            self._pass()
            if self.sent.count(b"\n") < len(self.log.events):
                raise RunError("the last checkpoint or model is gone from the local folder")
        except Exception as error:
            self.failure = str(error) if isinstance(error, RunError | StorageError) else describe(error)

    def _pass(self) -> None:
        events, done = self.log.events[:], self.sent.count(b"\n")
        saves, exports = ([n for n in range(done, len(events)) if events[n]["type"] == kind] for kind in FOLDERS)
        # Of several that wait, only the newest is worth sending.
        checkpoint = checkpoint_names(events)[-1:] if saves else []
        model = ["model", *["merged"] * (self.path / "merged").exists()] if exports else []
        shutil.rmtree(self.path / PINS, ignore_errors=True)
        pinned = all(_pin(self.path / name, self.path / PINS / name) for name in checkpoint + model)
        self._commit(before := events[: min([*saves, *exports, len(events)])])
        if not pinned:
            return  # a newer one has taken its place, and the next pass will see that on the tape
        if checkpoint:
            self._prune(before)
            self._send_folder(checkpoint[0])
        if model:
            before = events[: next(n for n in exports if events[n]["hash"] == _model_hash(events))]
            # The tape moves past the old model first. If a later checkpoint has overtaken the new one, past that too.
            self._commit(before if checkpoint_names(before) == checkpoint_names(events) else events)
            if _model_hash(before) != _model_hash(events):  # else it is written over, and never missing
                ours = partial(is_exported, others=os.listdir(self.path / PINS / "model"))
                self._remove("model", ours)
                self._remove("merged", ours)
            for name in model:
                self._send_folder(name)
        self._commit(events)
        if checkpoint:
            self._prune(events)
        shutil.rmtree(self.path / PINS, ignore_errors=True)

    def _send_folder(self, name: str) -> None:
        files = [file for file in (self.path / PINS / name).rglob("*") if file.is_file()]
        for file in sorted(files, key=lambda file: (file.name in SEALS, -len(file.parts), file)):
            self._put(file.relative_to(self.path / PINS).as_posix(), file)

    def _commit(self, events: list[Event]) -> None:
        """Send the episodes and images that these events name, and then the tape as far as them."""
        new = events[self.sent.count(b"\n") :]
        for event in new:
            for name in filter(None, [*map(image_file, event.get("images", ())), event.get("file")]):
                self._put(name, self.path / name)
        if len(events) > self._found:  # a run that has recorded nothing leaves the remote as it is
            self._send_loose()
        if new:
            self._offered = b"".join(line + b"\n" for line in self.log.path.read_bytes().split(b"\n")[: len(events)])
            self._put(EVENT_LOG, self._offered)
            self.sent = self._offered
            (self.path / SENT).touch()

    def _send_loose(self) -> None:
        for file in [
            *(self.path / name for name in LOOSE),
            *self.path.glob("logs/**/*.log"),
            *self.path.glob("tensorboard/*"),
        ]:
            if file.is_file():
                (version, at), now = self._loose.get(file, (0, -LOG_INTERVAL)), time.monotonic()
                due = file.name in LOOSE or self._closing.is_set() or now - at >= LOG_INTERVAL
                if due and version != (changed := file.stat().st_mtime_ns):
                    self._put(file.relative_to(self.path).as_posix(), file.read_bytes())
                    self._loose[file] = changed, now

    def _prune(self, events: list[Event]) -> None:
        """Remove the checkpoints past the limit, half-sent ones, and those that the remote tape does not stand by."""
        there = {f"checkpoints/{name}" for name in self._list("checkpoints")}
        kept = [name for name in checkpoint_names(events) if f"{name}/state.json" in there][-self.keep :]
        for name in {match[0] for name in there if (match := re.match(r"checkpoints/step-\d+", name))} - set(kept):
            self._remove(name, is_saved)

    def _remove(self, folder: str, ours: Callable[[str], bool]) -> None:
        for name in sorted(filter(ours, self._list(folder)), key=lambda name: name not in SEALS):
            self._insist(partial(self.store.remove, f"{folder}/{name}"))

    def _list(self, folder: str) -> list[str]:
        names: list[str] = []
        self._insist(lambda: names.extend(self.store.files(folder)))
        return names

    def _put(self, name: str, content: bytes | Path) -> None:
        self._insist(partial(self.store.put, name, content))

    def _insist(self, action: Callable[[], None]) -> None:
        """Try for as long as the run lasts, and a little longer. Before each try, see that it is still ours."""
        pause, deadline = INTERVAL / 5, None
        while not self._abandoned:
            try:
                self._check_owner()
                action()
            except StorageError as error:
                if not self._down:
                    self.tell(f"Uploads fail, and are tried again. The run is safe in {self.path}. ({error})")
                self._down = True
                if not self._closing.is_set():
                    self._closing.wait(pause := min(2 * pause, 12 * INTERVAL))
                elif time.monotonic() < (deadline := deadline or time.monotonic() + PATIENCE):
                    time.sleep(INTERVAL)
                else:
                    raise
            else:
                if self._down:
                    self.tell(f"Uploads to {self.store.url} work again")
                self._down = False
                return
        raise RunError("the upload was stopped")

    def _check_owner(self) -> None:
        """A line holds the hash of the one before, so the tape's end stands for all of it."""
        size = (self.store.info(EVENT_LOG) or {"size": 0})["size"]
        start = max(0, size - 4096)
        tail = self.store.read(EVENT_LOG, start) if size else b""
        if not any(len(ours) == size and ours[start:] == tail for ours in (self.sent, self._offered)):
            raise RunError("another run has written to it, or it was deleted")


def _model_hash(events: list[Event]) -> str | None:
    return next((event["hash"] for event in reversed(events) if event["type"] == "model"), None)


def _pin(folder: Path, pin: Path) -> bool:
    """Hard links keep a folder's files for their upload, whatever retention does to it meanwhile."""
    try:
        seals = {file.name: file.stat().st_ino for file in folder.iterdir() if file.name in SEALS}
        shutil.copytree(folder, pin, copy_function=link_or_copy)
        return bool(seals) and all((folder / name).stat().st_ino == before for name, before in seals.items())
    except OSError:
        return False
