"""Locks and atomic writes for local files. After a kill or a full disk, a write is either complete or absent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from atoll.core.errors import UserError

PARTIAL = ".partial"
LOCK = ".lock"
LOCK_SECONDS = 0.25  # how long a lock is waited for, since `is_locked` holds it for an instant


def take_lock(path: Path, busy_message: str) -> AbstractContextManager[object]:
    """Take the lock now, and hold it until the `with` block or the process ends. Raise `UserError` if it is taken."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path, timeout=LOCK_SECONDS, thread_local=False).acquire()
    except Timeout:
        raise UserError(busy_message) from None
    except OSError as error:
        raise UserError(f"{path.parent} cannot be written to: {error.strerror}") from None


def is_locked(path: Path) -> bool | None:
    """Return whether some process holds the lock, or None if that cannot be known here. This writes nothing."""
    if os.name != "posix":
        return None
    import fcntl

    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError as error:
        return False if isinstance(error, FileNotFoundError) else None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    finally:
        os.close(descriptor)
    return False


def write_file(path: Path, data: bytes, mode: int = 0o666) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + PARTIAL)
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def replace(draft: Path, path: Path) -> None:
    """Move a file or a folder to `path` atomically, and flush it so that it survives a power cut."""
    for file in (draft, *draft.rglob("*")):
        if file.is_file():
            _fsync(file)
    if draft.is_dir():
        remove_folder(path)
    draft.replace(path)
    if os.name == "posix":
        _fsync(path.parent)


@contextmanager
def write_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder. If the block raises no error, that folder replaces `path`."""
    with draft_folder(path.with_name(path.name + PARTIAL)) as draft:
        yield draft
        replace(draft, path)


@contextmanager
def draft_folder(draft: Path) -> Iterator[Path]:
    """Yield an empty folder, and afterwards remove whatever is left of it."""
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
    except SafetensorError as error:  # safetensors reports a full disk in this way
        raise OSError(str(error)) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename the folder before deleting it, so that a half-deleted folder is never mistaken for a complete one."""
    renamed = path.with_name(f"{path.name}.old{PARTIAL}")
    shutil.rmtree(renamed, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(renamed))


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copy(source, target)


def file_hash(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
