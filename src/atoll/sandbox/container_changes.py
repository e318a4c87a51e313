"""Read a container's changed files through its engine, so that no program inside it has a say."""

import asyncio
import io
import posixpath
import tarfile
import tempfile
from collections import Counter
from collections.abc import Callable, Collection

from atoll.sandbox.changes import Changes, Kind, is_bytecode, is_within, parents
from atoll.sandbox.engine import Engine
from atoll.sandbox.machine import finish

KINDS: tuple[Kind, ...] = ("changed", "added", "deleted")  # by the engine's numbers
# The engine makes these anew for each container.
ENGINE_FILES = ("/proc", "/sys", "/dev", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/run/.containerenv")
MOST_REQUESTS = 64  # for the entries of one folder. With more, the whole folder is downloaded
AT_ONCE = 8
HEADER_BYTES = 8192


async def read_changes(
    engine: Engine, container: str, mounts: Collection[str], changes: Changes, wanted: Callable[[str], bool]
) -> None:
    """Add the wanted paths to `changes`, except those under `mounts`. The container should be paused."""
    listed = (await engine.ask("GET", f"/containers/{container}/changes")).json() or ()
    kinds = {each["Path"]: KINDS[each["Kind"]] for each in listed if wanted(each["Path"])}
    kinds = _without_noise(kinds, {*mounts, *ENGINE_FILES})
    added = {path for path, kind in kinds.items() if kind == "added"}
    outermost = [path for path in kinds if kinds[path] != "deleted" and posixpath.dirname(path) not in added]
    counts = Counter(map(posixpath.dirname, outermost))
    crowded = {folder for folder, count in counts.items() if count > MOST_REQUESTS and folder != "/"}
    room, storing = asyncio.Semaphore(AT_ONCE), asyncio.Lock()

    def kind_of(path: str) -> Kind | None:
        # The engine's list is JSON, which cannot spell a name that is not UTF-8.
        if path not in kinds and is_within(path, added) and wanted(path):
            return None if is_bytecode(path) or is_within(path, mounts) else "added"
        return kinds.get(path)

    async def download(path: str) -> None:
        whole = path in added or path in crowded
        url, folder = f"/containers/{container}/archive", posixpath.dirname(path)
        async with room, engine.stream("GET", url, params={"path": path}, allow=[404]) as response:
            if response.is_error:
                return
            with tempfile.TemporaryFile() as file:
                async for chunk in response.aiter_bytes(HEADER_BYTES * (128 if whole else 1)):
                    if not whole and not file.tell():
                        first = tarfile.open(fileobj=io.BytesIO(chunk), mode="r|").next()  # noqa: SIM115
                        if first and first.isdir():  # only its mode and owner are wanted
                            return changes.add(path, "changed", first)
                    file.write(chunk)
                    changes.require_room(file.tell())
                async with storing:
                    await finish(asyncio.to_thread(changes.read_archive, file, folder, kind_of))

    for path, kind in kinds.items():
        if kind == "deleted":
            changes.add(path, kind)
    paths = [path for path in outermost if not is_within(posixpath.dirname(path), crowded)]
    for outcome in await asyncio.gather(*map(download, paths), return_exceptions=True):
        if outcome:
            raise outcome


def _without_noise(kinds: dict[str, Kind], skipped: set[str]) -> dict[str, Kind]:
    """Drop the skipped paths and bytecode, and the folders that are listed only for holding bytecode."""
    kept = {path: kind for path, kind in kinds.items() if not is_within(path, skipped) and not is_bytecode(path)}
    hold_bytecode = {folder for path in kinds if is_bytecode(path) for folder in parents(path)}
    idle = {folder for folder in hold_bytecode if kinds.get(folder) == "changed"}
    idle -= {folder for path in kept if path not in idle for folder in parents(path)}
    return {path: kind for path, kind in kept.items() if path not in idle}
