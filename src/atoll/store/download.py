"""Download the file or folder at a URL into a local cache.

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

# Each fsspec driver reports a file's version in one of these fields.
VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "Last-Modified", "created")
# A run's checkpoints count as versions of one source. Otherwise every one that was ever read would stay in the cache.
CHECKPOINT = re.compile(r"(?<=/checkpoints)/step-\d+$")
HASH = re.compile(r"[0-9a-f]{16}")  # the name of a source's folder, and of a copy
UNUSED_SECONDS = 30 * 24 * 3600  # a source's last copy is removed once it has gone unused for this long


class Leases:
    """Protects the copies that this process may still read: the latest of each URL, and any given to an active run."""

    def __init__(self) -> None:
        self._leases: dict[tuple[str, Path], BaseFileLock] = {}
        self._active_runs = 0
        self._lock = threading.Lock()

    def take(self, url: str, copy: Path) -> None:
        """Keep the copy from being removed. The caller holds the lock of its source."""
        with self._lock:
            if not self._active_runs:
                self._release([key for key in self._leases if key[0] == url])
            if (url, copy) not in self._leases:
                lease = FileLock(f"{copy}.{secrets.token_hex(8)}.lease", thread_local=False)
                lease.acquire()
                self._leases[url, copy] = lease

    @contextmanager
    def for_run(self) -> Iterator[None]:
        """Keep every copy until the last run of this process has ended."""
        with self._lock:
            self._active_runs += 1
        try:
            yield
        finally:
            with self._lock:
                self._active_runs -= 1
                if not self._active_runs:
                    self._release(list(self._leases))

    def _release(self, keys: list[tuple[str, Path]]) -> None:
        for key in keys:
            self._leases.pop(key).release()


leases = Leases()


def local(location: str) -> Path:
    """Return a local path for a path or a URL. A URL is downloaded whole, and again only after it has changed."""
    if not is_url(location):
        return Path(location)
    store = Store(location)
    versions = _versions(store)
    name = posixpath.basename(store.url).replace("..", "_") or "download"
    source = CHECKPOINT.sub("", store.url)
    source_folder = cache("downloads", source)
    copy = None  # if the server reports no version, no cached copy can be trusted
    if None not in versions.values():
        copy = source_folder / _hash(store.url.removeprefix(source) + repr(versions))
    source_folder.mkdir(parents=True, exist_ok=True)
    with FileLock(source_folder / LOCK):
        if not copy or not copy.exists():
            _remove_copies(source_folder, None)  # first, so that the disk needs room for only one
            copy = _download(store, versions, source_folder / DRAFT / name, copy)
        leases.take(store.url, copy)
        os.utime(copy)
        _remove_copies(source_folder, copy)
    _clean_other_sources(source_folder)
    return copy / name


def _download(store: Store, versions: dict[str, str | None], target: Path, copy: Path | None) -> Path:
    """Download to `target`, and rename its folder to `copy`. If `copy` is None, name the folder after its content."""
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


def _clean_other_sources(current: Path) -> None:
    """Remove the old copies of the other sources, which may never be asked for again."""
    for source_folder in _hashed_folders(current.parent):
        if source_folder != current:
            # A source that is locked, or that belongs to another user, is no reason to fail.
            with suppress(Timeout, OSError), FileLock(source_folder / LOCK, blocking=False):
                last_used = {copy: copy.stat().st_mtime for copy in _hashed_folders(source_folder)}
                recent = [copy for copy in last_used if time.time() - last_used[copy] < UNUSED_SECONDS]
                _remove_copies(source_folder, max(recent, key=last_used.__getitem__, default=None))


def _remove_copies(source_folder: Path, keep: Path | None) -> None:
    """Remove a source's copies, except `keep` and those that are being read. The caller holds the source's lock."""
    shutil.rmtree(source_folder / DRAFT, ignore_errors=True)
    for copy in _hashed_folders(source_folder):
        readers = [lease for lease in source_folder.glob(f"{copy.name}.*.lease") if not _remove_if_free(lease)]
        if copy != keep and not readers:
            # It is renamed first, so that half a copy is never taken for a whole one.
            shutil.rmtree(copy.rename(source_folder / DRAFT))


def _remove_if_free(lease: Path) -> bool:
    """Remove a lease that no process holds any more. Return whether it was removed."""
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
    """Return the version of each file at the URL, by name. If the URL is itself a file, its name is ""."""
    files = {}
    if info := store.info(""):
        files = {"": info} if info["type"] == "file" else store.files()
    if not files:
        raise UserError(f"{store.url}: no such file or folder")
    if "events.jsonl" in files and "recipe.toml" in files:
        raise UserError(f"{store.url} is a whole run; did you mean {store.url}/model?")
    return {
        name: next((f"{info['size']} {info[key]}" for key in VERSION_FIELDS if info.get(key)), None)
        for name, info in files.items()
    }
