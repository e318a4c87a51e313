"""The sandbox protocol."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Result:
    """How a command in a sandbox ended."""

    exit_code: int
    output: str  # stdout and stderr, cut to the sandbox's limit
    timed_out: bool = False
    truncated: bool = False


@dataclass(frozen=True)
class Needs:
    """What an agent asks of every sandbox, beyond commands and files."""

    processes: bool = False  # whether it calls `spawn` and `relay`
    mounts: Mapping[str, Path] = field(default_factory=dict)  # read-only host files or folders, by their path inside


class Process(Protocol):
    async def wait(self) -> Result: ...

    async def kill(self) -> None: ...


class Sandbox(Protocol):
    """One episode's private machine. It sees none of the host's files or environment variables.

    `run` starts each command in a new shell in `workdir`, with no input. Files persist, and relative paths start there.
    What a command does to the sandbox, even destroying it, comes back as a `Result`. A fault of the sandbox's own
    raises an exception, and fails the episode.

    Two more async methods are called where they exist: `start()` before anything else, and `quiesce()`, which ends
    every process and keeps the files, before a check.
    """

    workdir: str

    async def run(self, command: str, *, timeout: float, env: Mapping[str, str] | None = None) -> Result: ...

    async def write(self, files: Mapping[str, bytes]) -> None:
        """Write files by path, making their folders."""

    async def read(self, path: str) -> bytes:
        """Return a file's content. Raises `FileNotFoundError` if there is no such file."""

    async def spawn(self, command: str, *, env: Mapping[str, str] | None = None) -> Process:
        """Start a command that may run until the sandbox closes."""

    async def relay(self, port: int) -> int:
        """Return a loopback port inside the sandbox that leads to the host's `127.0.0.1:port`."""

    async def close(self) -> None:
        """End every process and remove every file. This is safe to call twice."""
