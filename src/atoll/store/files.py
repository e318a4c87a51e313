"""Local files: one writer at a time, and writes that are whole or absent after a kill or a full disk."""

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


def take_lock(path: Path, busy: str) -> AbstractContextManager[object]:
    """Held from now until its block ends, or the process does. If another holds it, `busy` is the `UserError`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path, blocking=False, thread_local=False).acquire()
    except Timeout:
        raise UserError(busy) from None
    except OSError as error:
        raise UserError(f"{path.parent} cannot be written to: {error.strerror}") from None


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
    """Put a file or a folder in place at once, and so that it outlasts a power cut."""
    for file in (draft, *draft.rglob("*")):
        if file.is_file():
            _sync(file)
    if draft.is_dir():
        remove_folder(path)
    draft.replace(path)
    if os.name == "posix":
        _sync(path.parent)


@contextmanager
def write_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `path` if the block ends well."""
    with draft_folder(path.with_name(path.name + PARTIAL)) as draft:
        yield draft
        replace(draft, path)


@contextmanager
def draft_folder(draft: Path) -> Iterator[Path]:
    """Yields an empty folder, and then removes what is left of it."""
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Renamed first, so that half a folder is never taken for a whole one."""
    doomed = path.with_name(f"{path.name}.old{PARTIAL}")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(doomed))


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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
