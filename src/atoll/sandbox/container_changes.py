"""Read a container's changed files through its engine, so that no program inside it can hide one."""

import asyncio
import base64
import io
import json
import posixpath
import re
import shlex
import tarfile
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import Any

import httpx

from atoll.core.sandbox import Result
from atoll.sandbox.changes import Change, Changes, Kind, is_bytecode, is_within, parents
from atoll.sandbox.engine import Engine
from atoll.sandbox.limits import clean
from atoll.sandbox.machine import batches, run_to_completion

KINDS: tuple[Kind, ...] = ("changed", "added", "deleted")  # in the order of the engine's numbers for them
# These are bits of the file modes that the engine reports.
IS_FOLDER = 1 << 31
IS_LINK = 1 << 27
# The engine makes these anew for each container.
ENGINE_FILES = ("/proc", "/sys", "/dev", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/run/.containerenv")
MAX_REQUESTS = 64  # a folder with more changed entries than this is downloaded whole
PARALLEL_DOWNLOADS = 8
HEADER_BYTES = 8192
_STAT = re.compile(r"^(\d{1,10}) (\d{1,10}) (\S+) (\S+) (/.*)", re.MULTILINE)


async def file_status(engine: Engine, container: str, path: str) -> dict[str, Any] | None:
    """Return the `mode` and `linkTarget` of a path in a container, or None if there is no such path."""
    url = f"/containers/{container}/archive"
    return _status_in(await engine.ask("HEAD", url, params={"path": path}, allow=range(400, 600)))


def _status_in(response: httpx.Response) -> dict[str, Any] | None:
    encoded = response.headers.get("X-Docker-Container-Path-Stat")
    return json.loads(base64.urlsafe_b64decode(encoded)) if encoded else None


class ChangeReader:
    """Adds the wanted paths to `changes`, except those under `mounts`. The container should be paused."""

    def __init__(
        self, engine: Engine, container: str, mounts: Collection[str], changes: Changes, wanted: Callable[[str], bool]
    ) -> None:
        self._engine = engine
        self._container = container
        self._changes = changes
        self._skipped = {*mounts, *ENGINE_FILES}
        self._wanted = wanted
        self._kinds: dict[str, Kind] = {}
        self._new_paths: set[str] = set()  # nothing under these paths comes from the image
        self._download_slots = asyncio.Semaphore(PARALLEL_DOWNLOADS)
        self._store_lock = asyncio.Lock()
        self._downloaded: dict[str, bool] = {}  # for each path, whether it was downloaded with all that is in it
        self._followed_links: list[str] = []

    async def read(self) -> None:
        listed = (await self._engine.ask("GET", f"/containers/{self._container}/changes")).json() or ()
        kinds = {entry["Path"]: KINDS[entry["Kind"]] for entry in listed if self._wanted(entry["Path"])}
        kinds = _without_noise(kinds, self._skipped)
        self._kinds = kinds
        for path in [path for path, kind in kinds.items() if kind == "deleted"]:
            # Podman lists a folder as deleted if it was removed and made again.
            if self._engine.podman and await file_status(self._engine, self._container, path):
                kinds[path] = "replaced"
            else:
                self._changes.add(path, "deleted")
        # A folder's archive includes what is mounted in it, which may be large.
        never_whole = {"/", *(folder for path in self._skipped for folder in parents(path))}
        self._new_paths = {path for path, kind in kinds.items() if kind in ("added", "replaced")} - never_whole
        outermost = [path for path in kinds if kinds[path] != "deleted" and not _is_under(path, self._new_paths)]
        counts = Counter(map(posixpath.dirname, outermost))
        crowded = {folder for folder, count in counts.items() if count > MAX_REQUESTS} - never_whole
        paths = [path for path in {*outermost, *crowded} if not _is_under(path, crowded)]
        self._downloaded = {path: path in self._new_paths or path in crowded for path in paths}
        downloads = (self._download(path, whole) for path, whole in self._downloaded.items())
        for error in await asyncio.gather(*downloads, return_exceptions=True):
            if error:
                raise error

    async def add_missing_metadata(self, run: Callable[[str], Awaitable[Result]]) -> None:
        """Run commands in the container to learn what the engine's archives leave out.

        They lack fractions of seconds, and hard links from one archive to another. Podman's also lack the owners of
        files, and the text of a link that was requested by name.

        The container's own programs answer. By lying they gain nothing that `touch`, `chown` or `ln` would not give.
        """
        await self._read_link_targets(run)
        await self._read_stats(run)

    async def _read_link_targets(self, run: Callable[[str], Awaitable[Result]]) -> None:
        for links in batches(self._followed_links):
            result = await run(f'for link in {shlex.join(links)}; do readlink -n -- "$link"; printf "\\0"; done 2>&-')
            for path, target in zip(links, result.output.split("\0"), strict=False):
                header = self._changes.paths[path].header
                if target and header:
                    header.linkname = target

    async def _read_stats(self, run: Callable[[str], Awaitable[Result]]) -> None:
        paths = self._changes.paths
        first_by_inode: dict[str, Change] = {}
        for batch in batches(list(self._downloaded)):
            searches = []
            for whole, depth in ((True, "-xdev"), (False, "-maxdepth 0")):
                if chosen := [path for path in batch if self._downloaded[path] == whole]:
                    searches.append(f"find {shlex.join(chosen)} {depth} -exec stat -c '%u %g %d:%i %.9Y %n' {{}} +")
            result = await run(clean("\n".join(searches)))
            for uid, gid, inode, time, path in _STAT.findall(result.output):
                header = paths[path].header if path in paths else None
                if not header:
                    continue
                header.uid = int(uid)
                header.gid = int(gid)
                if re.fullmatch(r"\d{1,11}\.\d{9}", time):  # BusyBox gives no fraction
                    header.pax_headers = {**header.pax_headers, "mtime": time}
                first = first_by_inode.setdefault(inode, paths[path]) if header.isfile() else None
                if first and first.header and first.header.size == header.size:  # they are hard links to one file
                    paths[path] = replace(paths[path], offset=first.offset)

    async def _download(self, path: str, whole: bool) -> None:
        """Unless a folder is wanted `whole`, only its mode and owner are read."""
        url = f"/containers/{self._container}/archive"
        changes = self._changes
        async with (
            self._download_slots,
            self._engine.stream("GET", url, params={"path": path}, allow=[404, 500]) as response,
        ):
            status = _status_in(response)
            if self._engine.podman and status and status["mode"] & IS_LINK:
                link = tarfile.TarInfo()
                link.type = tarfile.SYMTYPE
                link.linkname = status["linkTarget"]
                link.mode = 0o777
                changes.add(path, self._kinds[path], link)
                self._followed_links.append(path)
                return
            if response.is_error:  # such as for a socket, which cannot be copied
                return
            with tempfile.TemporaryFile() as file:
                async for chunk in response.aiter_bytes(HEADER_BYTES * (128 if whole else 1)):
                    folder = _first_folder(chunk) if not whole and not file.tell() else None
                    if folder:
                        changes.add(path, self._kinds[path], folder)
                        return
                    file.write(chunk)
                    changes.require_room(file.tell())
                if file.tell():
                    async with self._store_lock:
                        await run_to_completion(
                            asyncio.to_thread(changes.read_archive, file, posixpath.dirname(path), self._kind_of)
                        )

    def _kind_of(self, path: str) -> Kind | None:
        # The engine's list is JSON, which cannot spell a name that is not UTF-8.
        if path not in self._kinds and _is_under(path, self._new_paths) and self._wanted(path):
            return None if is_bytecode(path) or is_within(path, self._skipped) else "added"
        return self._kinds.get(path)


def _is_under(path: str, folders: Collection[str]) -> bool:
    return is_within(posixpath.dirname(path), folders)


def _first_folder(start: bytes) -> tarfile.TarInfo | None:
    """Given the first bytes of an archive, return its first member if that is a folder."""
    with tarfile.open(fileobj=io.BytesIO(start), mode="r|") as archive:
        first = archive.next()
    return first if first and first.isdir() else None


def _without_noise(kinds: dict[str, Kind], skipped: set[str]) -> dict[str, Kind]:
    """Drop the skipped paths and bytecode, and the folders that are listed only for holding bytecode."""
    kept = {path: kind for path, kind in kinds.items() if not is_within(path, skipped) and not is_bytecode(path)}
    hold_bytecode = {folder for path in kinds if is_bytecode(path) for folder in parents(path)}
    noise = {folder for folder in hold_bytecode if kinds.get(folder) == "changed"}
    noise -= {folder for path in kept if path not in noise for folder in parents(path)}
    return {path: kind for path, kind in kept.items() if path not in noise}
