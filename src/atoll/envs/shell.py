"""Tasks done in a shell: `files` are laid out, the agent types commands, and `check` decides."""

import asyncio
import posixpath
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from atoll.core.environment import Environment, Grade, Session
from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.load import CORES
from atoll.core.records import Check, Episode, Task
from atoll.core.sandbox import Result, Sandbox
from atoll.core.settings import REFERENCE, Reference
from atoll.envs.base import Context, EnvSettings
from atoll.envs.check_imports import protect_imports
from atoll.envs.terminal import TerminalSession
from atoll.sandbox.bubblewrap import BubblewrapSandbox
from atoll.sandbox.limits import Limits
from atoll.sandbox.local import CHOICES, Sandboxes, choose, with_sandbox

SYSTEM = "You work in a Linux shell. Reply with a command to run it. Reply exit when the task is done."
MAX_FILES = 1000
MAX_FILE_BYTES = 8_000_000  # of one task's files together


class ShellSettings(EnvSettings):
    limits_its_time: ClassVar[bool] = True
    only_prompt: ClassVar[bool] = True

    kind: Literal["shell"] = "shell"
    """Tasks done by typing shell commands, and graded by a script."""
    sandbox: Reference = "auto"
    """Where commands run: `bubblewrap`, `virtual`, or your own class. `auto` is bubblewrap where it works."""
    system: str = SYSTEM
    """The system prompt, for tasks whose prompt is a string. Empty for none."""
    command_timeout: float = Field(default=10.0, gt=0, le=86_400)
    """Seconds for which a command is waited for, and that the check may take. Waiting for a core does not count."""
    memory_mb: int = Field(default=1024, ge=64, le=1 << 20)
    """Megabytes of memory for an episode's processes. Each writable folder holds a quarter as much."""
    output_limit: int = Field(default=2000, ge=16, le=1 << 20)
    """Bytes of a command's output that the agent is shown: its start and its end."""

    @field_validator("sandbox")
    @classmethod
    def _known(cls, sandbox: str) -> str:
        if sandbox not in CHOICES and not REFERENCE.fullmatch(sandbox):
            raise ValueError(f"it should be {', '.join(CHOICES)}, or your own class as file.py:Name")
        return sandbox

    @model_validator(mode="after")
    def _own_sandbox_has_own_limits(self) -> Self:
        for key in ("memory_mb", "output_limit"):
            if self.sandbox not in CHOICES and getattr(self, key) != ShellSettings.model_fields[key].default:
                raise ValueError(f"{key} has no effect with your own sandbox")
        return self

    def check_task(self, task: Task) -> None:
        check = task.data.get("check")
        if not isinstance(check, str) or not check.strip():
            raise ValueError("a shell task needs `check`, the text of a script that exits 0 on success")
        if "\0" in check:
            raise ValueError("`check` holds a NUL character")
        _files(task)
        turn_limit(task)

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        from atoll.envs.lint import broken_check

        try:
            kind, why = choose(self.sandbox, context.needs)
            problem = with_sandbox(kind, lambda sandbox: broken_check(sandbox, tasks))
        except (UserError, EpisodeFailure) as error:
            return [Check("sandbox", False, str(error))]
        return [Check("sandbox", True, why), *([Check("checks", False, f"{problem} ({kind})")] if problem else [])]

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        kind, _ = choose(self.sandbox, context.needs)
        async with Sandboxes(kind, Limits(self.memory_mb, self.output_limit), context.needs) as sandboxes:
            # An agent that runs inside the sandbox has its own way to run commands, which the default would contradict.
            unfit = context.needs.processes and self.system == SYSTEM
            yield ShellEnvironment(self.model_copy(update={"system": ""}) if unfit else self, sandboxes)


