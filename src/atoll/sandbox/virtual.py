"""A sandbox that needs nothing installed: bashkit's shell and tools, run in this process on files in memory."""

import asyncio
import posixpath
from collections.abc import Mapping
from typing import NoReturn

import bashkit

from atoll.core.errors import EpisodeFailure
from atoll.core.sandbox import Result
from atoll.sandbox.limits import ENV, KILLED, WORKDIR, WRITABLE, Capture, Limits, absolute, clean, writable


class VirtualSandbox:
    workdir = WORKDIR

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._disks = {folder: _empty_disk() for folder in WRITABLE}

    async def run(self, command: str, *, timeout: float, env: Mapping[str, str] | None = None) -> Result:
        shell, capture = self._shell(timeout, env), Capture(self._limits.output)
        try:
            result = await shell.execute(clean(command), lambda out, err: capture.add((out + err).encode()))
        except asyncio.CancelledError:
            shell.cancel()
            raise
        late = "execution timeout" in (result.error or "")
        if result.error and not late:
            capture.add(result.error.encode())
        return capture.result(KILLED if late else result.exit_code, timed_out=late)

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

    def _shell(self, timeout: float | None = None, env: Mapping[str, str] | None = None) -> bashkit.Bash:
        """A new shell over the lasting folders, so that no function, alias or file elsewhere carries over."""
        shell = bashkit.Bash(
            username=ENV["USER"],
            hostname="sandbox",
            cwd=WORKDIR,
            env={**ENV, **(env or {})},
            timeout_seconds=timeout,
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


def _empty_disk() -> bashkit.FileSystem:
    disk = bashkit.FileSystem()
    for entry in disk.read_dir("/"):  # a new one has a /dev, a /home and a /tmp
        disk.remove(f"/{entry['name']}", recursive=True)
    return disk
