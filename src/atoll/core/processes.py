"""Start child processes, and leave none behind.

Each `Child` runs in a session and a process group of its own. Ctrl-C therefore reaches only the run, which may still
need its children, and one signal ends a child together with whatever it started.

A run that gets SIGKILL cannot end its children, so each child has a guard. That is a shell which waits on a pipe that
only the run keeps open. The kernel closes the pipe however the run ends, and the shell then kills the child's group.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from atoll.core.threads import in_thread

TAIL_BYTES = 8000  # how much of a child's output is kept
# Its arguments are the process group, the seconds of grace, and the clean-up command if there is one.
_END_GROUP = """
group=$1 grace=$2; shift 2
if [ "$grace" -gt 0 ] && kill -s TERM -- "-$group"; then sleep "$grace"; fi
"$@"
kill -s KILL -- "-$group"
"""


@dataclass(frozen=True)
class Guard:
    """How a child is ended if this process dies first. By default its group gets SIGKILL at once."""

    grace_seconds: int = 0  # with these, the group first gets SIGTERM
    clean_up: Sequence[str] = ()  # a command to run just before SIGKILL


KILL_AT_ONCE = Guard()


class Child:
    """A child process and its group. Its owner ends it with `stop`, `close` or `kill`, even if it has exited."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        guard: Guard | None = KILL_AT_ONCE,
        log: Path | None = None,
        keep_output: bool = False,
        **options: Any,
    ) -> None:
        """Start `command`. `options` are those of `subprocess.Popen`, but by default the child gets no input.

        Its output is appended to the file `log`. Or with `keep_output`, which needs a running event loop, the end of
        its output is kept for `output_tail`.
        """
        self._guard: subprocess.Popen[bytes] | None = None
        self._tail: _OutputTail | None = None
        self._was_killed = False
        options.setdefault("stdin", subprocess.DEVNULL)
        with ExitStack() as stack:
            if log:
                file = stack.enter_context(log.open("ab"))
                options = {"stdout": file, "stderr": file, **options}
            elif keep_output:
                reader, writer = os.pipe()
                stack.callback(os.close, writer)
                self._tail = _OutputTail(reader)  # if the child does not start, it reads the pipe's end and closes
                options = {"stdout": writer, "stderr": writer, **options}
            self.process = subprocess.Popen(command, start_new_session=True, **options)
        if guard:
            try:
                self._guard = _run_at_exit(_END_GROUP, str(self.pid), str(guard.grace_seconds), *guard.clean_up)
            except BaseException:
                self.close()
                raise

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def status(self) -> int | None:
        """The exit status, which is -N after signal N, or None while it runs."""
        return self.process.poll()

    def descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.status is None:
                return psutil.Process(self.pid).children(recursive=True)
        return []

    def output_tail(self, characters: int = 1500) -> str:
        assert self._tail, "it was started without `keep_output`"
        return self._tail.text().strip()[-characters:]

    @asynccontextmanager
    async def streams(self, line_limit: int) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        """Yield asyncio streams for a child whose `stdout` and `stdin` are pipes."""
        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader(line_limit)
        with ExitStack() as stack:
            stdout, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), self.process.stdout)
            stack.callback(stdout.close)
            protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
            stdin, _ = await loop.connect_write_pipe(lambda: protocol, self.process.stdin)
            stack.callback(stdin.close)
            yield reader, asyncio.StreamWriter(stdin, protocol, None, loop)

    async def wait(self, seconds: float | None = None) -> int | None:
        """Wait for the child itself to exit, and return its status, or None if `seconds` pass first."""
        if self.status is None:
            with suppress(subprocess.TimeoutExpired):
                await asyncio.wrap_future(in_thread(self.process.wait, seconds))
        return self.status

    async def terminate(self, grace_seconds: float) -> None:
        """If the child is running, send SIGTERM to its group, and wait up to `grace_seconds` for it to exit."""
        if self.status is None:
            self._signal_group(signal.SIGTERM)
            await self.wait(grace_seconds)

    def kill(self) -> None:
        """Send SIGKILL to the whole group, without waiting for it."""
        if self._was_killed:  # by now, the group's id may belong to other processes
            return
        self._was_killed = True
        self._signal_group(signal.SIGKILL)
        if self._guard:
            with self._guard:
                self._guard.kill()
        if self._tail:
            self._tail.close()

    async def stop(self, grace_seconds: float = 0) -> None:
        """Give the child `grace_seconds` after SIGTERM, then kill its group, even if this call is cancelled."""
        try:
            if grace_seconds:
                await self.terminate(grace_seconds)
        finally:
            self.kill()
            await self.wait()

    def close(self) -> None:
        """Kill the group, close the child's pipes, and block until it has exited."""
        self.kill()
        with suppress(BrokenPipeError), self.process:
            pass

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies
            os.killpg(self.pid, number)


class _OutputTail:
    """Reads a pipe as data arrives, so that its writer never blocks, and keeps the last `TAIL_BYTES`."""

    def __init__(self, fd: int) -> None:
        self._fd: int | None = fd
        self._kept = b""
        self._loop = asyncio.get_running_loop()
        os.set_blocking(fd, False)
        self._loop.add_reader(fd, self._read)

    def text(self) -> str:
        self._read()
        return self._kept.decode(errors="replace")

    def close(self) -> None:
        self._read()
        self._close_pipe()

    def _read(self) -> None:
        if self._fd is None:
            return
        with suppress(BlockingIOError):
            if chunk := os.read(self._fd, 1 << 20):
                self._kept = (self._kept + chunk)[-TAIL_BYTES:]
            else:
                self._close_pipe()

    def _close_pipe(self) -> None:
        if self._fd is not None:
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
            self._fd = None


def _run_at_exit(script: str, *arguments: str) -> subprocess.Popen[bytes]:
    """Start a shell that runs `script` once its input closes, which is at the latest when this process dies."""
    return subprocess.Popen(
        ["/bin/sh", "-c", f"read _; {script}", "sh", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


@asynccontextmanager
async def run_on_exit(*command: str) -> AsyncIterator[None]:
    """Run a command when the block ends, even if that is because this process was killed."""
    shell = _run_at_exit('"$@"', *command)
    try:
        yield
    finally:
        assert shell.stdin
        shell.stdin.close()
        await asyncio.to_thread(shell.wait)


def describe_exit(name: str, status: int, output: str) -> str:
    message = f"{name} was killed by signal {-status}" if status < 0 else f"{name} exited with status {status}"
    return f"{message}:\n{output}" if output else message


def file_tail(path: Path, size: int) -> str:
    """Return the last `size` bytes of a log."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read().decode(errors="replace")


def free_port(host: str) -> int:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        return listener.getsockname()[1]


def search_path() -> str:
    """Return PATH as if atoll's virtual environment were active, so that `python` is the one with its packages."""
    own = [os.path.dirname(sys.executable)] if sys.prefix != sys.base_prefix else []
    return os.pathsep.join([*own, os.environ.get("PATH", os.defpath)])