@dataclass(frozen=True)
class ShellEnvironment:
    settings: ShellSettings
    sandboxes: Sandboxes
    cores: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(CORES))

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        async with self.sandboxes.open() as sandbox:
            await sandbox.write(_files(task))
            yield ShellSession(sandbox, task, self.settings, self.cores)


class ShellSession(TerminalSession):
    def __init__(self, sandbox: Sandbox, task: Task, settings: ShellSettings, cores: asyncio.Semaphore) -> None:
        super().__init__(sandbox, task.messages(settings.system), command_timeout=settings.command_timeout)
        self.max_turns, self._task, self._cores = turn_limit(task), task, cores
        self._check = task.data["check"].replace("\r\n", "\n")

    async def grade(self, reply: str, episode: Episode) -> Grade:
        # The check never touches the disk, and neither the agent's processes nor its dotfiles are there to meet it.
        if hasattr(self.sandbox, "quiesce"):
            await self.sandbox.quiesce()
        result = await self._run_check()
        info: dict[str, Any] = {"exit_code": result.exit_code, "output": result.output, "timed_out": result.timed_out}
        info["feedback"] = result.exit_code != 0 and result.output.strip()
        return Grade(float(result.exit_code == 0), {key: value for key, value in info.items() if value})

    async def _run_check(self) -> Result:
        """Checks that compute take turns at the cores, since one may have a limit of its own on the wall clock."""
        env = {"HOME": "/nonexistent"} | await protect_imports(self.sandbox, self._task)
        check = partial(self.sandbox.run, self._check, timeout=self.command_timeout, env=env)
        if not isinstance(self.sandbox, BubblewrapSandbox):
            return await check()
        async with AsyncExitStack() as turn:
            await turn.enter_async_context(self._cores)
            watching = asyncio.create_task(_end_when_idle(turn, self.sandbox))
            try:
                return await check()
            finally:
                watching.cancel()


async def _end_when_idle(turn: AsyncExitStack, sandbox: BubblewrapSandbox) -> None:
    """A check that sleeps needs no core."""
    await asyncio.sleep(0.2)
    while (await sandbox.load()).runnable:
        await asyncio.sleep(0.2)
    await turn.aclose()


def _files(task: Task) -> dict[str, bytes]:
    given = task.data.get("files") or {}
    if not isinstance(given, dict):
        raise ValueError('`files` must map paths to text, such as {"notes.txt": "hello"}')
    files: dict[str, bytes] = {}
    for name, text in given.items():
        path = PurePosixPath(posixpath.normpath(name))
        if (
            path.is_absolute()
            or not path.parts
            or path.parts[0] == ".."
            or name.endswith("/")
            or not name.isprintable()
        ):
            raise ValueError(f"`files` has {name!r}, which is not the path of a file inside the working folder")
        if len(name) > 1000 or any(len(part.encode()) > 255 for part in path.parts):
            raise ValueError(f"`files` has a path that is too long: {name[:40]!r}...")
        if not isinstance(text, str):
            raise ValueError(f"`files` must map paths to text, but {name!r} has {type(text).__name__}")
        if str(path) in files:
            raise ValueError(f"`files` names {str(path)!r} twice")
        files[str(path)] = text.encode()
    if len(files) > MAX_FILES or sum(map(len, files.values())) > MAX_FILE_BYTES:
        raise ValueError(f"`files` is over the limit of {MAX_FILES} files and {MAX_FILE_BYTES // 10**6} MB")
    if both := files.keys() & {str(folder) for name in files for folder in PurePosixPath(name).parents}:
        raise ValueError(f"`files` has {min(both)!r} as both a file and a folder")
    return files


def turn_limit(task: Task) -> int | None:
    value = task.data.get("max_turns")
    if value is None or value == "":
        return None
    whole = str(value).strip().removesuffix(".0")  # tables give text, and data frames floats
    if not whole.isdecimal() or int(whole) < 1:
        raise ValueError(f"`max_turns` must be a whole number of at least 1, not {value!r}")
    return int(whole)
