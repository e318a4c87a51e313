"""Carry files between the run's own node and the others, which need share no disk with it."""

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
from typing import Any

import ray
from ray.exceptions import RayError

from atoll.config.identity import digest
from atoll.placement.cluster.nodes import here, on
from atoll.store.files import PARTIAL
from atoll.store.objects import cache_home

CHUNK = 2**26
# By absolute path: size, time of change and mode. A folder has None.
Listing = dict[str, tuple[int, int, int] | None]
_busy: dict[str, threading.Lock] = defaultdict(threading.Lock)


def send(node: str, paths: Iterable[Path]) -> Path:
    """Returns the root under which `node` has these files and folders, each at its own absolute path."""
    listing = _describe(map(str, paths))
    with _busy[node]:
        root, whole = _at(node, _find, listing)
        if not whole:
            draft = _at(node, _draft)
            small = {}
            for name, facts in listing.items():
                if facts and facts[0] > CHUNK // 256:
                    for offset in range(0, facts[0], CHUNK):
                        _at(node, _write, {under(draft, name): (_read(name, offset), facts[2])})
                    continue
                small[under(draft, name)] = facts and (_read(name, 0), facts[2])
                if len(small) == 256:
                    _at(node, _write, small)
                    small = {}
            _at(node, _write, small)
            _at(node, _keep, draft, root)
    return root


def drop(node: str, root: Path) -> None:
    """Remove what `send` copied."""
    if root != Path("/"):
        with suppress(RayError):
            _at(node, partial(shutil.rmtree, ignore_errors=True), root)


@contextmanager
def gathered(node: str, folder: Path) -> Iterator[Path]:
    """Yields a folder on `node`. What is written there is in `folder` when the block ends."""
    folder.mkdir(parents=True, exist_ok=True)
    (marker := folder / secrets.token_hex(8)).touch()
    shared = _at(node, os.path.exists, marker)
    marker.unlink()
    if shared:
        yield folder
        return
    there = _at(node, _draft)
    try:
        yield there
        for name, facts in _at(node, _inside, there).items():
            for offset in range(0, facts[0] or 1, CHUNK) if facts else ():
                target = folder / Path(name).relative_to(there)
                if not offset:
                    target.unlink(missing_ok=True)
                _write({target: (_at(node, _read, name, offset), facts[2])})
    finally:
        drop(node, there)


def under(root: Path, path: str | Path) -> Path:
    return root / Path(path).relative_to("/")


def _at(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    if node == here():
        return function(*arguments)
    return ray.get(_call.options(scheduling_strategy=on(node)).remote(function, arguments))


# Never retried, since a write appends.
@ray.remote(num_cpus=0, max_retries=0)
def _call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)


def _describe(names: Iterable[str]) -> Listing:
    found = {name: os.stat(name) for name in names}
    return {name: None if os.path.isdir(name) else (s.st_size, s.st_mtime_ns, s.st_mode) for name, s in found.items()}


def _inside(folder: Path) -> Listing:
    return _describe(map(str, folder.rglob("*")))


def _home() -> Path:
    return cache_home() / "node"


def _find(listing: Listing) -> tuple[Path, bool]:
    with suppress(OSError):
        if _describe(listing) == listing:
            return Path("/"), True
    root = _home() / digest(listing)
    return root, root.exists()


def _draft() -> Path:
    _home().mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(PARTIAL, dir=_home()))


def _keep(draft: Path, root: Path) -> None:
    try:
        draft.rename(root)
    except OSError:
        shutil.rmtree(draft)
        if not root.exists():  # or else another run brought the same files
            raise


def _read(name: str, offset: int) -> bytes:
    with open(name, "rb") as file:
        file.seek(offset)
        return file.read(CHUNK)


def _write(pieces: dict[Path, Any]) -> None:
    for path, piece in pieces.items():
        (path.parent if piece else path).mkdir(parents=True, exist_ok=True)
        if piece:
            with path.open("ab") as file:
                file.write(piece[0])
            path.chmod(piece[1] & 0o777 | 0o200)
