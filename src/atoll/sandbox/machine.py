"""The base class of containers and hosted sandboxes, which are whole Linux systems with users and a network."""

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
Entry = bytes | str | None  # bytes are a file's content, a string is a link's target, and None is a folder

ROOT = "0"  # the user id
OUTPUT_LIMIT = 16_384  # bytes kept of a command's output: half from each end
COMMAND_LIMIT = 100_000  # Linux refuses an argument of 128 KiB
INTERNAL_TIMEOUT = 120  # seconds for a command that atoll runs for itself

# These scripts use only bash's builtins, since the agent may have deleted all else. After `look PID; set -- $stat`,
# $1 is the state of the process, $2 its parent, $4 its session and ${20} its start time. The last two scripts take a
# condition on those fields for their %s, and skip process 1, the script itself and its ancestors.
_READ_STAT = """look() { stat=; read -rd '' stat <"/proc/$1/stat"; stat=${stat##*) }; }"""
_EXCLUDE_SELF = """
spared=" 1 " pid=$$
while ((pid > 1)); do spared+="$pid "; look $pid; set -- $stat; pid=$2; done"""
_FIND_MATCHING = """
for pid in /proc/[0-9]*; do
  pid=${pid#/proc/}; look $pid; set -- $stat
  [[ $stat && $1 != Z && $spared != *" $pid "* ]] && ((%s)) && exit 0
done 2>/dev/null
exit 1"""
_KILL_MATCHING = """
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
class MachineSpec:
    """What a machine is made from, and its limits."""

    folder: Path  # it holds the Dockerfile or the compose file
    image: str | None  # a prebuilt image; without one, or if it cannot be pulled, the Dockerfile is built
    build_timeout: float
    cpus: float | None  # None is no limit
    memory_mb: int | None
    storage_mb: int | None
    workdir: str | None
    user: str | None
    env: Mapping[str, str]
    online: tuple[bool, ...]  # for each phase of an episode, whether it has a network; it starts in the first
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # the user's, for Docker Compose

    @property
    def compose_file(self) -> Path | None:
        path = self.folder / "docker-compose.yaml"
        return path if path.is_file() else None


@dataclass(frozen=True)
class Sharing:
    """What a twin shares with the original machine besides its network: the original's processes, and some folders."""

    folders: Sequence[str]  # none of them may be inside another
    groups: Sequence[int] = ()  # extra group ids for commands in the twin


