"""Copy files between the run's own node and the others, which need share no disk with it."""

import os
import secrets
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from atoll.config.identity import digest
from atoll.placement.cluster.nodes import on_node, this_node
from atoll.store.files import PARTIAL
from atoll.store.objects import cache_home

CHUNK_BYTES = 2**26  # the most that one remote call moves
FILES_PER_CALL = 256  # small files go together


class FileStat(NamedTuple):
    size: int
    modified_ns: int
    mode: int


class Chunk(NamedTuple):
    data: bytes
    mode: int  # of its file


Listing = dict[str, FileStat | None]  # by absolute path; a folder has None
_node_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)


def send(node: str, paths: Iterable[Path]) -> Path:
    """Copy files and folders to `node`, unless it has them. Return the root under which each has its absolute path.

    The root is `/` if the node sees the same files as we do, and otherwise a folder in its cache.
    """
    listing = _list(str(path) for path in paths)
    with _node_locks[node]:
        root, is_complete = _call_on(node, _find_copy, listing)
        if not is_complete:
            draft = _call_on(node, _make_draft)
            _upload(node, listing, draft)
            _call_on(node, _rename_draft, draft, root)
    return root


def _upload(node: str, listing: Listing, root: Path) -> None:
    small: dict[Path, Chunk | None] = {}
    for name, stat in listing.items():
        target = under(root, name)
        if stat is None:
            small[target] = None
        elif stat.size <= CHUNK_BYTES // FILES_PER_CALL:
            small[target] = Chunk(_read(name, 0), stat.mode)
        else:
            for offset in range(0, stat.size, CHUNK_BYTES):
                _call_on(node, _append, {target: Chunk(_read(name, offset), stat.mode)})
        if len(small) == FILES_PER_CALL:
            _call_on(node, _append, small)
            small = {}
    _call_on(node, _append, small)


def remove(node: str, root: Path) -> None:
    """Remove what `send` copied."""
    if root != Path("/"):
        with suppress(RayError):
            _call_on(node, partial(shutil.rmtree, ignore_errors=True), root)


@contextmanager
def collected(node: str, folder: Path) -> Iterator[Path]:
    """Yield a folder on `node`. What is written there is in our `folder` when the block ends."""
    folder.mkdir(parents=True, exist_ok=True)
    if _sees(node, folder):
        yield folder
        return
    remote_folder = _call_on(node, _make_draft)
    try:
        yield remote_folder
        for name, stat in _call_on(node, _list_folder, remote_folder).items():
            if stat is not None:
                _download(node, name, stat, folder / Path(name).relative_to(remote_folder))
    finally:
        remove(node, remote_folder)


def _sees(node: str, folder: Path) -> bool:
    """Return whether the node shares this folder with us."""
    marker = folder / secrets.token_hex(8)
    marker.touch()
    is_shared = _call_on(node, os.path.exists, marker)
    marker.unlink()
    return is_shared


def _download(node: str, name: str, stat: FileStat, target: Path) -> None:
    target.unlink(missing_ok=True)
    for offset in range(0, stat.size or 1, CHUNK_BYTES):  # an empty file is one empty chunk
        _append({target: Chunk(_call_on(node, _read, name, offset), stat.mode)})


def under(root: Path, path: str | Path) -> Path:
    return root / Path(path).relative_to("/")


def _call_on(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    if node == this_node():
        return function(*arguments)
    return ray.get(_call.options(scheduling_strategy=on_node(node)).remote(function, arguments))


# This is never retried, since a second try of a write would append its data twice.
@ray.remote(num_cpus=0, max_retries=0)
def _call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)


# The functions below run on either node.


def _list(names: Iterable[str]) -> Listing:
    listing: Listing = {}
    for name in names:
        stat = os.stat(name)
        listing[name] = None if os.path.isdir(name) else FileStat(stat.st_size, stat.st_mtime_ns, stat.st_mode)
    return listing


def _list_folder(folder: Path) -> Listing:
    return _list(str(path) for path in folder.rglob("*"))


def _node_cache() -> Path:
    return cache_home() / "node"


def _find_copy(listing: Listing) -> tuple[Path, bool]:
    """Return the root under which this node keeps the listed files, and whether they are there yet."""
    with suppress(OSError):
        if _list(listing) == listing:
            return Path("/"), True
    root = _node_cache() / digest(listing)
    return root, root.exists()


def _make_draft() -> Path:
    _node_cache().mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(PARTIAL, dir=_node_cache()))


def _rename_draft(draft: Path, root: Path) -> None:
    try:
        draft.rename(root)
    except OSError:
        shutil.rmtree(draft)
        if not root.exists():  # if it does, another run has just copied the same files
            raise


def _read(name: str, offset: int) -> bytes:
    with open(name, "rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


def _append(chunks: dict[Path, Chunk | None]) -> None:
    """Append each chunk to its file. A path with None is a folder to make."""
    for path, chunk in chunks.items():
        if chunk is None:
            path.mkdir(parents=True, exist_ok=True)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(chunk.data)
        path.chmod((chunk.mode & 0o777) | 0o200)  # writable, for the next chunk
