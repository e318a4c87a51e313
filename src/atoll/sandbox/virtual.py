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

NO_LIMIT = 1e8  # seconds. bashkit's own limit is on the wall clock
_running: set[bashkit.Bash] = set()


class VirtualSandbox:
    workdir = WORKDIR

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._disks = {folder: _empty_disk() for folder in WRITABLE}

    async def run(self, command: str, *, timeout: float, env: Mapping[str, str] | None = None) -> Result:
        return await _execute(self._shell(env), command, timeout, self._limits)

    def lasting_shell(self) -> "LastingShell":
        return LastingShell(self)

    async def write(self, files: Mapping[str, bytes]) -> None:
        disks = self._lasting()  # not through a shell, which takes a millisecond to make
        for name, data in files.items():
            path = writable(name)
            folder = next(each for each in disks if path.startswith(f"{each}/"))
            try:
                disks[folder].mkdir(posixpath.dirname(inside := path.removeprefix(folder)), recursive=True)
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
        """A new shell over the lasting folders, so that no function, alias or file elsewhere carries over."""
        shell = bashkit.Bash(
            username=ENV["USER"],
            hostname="sandbox",
            cwd=WORKDIR,
            env={**ENV, **(env or {})},
            timeout_seconds=NO_LIMIT,
            max_memory=min(self._limits.memory_mb, 64) << 20,
        )
        for folder, disk in self._lasting().items():
            shell.mount(folder, disk)
        return shell

    def _lasting(self) -> dict[str, bashkit.FileSystem]:
        if not self._disks:
            raise EpisodeFailure("sandbox", "the sandbox is closed")
        for folder, disk in self._disks.items():
            if not disk.exists("/"):  # a command removed the folder itself, which bubblewrap does not allow
                self._disks[folder] = _empty_disk()
        return self._disks


class LastingShell:
    """Keeps its folder, variables and functions from one command to the next, unless a command is stopped."""

    def __init__(self, sandbox: VirtualSandbox) -> None:
        self._sandbox = sandbox
        self._turn = asyncio.Lock()
        self._shell: bashkit.Bash | None = None
        self._disks: dict[str, bashkit.FileSystem] = {}

    async def run(self, command: str, *, timeout: float) -> Result:
        async with self._turn:
            shell, self._shell = self._shell, None  # one that is stopped or cancelled is not used again
            disks = self._sandbox._lasting()
            if shell is None or disks != self._disks:
                shell, self._disks = self._sandbox._shell(), dict(disks)
            result = await _execute(shell, command, timeout, self._sandbox._limits)
            # bashkit refuses every command once a shell has run 1,000 scripts, or 100,000 commands in all.
            if not result.timed_out and not (result.exit_code and await _is_spent(shell)):
                self._shell = shell
            return result

    @property
    def ended(self) -> bool:
        """Whether the next command starts a new shell."""
        return self._shell is None


async def _is_spent(shell: bashkit.Bash) -> bool:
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
    """bashkit has a thread for each core. When all of them are at work, the shells take turns."""
    at_work = load_of(os.getpid()).runnable - 1  # less the thread that asks
    return min(1.0, CORES / len(_running)) if at_work >= min(CORES, len(_running)) else 1.0


def _empty_disk() -> bashkit.FileSystem:
    disk = bashkit.FileSystem()
    for entry in disk.read_dir("/"):  # a new one has a /dev, a /home and a /tmp
        disk.remove(f"/{entry['name']}", recursive=True)
    return disk