class Machine(ABC):
    """A `Sandbox` that can also run commands as another user, unpack archives, and turn its network on and off.

    A machine's *twin* is a second machine of the same image. Tests run there, out of the agent's reach.
    """

    can_share = False  # a twin can share this machine's network and processes

    def __init__(self, spec: MachineSpec) -> None:
        self.spec = spec
        self.workdir = spec.workdir or "."
        self.owner = (0, 0)  # the agent's user id and group id
        self.shared: list[str] = []  # in a twin, the folders that are mounted from the original
        self.sees_original = False  # in a twin, whether the original's processes are visible
        self._baseline_tick = 0  # a process that started after this clock tick is the agent's

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def execute(
        self,
        command: str,
        *,
        user: str | None,
        timeout: float = INTERNAL_TIMEOUT,
        env: Mapping[str, str] | None = None,
        output_limit: int = OUTPUT_LIMIT,
    ) -> Result:
        """Run a command as `user`. None means the image's default user."""

    @abstractmethod
    async def unpack(self, archive: Iterable[bytes]) -> None:
        """Extract a tar archive, given in pieces, at the root."""

    @abstractmethod
    async def read_changes(self, changes: Changes, wanted: Callable[[str], bool]) -> None:
        """Add the wanted paths in which the machine differs from its image."""

    @abstractmethod
    def twin(self, sharing: Sharing | None) -> "Machine":
        """Return a second machine of the same image, not yet started, which nothing in this one can change.

        Where possible, it shares this one's network and volumes.
        """

    @abstractmethod
    async def connect(self, online: bool) -> None:
        """Give the machine its network, or take it away."""

    @abstractmethod
    async def read(self, path: str) -> bytes:
        """Return a file's content. Raises `OSError` for anything but a file within `FILE_LIMIT`."""

    @abstractmethod
    async def spawn(self, command: str, *, env: Mapping[str, str] | None = None) -> Process: ...

    @abstractmethod
    async def relay(self, port: int) -> int: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def run(self, command: str, *, timeout: float, env: Mapping[str, str] | None = None) -> Result:
        command = clean(command)
        if len(command.encode()) > COMMAND_LIMIT:
            return Result(126, f"a command may be at most {COMMAND_LIMIT} bytes long")
        return await self.execute(command, user=self.spec.user, timeout=timeout, env=env)

    async def write(self, files: Mapping[str, bytes]) -> None:
        if not files:
            return
        by_absolute_path = {self.locate(path): data for path, data in files.items()}
        folders = {posixpath.dirname(path) for path in by_absolute_path}
        # The agent's user makes the folders, so that it owns them. Where it may not, unpacking makes them.
        await self.run(shlex.join(["mkdir", "-p", *folders]), timeout=INTERNAL_TIMEOUT)
        await self.unpack(pack(by_absolute_path, 0o644, self.owner))

    async def read_baseline(self) -> None:
        """Find the working folder and the agent's ids. Processes that start after this call count as the agent's."""
        probe = f'{_READ_STAT}; look $$; set -- $stat; echo "$UID ${{GROUPS[0]}} ${{20}} $PWD"'
        result = await self.run(probe, timeout=INTERNAL_TIMEOUT)
        try:
            uid, gid, tick, self.workdir = result.output.strip().split("\n")[-1].split(" ", 3)
            self.owner = int(uid), int(gid)
            self._baseline_tick = int(tick)
        except ValueError:
            raise EpisodeFailure("sandbox", f"bash does not run in the image: {result.output.strip()}") from None

    async def has_new_processes(self) -> bool:
        """Return whether a process that started after `read_baseline` is still running."""
        script = _READ_STAT + _EXCLUDE_SELF + _FIND_MATCHING % f"${{20}} > {self._baseline_tick}"
        return (await self.execute(script, user=ROOT)).exit_code == 0

    async def remove(self, paths: Sequence[str]) -> None:
        """Delete files and folders, as root."""
        for batch in batches(paths):
            await self.execute(clean(shlex.join(["rm", "-rf", "--", *batch])), user=ROOT)

    def locate(self, path: str) -> str:
        """Resolve a path against the working folder."""
        return posixpath.normpath(posixpath.join(self.workdir, path))


def batches(paths: Sequence[str]) -> list[Sequence[str]]:
    """Split paths so that each part fits in one command, although quoting can make a path five times as long."""
    longest = max((len(path) for path in paths), default=1)
    size = max(1, COMMAND_LIMIT // 5 // longest)
    return [paths[start : start + size] for start in range(0, len(paths), size)]


def kill_script(condition: str) -> str:
    """Return a script that kills every process that meets `condition`, a bash expression over its stat fields."""
    return _READ_STAT + _EXCLUDE_SELF + _KILL_MATCHING % condition


def pack(files: Mapping[str, Entry], mode: int, owner: tuple[int, int] = (0, 0)) -> list[bytes]:
    """Make a tar archive for `Machine.unpack`, from entries that are keyed by absolute path."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, data in files.items():
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.mode = mode
            entry.mtime = int(time.time())
            entry.uid, entry.gid = owner
            if isinstance(data, bytes):
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
            else:
                entry.type = tarfile.SYMTYPE if data else tarfile.DIRTYPE
                entry.linkname = data or ""
                archive.addfile(entry)
    return [buffer.getvalue()]


async def run_to_completion(work: Coroutine[Any, Any, T]) -> T:
    """Await `work` to its end even if cancelled meanwhile, so that nothing is left half made or half removed."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await asyncio.shield(task)
        raise
