"""A local copy of what a URL names.

Each source has a folder in the cache, with its copies and a lock. A process that reads a copy holds a lease: a lock
file of its own beside the copy, which the system releases however the process ends. An old copy with no lease is
removed.
"""

import hashlib
import os
import posixpath
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from atoll.core.errors import UserError
from atoll.core.settings import is_url
from atoll.store.files import LOCK, file_hash
from atoll.store.objects import DRAFT, Store, cache

# What the drivers call a file's version.
STAMPS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "Last-Modified", "created")
# The checkpoints of a run are versions of one source, or each that was ever read would stay.
CHECKPOINT = re.compile(r"(?<=/checkpoints)/step-\d+$")
HASH = re.compile(r"[0-9a-f]{16}")  # the name of a source's folder, and of a copy
UNUSED_SECONDS = 30 * 24 * 3600  # after which a source's last copy is removed too


class Leases:
    """The copies that this process may still read: the latest of each URL, and any that a run under way was given."""

    def __init__(self) -> None:
        self._held: dict[tuple[str, Path], BaseFileLock] = {}
        self._runs = 0
        self._lock = threading.Lock()

    def take(self, url: str, copy: Path) -> None:
        """Keep the copy from being removed. The caller holds the lock of its source."""
        with self._lock:
            if not self._runs:
                self._release([key for key in self._held if key[0] == url])
            if (url, copy) not in self._held:
                lease = FileLock(f"{copy}.{secrets.token_hex(8)}.lease", thread_local=False)
                lease.acquire()
                self._held[url, copy] = lease

    @contextmanager
    def for_run(self) -> Iterator[None]:
        """Keep every copy until the last run of this process has ended."""
        with self._lock:
            self._runs += 1
        try:
            yield
        finally:
            with self._lock:
                self._runs -= 1
                if not self._runs:
                    self._release(list(self._held))

    def _release(self, keys: list[tuple[str, Path]]) -> None:
        for key in keys:
            self._held.pop(key).release()


leases = Leases()


def local(location: str) -> Path:
    """A path as it is. A URL's file or folder is downloaded whole, and again only once it has changed."""
    if not is_url(location):
        return Path(location)
    store = Store(location)
    versions = _versions(store)
    name = posixpath.basename(store.url).replace("..", "_") or "download"
    source = CHECKPOINT.sub("", store.url)
    home = cache("downloads", source)
    # Where the server tells no version, no copy can be trusted.
    copy = None if None in versions.values() else home / _hash(store.url.removeprefix(source) + repr(versions))
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / LOCK):
        if not copy or not copy.exists():
            _drop_copies(home, None)  # first, so that the disk needs room for only one
            copy = _download(store, versions, home / DRAFT / name, copy)
        leases.take(store.url, copy)
        os.utime(copy)
        _drop_copies(home, copy)
    _sweep(home)
    return copy / name


def _download(store: Store, versions: dict[str, str | None], target: Path, copy: Path | None) -> Path:
    """Fetch to `target`, whose folder then becomes `copy`. With no `copy`, it is named by its content."""
    draft = target.parent
    try:
        for file in versions:
            store.get(file, target / file)
        if _versions(store) != versions:
            raise UserError(f"{store.url} changed while it was being downloaded: try again")
        if not copy:
            hashes = {file: file_hash(target / file) for file in versions}
            copy = draft.with_name(_hash(target.name + repr(hashes)))
        if not copy.exists():
            draft.rename(copy)
        return copy
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _sweep(current: Path) -> None:
    """Drop the old copies of the other sources, which may never be asked for again."""
    for home in _hashed_folders(current.parent):
        if home != current:
            # One that is busy, or is another user's, is no reason to fail.
            with suppress(Timeout, OSError), FileLock(home / LOCK, blocking=False):
                used = {copy: copy.stat().st_mtime for copy in _hashed_folders(home)}
                recent = [copy for copy in used if time.time() - used[copy] < UNUSED_SECONDS]
                _drop_copies(home, max(recent, key=used.__getitem__, default=None))


def _drop_copies(home: Path, keep: Path | None) -> None:
    """Remove a source's copies, except `keep` and those that are being read. The caller holds the source's lock."""
    shutil.rmtree(home / DRAFT, ignore_errors=True)
    for copy in _hashed_folders(home):
        readers = [lease for lease in home.glob(f"{copy.name}.*.lease") if not _remove_if_free(lease)]
        if copy != keep and not readers:
            # It is renamed first, so that half a copy is never taken for a whole one.
            shutil.rmtree(copy.rename(home / DRAFT))


def _remove_if_free(lease: Path) -> bool:
    try:
        with FileLock(lease, blocking=False):
            pass
    except Timeout:
        return False
    lease.unlink(missing_ok=True)
    return True


def _hashed_folders(parent: Path) -> list[Path]:
    """List the folders that atoll named. Whatever else is there is the user's."""
    return [path for path in parent.iterdir() if HASH.fullmatch(path.name) and path.is_dir() and not path.is_symlink()]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _versions(store: Store) -> dict[str, str | None]:
    if not (info := store.info("")) or not (files := {"": info} if info["type"] == "file" else store.files()):
        raise UserError(f"{store.url}: no such file or folder")
    if "events.jsonl" in files and "recipe.toml" in files:
        raise UserError(f"{store.url} is a whole run; did you mean {store.url}/model?")
    return {
        name: next((f"{info['size']} {info[key]}" for key in STAMPS if info.get(key)), None)
        for name, info in files.items()
    }
