"""A terminal in a bubblewrap sandbox. The host opens it, and looks at its processes, through /proc."""

import asyncio
import fcntl
import os
import platform
import struct
import termios
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from atoll.sandbox.terminal.device import COLUMNS, ROWS
from atoll.sandbox.terminal.waiting import Foreground, Thread

# These are Linux's ioctl requests to get a pseudo-terminal's number, and to unlock it. Python names neither.
_TIOCGPTN = 0x80045430
_TIOCSPTLCK = 0x40045431


class BubblewrapTerminal:
    poll_interval = 0.02

    def __init__(self, pid: int, output_limit: int, evaluate: Callable[[str], Awaitable[int]]) -> None:
        """`pid` is the sandbox's process 1 as the host knows it, and `evaluate` has that process run shell code."""
        self.output_limit = output_limit
        self._root = f"/proc/{pid}/root"
        self._evaluate = evaluate
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._readable = asyncio.Event()
        self._closed = False
        # The sandbox has its own set of pseudo-terminals, so this one has a name there.
        self._master = os.open(f"{self._root}/dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        try:
            fcntl.ioctl(self._master, _TIOCSPTLCK, bytes(4))
            fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
            (number,) = struct.unpack("I", fcntl.ioctl(self._master, _TIOCGPTN, bytes(4)))
            self.path = f"/dev/pts/{number}"
            if os.geteuid() == 0:  # root's sandboxes run as another user
                owner = os.stat(f"{self._root}/dev/pts/..")
                os.chown(self._root + self.path, owner.st_uid, owner.st_gid)
        except OSError:
            os.close(self._master)
            raise

    async def read(self) -> bytes:
        while not self._closed:
            try:
                return os.read(self._master, 1 << 16)
            except BlockingIOError:
                self._readable.clear()
                self._loop.add_reader(self._master, self._wake)
                await self._readable.wait()
            except OSError:  # no process has the terminal open any more
                self.close()
        return b""

    def write(self, data: bytes) -> None:
        if not self._closed:
            self._unsent += data
            self._flush()

    async def foreground(self, shell: int) -> Foreground:
        processes = Path(self._root, "proc")
        shell_stat = _stat(processes / str(shell))
        if not shell_stat or shell_stat.state == "Z":
            return Foreground(shell_alive=False)
        threads = []
        with suppress(OSError):
            for process in processes.glob("[0-9]*"):
                stat = _stat(process)
                if stat and stat.group == shell_stat.foreground_group:
                    threads += self._threads(process)
        return Foreground(True, platform.machine(), threads)

    async def kill_foreground(self, shell: int, *, and_shell: bool = False) -> None:
        stat = _stat(Path(self._root, "proc", str(shell)))
        if stat and stat.foreground_group > 1:
            await self._evaluate(f"kill -9 -- {shell if and_shell else ''} -{stat.foreground_group}")

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._wake()
            if self._unsent:
                self._loop.remove_writer(self._master)
            os.close(self._master)

    def _wake(self) -> None:
        self._loop.remove_reader(self._master)
        self._readable.set()

    def _flush(self) -> None:
        try:
            written = os.write(self._master, self._unsent[: 1 << 16])
            del self._unsent[:written]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._master, self._flush)
        else:
            self._loop.remove_writer(self._master)

    def _threads(self, process: Path) -> list[Thread]:
        files = {}
        with suppress(OSError):
            for link in (process / "fd").iterdir():
                files[int(link.name)] = os.readlink(link)
        terminals = tuple(number for number, name in files.items() if name in (self.path, "/dev/tty"))
        has_socket = any(name.startswith("socket:") for name in files.values())
        threads = []
        for task in process.glob("task/*"):
            stat = _stat(task)
            state = stat.state if stat else ""
            threads.append(Thread(state, _read(task / "syscall"), _read(task / "wchan"), terminals, has_socket))
        return threads


class _Stat(NamedTuple):
    state: str
    group: int
    foreground_group: int  # the process group that has the keyboard of this process's terminal


def _stat(folder: Path) -> _Stat | None:
    """Read a process's or a thread's `stat` file. Return None if it has ended."""
    fields = _read(folder / "stat").rpartition(") ")[2].split()
    return _Stat(fields[0], int(fields[2]), int(fields[5])) if fields else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
