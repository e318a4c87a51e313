"""What containers and hosted sandboxes share: a whole Linux machine, with users and a network that can be cut."""

import asyncio
import contextlib
import io
import posixpath
import shlex
import tarfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from atoll.core.errors import EpisodeFailure
from atoll.core.sandbox import Process, Result
from atoll.sandbox.changes import Changes
from atoll.sandbox.limits import clean

T = TypeVar("T")
Entry = bytes | str | None  # a file's content, a link's target, or a folder

ROOT = "0"
OUTPUT_LIMIT = 16_384  # bytes kept of a command's output: half from each end
COMMAND_LIMIT = 100_000  # Linux refuses an argument of 128 KiB
CHORE_SECONDS = 120  # for a command of our own

# Bash builtins only, since the agent may have deleted anything else. After `look`, $1 is the state of the process,
# $2 its parent, $4 its session and ${20} its start time.
_LOOK = """look() { stat=; read -rd '' stat <"/proc/$1/stat"; stat=${stat##*) }; }"""
_SPARE = """
spared=" 1 " pid=$$
while ((pid > 1)); do spared+="$pid "; look $pid; set -- $stat; pid=$2; done"""
_ANY = """
for pid in /proc/[0-9]*; do
  pid=${pid#/proc/}; look $pid; set -- $stat
  [[ $stat && $1 != Z && $spared != *" $pid "* ]] && ((%s)) && exit 0
done 2>/dev/null
exit 1"""
_KILL = """
for round in {1..100}; do
  hit=
  for pid in /proc/[0-9]*; do
    pid=${pid#/proc/}; look $pid; set -- $stat
    [[ $stat && $1 != Z && $spared != *" $pid "* ]] && ((%s)) && kill -9 $pid && hit=1
  done
  [[ $hit ]] || exit 0
done 2>/dev/null
exit 1"""


@dataclass(frozen=True)
class Blueprint:
    """What a machine is made from, and its limits."""

    folder: Path  # holds the Dockerfile or the compose file
    image: str | None  # ready-made; without it, or if it cannot be pulled, the Dockerfile is built
    build_timeout: float
    cpus: float | None  # None is no limit
    memory_mb: int | None
    storage_mb: int | None
    workdir: str | None
    user: str | None
    env: Mapping[str, str]
    online: tuple[bool, ...]  # whether each phase has a network; the first is the start
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # the user's, for the compose file

    @property
    def compose_file(self) -> Path | None:
        return path if (path := self.folder / "docker-compose.yaml").is_file() else None


@dataclass(frozen=True)
class Sharing:
    """What a twin shares with the original, beyond the network: its processes, and some folders."""

    folders: Sequence[str]  # none of which is inside another
    groups: Sequence[int] = ()  # that commands in the twin have beside their user's own


class Machine(ABC):
    """A `Sandbox` that can also run commands as another user, take whole folders, and lose its network."""

    can_share = False  # whether a twin can share its network and processes

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.workdir = blueprint.workdir or "."
        self.owner = (0, 0)
        self.shared: list[str] = []  # in a twin, the folders that are the original's own
        self.sees_original = False  # in a twin, whether the original's processes are in view
        self._settled = 0

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def execute(
        self,
        command: str,
        *,
        user: str | None,
        timeout: float = CHORE_SECONDS,
        env: Mapping[str, str] | None = None,
        output_limit: int = OUTPUT_LIMIT,
    ) -> Result:
        """`run`, as `user` (None is the image's own)."""

    @abstractmethod
    async def unpack(self, archive: Iterable[bytes]) -> None:
        """Extract a tar archive, given in pieces, at the root."""

    @abstractmethod
    async def read_changes(self, changes: Changes, wanted: Callable[[str], bool]) -> None:
        """Add the wanted paths in which the machine differs from its image."""

    @abstractmethod
    def twin(self, sharing: Sharing | None) -> "Machine":
        """A second machine of the same image, not yet started, which nothing in this one can change.

        Where it can, it has this one's network and volumes.
        """

    @abstractmethod
    async def connect(self, online: bool) -> None:
        """Give the machine its network, or take it away."""

    @abstractmethod
    async def read(self, path: str) -> bytes:
        """Raises `OSError` for anything but a file within `FILE_LIMIT`."""

    @abstractmethod
    async def spawn(self, command: str, *, env: Mapping[str, str] | None = None) -> Process: ...

    @abstractmethod
    async def relay(self, port: int) -> int: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def run(self, command: str, *, timeout: float, env: Mapping[str, str] | None = None) -> Result:
        if len((command := clean(command)).encode()) > COMMAND_LIMIT:
            return Result(126, f"a command may be at most {COMMAND_LIMIT} bytes long")
        return await self.execute(command, user=self.blueprint.user, timeout=timeout, env=env)

    async def write(self, files: Mapping[str, bytes]) -> None:
        if files:
            placed = {self.locate(path): data for path, data in files.items()}
            # As the agent, who then owns the folders. Where it may not, unpacking makes them.
            await self.run(shlex.join(["mkdir", "-p", *{posixpath.dirname(p) for p in placed}]), timeout=CHORE_SECONDS)
            await self.unpack(pack(placed, 0o644, self.owner))

    async def settle(self) -> None:
        """Learn the working folder and the agent's ids. Processes that start after this are the agent's."""
        probe = f'{_LOOK}; look $$; set -- $stat; echo "$UID ${{GROUPS[0]}} ${{20}} $PWD"'
        result = await self.run(probe, timeout=CHORE_SECONDS)
        try:
            uid, gid, tick, self.workdir = result.output.strip().split("\n")[-1].split(" ", 3)
            self.owner, self._settled = (int(uid), int(gid)), int(tick)
        except ValueError:
            raise EpisodeFailure("sandbox", f"bash does not run in the image: {result.output.strip()}") from None

    async def has_new_processes(self) -> bool:
        """Whether a process that started after `settle` is still running."""
        script = _LOOK + _SPARE + _ANY % f"${{20}} > {self._settled}"
        return (await self.execute(script, user=ROOT)).exit_code == 0

    async def remove(self, paths: Sequence[str]) -> None:
        """Delete files and folders, as root."""
        for batch in batches(paths):
            await self.execute(clean(shlex.join(["rm", "-rf", "--", *batch])), user=ROOT)

    def locate(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.workdir, path))


def batches(paths: Sequence[str]) -> list[Sequence[str]]:
    """Split paths so that each part fits in one command, although quoting can make a path five times as long."""
    size = COMMAND_LIMIT // 5 // max(map(len, paths), default=1) or 1
    return [paths[start : start + size] for start in range(0, len(paths), size)]


def kill_script(condition: str) -> str:
    return _LOOK + _SPARE + _KILL % condition


def pack(files: Mapping[str, Entry], mode: int, owner: tuple[int, int] = (0, 0)) -> list[bytes]:
    """A tar archive of entries by absolute path, as `Machine.unpack` takes it."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, data in files.items():
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.mode, entry.mtime, (entry.uid, entry.gid) = mode, int(time.time()), owner
            if isinstance(data, bytes):
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
            else:
                entry.type, entry.linkname = tarfile.SYMTYPE if data else tarfile.DIRTYPE, data or ""
                archive.addfile(entry)
    return [buffer.getvalue()]


async def finish(work: Coroutine[Any, Any, T]) -> T:
    """Await `work` to its end even if cancelled meanwhile, so that nothing is left half made or half removed."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await asyncio.shield(task)
        raise
