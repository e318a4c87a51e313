"""A sandbox that needs nothing installed: bashkit's shell and tools, run in this process on files in memory."""

import asyncio
import os
import posixpath
from collections.abc import Mapping
from typing import NoReturn

import bashkit

from atoll.core.clock import time_limit
from atoll.core.errors import EpisodeFailure
from atoll.core.load import CORES, load_of
from atoll.core.sandbox import Result
from atoll.sandbox.limits import ENV, KILLED, WORKDIR, WRITABLE, Capture, Limits, absolute, clean, writable

NO_LIMIT = 1e8  # in seconds; bashkit's own time limit is turned off, since it goes by the wall clock
_running: set[bashkit.Bash] = set()


class VirtualSandbox:
    workdir = WORKDIR

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._disks = {folder: _empty_disk() for folder in WRITABLE}

    async def run(self, command: str, *, timeout: float, env: Mapping[str, str] | None = None) -> Result:
        return await _execute(self._shell(env), command, timeout, self._limits)

    def persistent_shell(self) -> "PersistentShell":
        return PersistentShell(self)

    async def write(self, files: Mapping[str, bytes]) -> None:
        disks = self._current_disks()  # write to them directly, since making a shell takes a millisecond
        for name, data in files.items():
            path = writable(name)
            folder = next(folder for folder in disks if path.startswith(f"{folder}/"))
            inside = path.removeprefix(folder)
            try:
                disks[folder].mkdir(posixpath.dirname(inside), recursive=True)
                disks[folder].write_file(inside, data)
            except RuntimeError as error:
                raise OSError(f"cannot write in the sandbox: {path}: {error}") from None

    async def read(self, path: str) -> bytes:
        try:
            return self._shell().fs().read_file(absolute(path))
        except RuntimeError:
            raise FileNotFoundError(path) from None

    async def spawn(self, command: str, *, env: Mapping[str, str] | None = None) -> NoReturn:
        raise EpisodeFailure("sandbox", "the virtual sandbox cannot start processes")

    async def relay(self, port: int) -> NoReturn:
        raise EpisodeFailure("sandbox", "the virtual sandbox has no network to relay")

    async def close(self) -> None:
        self._disks = {}

    def _shell(self, env: Mapping[str, str] | None = None) -> bashkit.Bash:
        """Make a new shell with the writable folders mounted. No function, alias or other file survives in it."""
        shell = bashkit.Bash(
            username=ENV["USER"],
            hostname="sandbox",
            cwd=WORKDIR,
            env={**ENV, **(env or {})},
            timeout_seconds=NO_LIMIT,
            max_memory=min(self._limits.memory_mb, 64) << 20,
        )
        for folder, disk in self._current_disks().items():
            shell.mount(folder, disk)
        return shell

    def _current_disks(self) -> dict[str, bashkit.FileSystem]:
        if not self._disks:
            raise EpisodeFailure("sandbox", "the sandbox is closed")
        for folder, disk in self._disks.items():
            if not disk.exists("/"):  # a command removed the folder itself, which bubblewrap does not allow
                self._disks[folder] = _empty_disk()
        return self._disks


class PersistentShell:
    """A shell that keeps its folder, variables and functions between commands, unless a command is stopped."""

    def __init__(self, sandbox: VirtualSandbox) -> None:
        self._sandbox = sandbox
        self._lock = asyncio.Lock()
        self._shell: bashkit.Bash | None = None
        self._disks: dict[str, bashkit.FileSystem] = {}

    async def run(self, command: str, *, timeout: float) -> Result:
        async with self._lock:
            shell = self._shell
            self._shell = None  # it is put back below, unless the command is stopped or cancelled
            disks = self._sandbox._current_disks()
            if shell is None or disks != self._disks:
                shell = self._sandbox._shell()
                self._disks = dict(disks)
            result = await _execute(shell, command, timeout, self._sandbox._limits)
            # bashkit refuses every command once a shell has run 1,000 scripts, or 100,000 commands in all.
            if not result.timed_out and not (result.exit_code and await _is_exhausted(shell)):
                self._shell = shell
            return result

    @property
    def ended(self) -> bool:
        """True if the next command will start a new shell."""
        return self._shell is None


async def _is_exhausted(shell: bashkit.Bash) -> bool:
    return bool((await shell.execute(":")).error)


async def _execute(shell: bashkit.Bash, command: str, timeout: float, limits: Limits) -> Result:
    capture = Capture(limits.output)
    _running.add(shell)
    try:
        async with time_limit(timeout, _share_of_threads):
            result = await shell.execute(clean(command), lambda out, err: capture.add((out + err).encode()))
    except TimeoutError:
        shell.cancel()
        return capture.result(KILLED, timed_out=True)
    except BaseException:
        shell.cancel()
        raise
    finally:
        _running.discard(shell)
    if result.error:
        capture.add(result.error.encode())
    return capture.result(result.exit_code)


async def _share_of_threads() -> float:
    """Return each shell's share of a core. bashkit has one thread per core, and if all are busy, shells take turns."""
    busy_threads = load_of(os.getpid()).runnable - 1  # this thread does not count
    return min(1.0, CORES / len(_running)) if busy_threads >= min(CORES, len(_running)) else 1.0


def _empty_disk() -> bashkit.FileSystem:
    disk = bashkit.FileSystem()
    for entry in disk.read_dir("/"):  # a new one has a /dev, a /home and a /tmp
        disk.remove(f"/{entry['name']}", recursive=True)
    return disk
