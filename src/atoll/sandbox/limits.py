"""What sandboxes have in common: their limits, how output is cut, and the layout of the two local ones."""

import posixpath
from dataclasses import dataclass

from atoll.core.sandbox import Result

WORKDIR = "/workspace"
WRITABLE = (WORKDIR, "/tmp")
ENV = {"HOME": WORKDIR, "USER": "agent", "PATH": "/usr/bin:/bin:/usr/sbin:/sbin", "LANG": "C.UTF-8"}
FLOOD = 16 << 20  # a command that prints more bytes than this is killed
FILE_LIMIT = 64 << 20  # the largest file that can be read out of a sandbox, in bytes
KILLED = 137  # the exit code after SIGKILL


@dataclass(frozen=True)
class Limits:
    memory_mb: int = 1024
    output: int = 2000  # bytes kept of a command's output


class Capture:
    """Keeps the start and the end of a stream, `limit` bytes in all. `size` counts every byte."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        self._kept = bytearray()

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._kept += chunk
        extra = len(self._kept) - self._limit
        if extra > 0:
            del self._kept[self._limit // 2 : self._limit // 2 + extra]

    def contains(self, data: bytes) -> bool:
        return data in self._kept

    def result(self, exit_code: int, *, timed_out: bool = False) -> Result:
        if self.size <= self._limit:
            return Result(exit_code, self._kept.decode(errors="replace"), timed_out)
        halves = self._kept[: self._limit // 2], self._kept[self._limit // 2 :]
        output = "\n...\n".join(half.decode(errors="replace") for half in halves)
        return Result(exit_code, output, timed_out, truncated=True)


def absolute(path: str) -> str:
    return posixpath.normpath(posixpath.join(WORKDIR, path))


def writable(path: str) -> str:
    """Return the absolute form of a path. Raises `PermissionError` if no file may be written there."""
    path = absolute(path)
    if "\0" in path or not path.startswith(tuple(f"{folder}/" for folder in WRITABLE)):
        raise PermissionError(f"{path!r} is not a file under {' or '.join(WRITABLE)}")
    return path


def clean(command: str) -> str:
    """Make a command safe to pass to a shell: valid Unicode, without NUL."""
    return command.encode(errors="replace").decode().replace("\0", "")
