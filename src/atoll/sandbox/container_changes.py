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
from atoll.sandbox.machine import batches, finish

KINDS: tuple[Kind, ...] = ("changed", "added", "deleted")  # by the engine's numbers
IS_FOLDER, IS_LINK = 1 << 31, 1 << 27  # in the file modes that the engine reports
# The engine makes these anew for each container.
ENGINE_FILES = ("/proc", "/sys", "/dev", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/run/.containerenv")
MOST_REQUESTS = 64  # for the entries of one folder. With more, the whole folder is downloaded
AT_ONCE = 8
HEADER_BYTES = 8192
_STAT = re.compile(r"^(\d{1,10}) (\d{1,10}) (\S+) (\S+) (/.*)", re.MULTILINE)


async def file_status(engine: Engine, container: str, path: str) -> dict[str, Any] | None:
    """The `mode` and `linkTarget` of a path in a container, or None if there is no such path."""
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
        self._engine, self._container, self._changes = engine, container, changes
        self._skipped, self._wanted = {*mounts, *ENGINE_FILES}, wanted
        self._kinds: dict[str, Kind] = {}
        self._new: set[str] = set()  # paths under which nothing is the image's
        self._room, self._storing = asyncio.Semaphore(AT_ONCE), asyncio.Lock()
        self._downloaded: dict[str, bool] = {}  # whether each path was wanted whole
        self._followed_links: list[str] = []

    async def read(self) -> None:
        listed = (await self._engine.ask("GET", f"/containers/{self._container}/changes")).json() or ()
        kinds = {each["Path"]: KINDS[each["Kind"]] for each in listed if self._wanted(each["Path"])}
        self._kinds = kinds = _without_noise(kinds, self._skipped)
        for path in [path for path, kind in kinds.items() if kind == "deleted"]:
            # Podman lists a folder as deleted if it was removed and made again.
            if self._engine.podman and await file_status(self._engine, self._container, path):
                kinds[path] = "replaced"
            else:
                self._changes.add(path, "deleted")
        # A folder's archive includes what is mounted in it, which may be large.
        never_whole = {"/", *(folder for path in self._skipped for folder in parents(path))}
        self._new = {path for path, kind in kinds.items() if kind in ("added", "replaced")} - never_whole
        outermost = [path for path in kinds if kinds[path] != "deleted" and not _is_under(path, self._new)]
        counts = Counter(map(posixpath.dirname, outermost))
        crowded = {folder for folder, count in counts.items() if count > MOST_REQUESTS} - never_whole
        paths = [path for path in {*outermost, *crowded} if not _is_under(path, crowded)]
        self._downloaded = {path: path in self._new or path in crowded for path in paths}
        downloads = (self._download(path, whole) for path, whole in self._downloaded.items())
        for error in filter(None, await asyncio.gather(*downloads, return_exceptions=True)):
            raise error

    async def ask_inside(self, run: Callable[[str], Awaitable[Result]]) -> None:
        """Learn what the archives leave out: fractions of seconds, and hard links between two of them. Podman's also
        lack the owners of files, and the text of a link that was asked for.

        The container's own programs answer. By lying they gain nothing that `touch`, `chown` or `ln` would not give.
        """
        paths = self._changes.paths
        for links in batches(self._followed_links):
            said = await run(f'for link in {shlex.join(links)}; do readlink -n -- "$link"; printf "\\0"; done 2>&-')
            for path, target in zip(links, said.output.split("\0"), strict=False):
                if target and (link := paths[path].header):
                    link.linkname = target
        first_with: dict[str, Change] = {}  # by the number of its inode
        for batch in batches(list(self._downloaded)):
            searches = [
                f"find {shlex.join(chosen)} {depth} -exec stat -c '%u %g %d:%i %.9Y %n' {{}} +"
                for whole, depth in ((True, "-xdev"), (False, "-maxdepth 0"))
                if (chosen := [path for path in batch if self._downloaded[path] == whole])
            ]
            for uid, gid, inode, time, path in _STAT.findall((await run(clean("\n".join(searches)))).output):
                if path not in paths or not (header := paths[path].header):
                    continue
                header.uid, header.gid = int(uid), int(gid)
                if re.fullmatch(r"\d{1,11}\.\d{9}", time):  # BusyBox gives no fraction
                    header.pax_headers = {**header.pax_headers, "mtime": time}
                first = first_with.setdefault(inode, paths[path]) if header.isfile() else None
                if first and first.header and first.header.size == header.size:
                    paths[path] = replace(paths[path], offset=first.offset)

    async def _download(self, path: str, whole: bool) -> None:
        """Unless a folder is wanted `whole`, only its mode and owner are read."""
        url, changes = f"/containers/{self._container}/archive", self._changes
        async with self._room, self._engine.stream("GET", url, params={"path": path}, allow=[404, 500]) as response:
            status = _status_in(response)
            if self._engine.podman and status and status["mode"] & IS_LINK:
                link = tarfile.TarInfo()
                link.type, link.linkname, link.mode = tarfile.SYMTYPE, status["linkTarget"], 0o777
                changes.add(path, self._kinds[path], link)
                self._followed_links.append(path)
                return
            if response.is_error:  # such as for a socket, which cannot be copied
                return
            with tempfile.TemporaryFile() as file:
                async for chunk in response.aiter_bytes(HEADER_BYTES * (128 if whole else 1)):
                    if not whole and not file.tell() and (folder := _first_folder(chunk)):
                        changes.add(path, self._kinds[path], folder)
                        return
                    file.write(chunk)
                    changes.require_room(file.tell())
                if file.tell():
                    async with self._storing:
                        await finish(asyncio.to_thread(changes.read_archive, file, posixpath.dirname(path), self._kind))

    def _kind(self, path: str) -> Kind | None:
        # The engine's list is JSON, which cannot spell a name that is not UTF-8.
        if path not in self._kinds and _is_under(path, self._new) and self._wanted(path):
            return None if is_bytecode(path) or is_within(path, self._skipped) else "added"
        return self._kinds.get(path)


def _is_under(path: str, folders: Collection[str]) -> bool:
    return is_within(posixpath.dirname(path), folders)


def _first_folder(start: bytes) -> tarfile.TarInfo | None:
    """The first member of an archive, of which this is the start, if it is a folder."""
    with tarfile.open(fileobj=io.BytesIO(start), mode="r|") as archive:
        first = archive.next()
    return first if first and first.isdir() else None


def _without_noise(kinds: dict[str, Kind], skipped: set[str]) -> dict[str, Kind]:
    """Drop the skipped paths and bytecode, and the folders that are listed only for holding bytecode."""
    kept = {path: kind for path, kind in kinds.items() if not is_within(path, skipped) and not is_bytecode(path)}
    hold_bytecode = {folder for path in kinds if is_bytecode(path) for folder in parents(path)}
    idle = {folder for folder in hold_bytecode if kinds.get(folder) == "changed"}
    idle -= {folder for path in kept if path not in idle for folder in parents(path)}
    return {path: kind for path, kind in kept.items() if path not in idle}
