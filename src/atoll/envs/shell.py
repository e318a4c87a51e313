"""Tasks that are done in a shell, such as:

    {"prompt": "Delete a.txt.", "files": {"a.txt": "hello"}, "check": "[ ! -e a.txt ]"}

Each episode gets a sandbox that starts with the task's `files`. The agent runs commands there, which `TerminalSession`
handles. Then the `check` script runs in the same sandbox, and the reward is 1 if it exits with 0.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from atoll.core.environment import Environment, Grade, Session
from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.explanation import compared
from atoll.core.load import CORES
from atoll.core.records import Check, Episode, Task
from atoll.core.sandbox import Sandbox
from atoll.core.settings import REFERENCE, Reference
from atoll.envs.base import Context
from atoll.envs.prompted import PromptedSettings
from atoll.envs.shell_check import run_check
from atoll.envs.shell_tasks import require_check, starting_files, turn_limit
from atoll.envs.terminal import TerminalSession
from atoll.sandbox.limits import Limits
from atoll.sandbox.local import CHOICES, Sandboxes, choose, with_sandbox

SYSTEM = "You work in a Linux shell. Reply with a command to run it. Reply exit when the task is done."


class ShellSettings(PromptedSettings):
    limits_its_time: ClassVar[bool] = True
    only_prompt: ClassVar[bool] = True

    kind: Literal["shell"] = "shell"
    """Tasks done by typing shell commands, and graded by a script."""
    sandbox: Reference = "auto"
    """Where commands run: `bubblewrap`, `virtual`, or your own class. `auto` is bubblewrap where it works."""
    system: str = SYSTEM
    """The system prompt, for tasks whose prompt is a string. Empty for none."""
    command_timeout: float = Field(default=10.0, gt=0, le=86_400)
    """Seconds that the agent waits for a command, and that the check may take. Waiting for a core does not count."""
    memory_mb: int = Field(default=1024, ge=64, le=1 << 20)
    """Megabytes of memory for an episode's processes. Each writable folder holds a quarter as much."""
    output_limit: int = Field(default=2000, ge=16, le=1 << 20)
    """The most bytes of a command's output that the agent is shown. A longer output keeps its start and its end."""

    @field_validator("sandbox")
    @classmethod
    def _check_sandbox_name(cls, sandbox: str) -> str:
        if sandbox not in CHOICES and not REFERENCE.fullmatch(sandbox):
            raise ValueError(f"it should be {', '.join(CHOICES)}, or your own class as file.py:Name")
        return sandbox

    @model_validator(mode="after")
    def _refuse_limits_for_custom_sandbox(self) -> Self:
        for key in ("memory_mb", "output_limit"):
            if self.sandbox not in CHOICES and getattr(self, key) != ShellSettings.model_fields[key].default:
                raise ValueError(f"{key} has no effect with your own sandbox")
        return self

    def check_task(self, task: Task) -> None:
        if not self.judge_only:
            require_check(task)
        elif task.data.get("check"):
            raise ValueError("`check` has no effect, since the judge gives the whole reward: set judge.only = false")
        starting_files(task)
        turn_limit(task)

    def grader_of(self, task: Task) -> str:
        return "the task's check"

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        from atoll.envs.lint import broken_check  # It loads a shell parser, which only this method needs.

        try:
            kind, description = choose(self.sandbox, context.needs)
            with_checks = [] if self.judge_only else tasks
            problem = with_sandbox(kind, lambda sandbox: broken_check(sandbox, with_checks))
        except (UserError, EpisodeFailure) as error:
            return [Check("sandbox", False, str(error))]
        checks = [Check("sandbox", True, description)]
        if problem:
            checks.append(Check("checks", False, f"{problem} ({kind})"))
        return checks

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        settings = self
        if context.needs.processes and self.system == SYSTEM:
            # An agent inside the sandbox has its own way to run commands, which the default prompt would contradict.
            settings = self.model_copy(update={"system": ""})
        kind, _ = choose(self.sandbox, context.needs)
        async with Sandboxes(kind, Limits(self.memory_mb, self.output_limit), context.needs) as sandboxes:
            yield ShellEnvironment(settings, sandboxes)


@dataclass(frozen=True)
class ShellEnvironment:
    settings: ShellSettings
    sandboxes: Sandboxes
    cores: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(CORES))  # shared by all the checks

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        async with self.sandboxes.open() as sandbox:
            await sandbox.write(starting_files(task))
            yield ShellSession(sandbox, task, self.settings, self.cores)


class ShellSession(TerminalSession):
    def __init__(self, sandbox: Sandbox, task: Task, settings: ShellSettings, cores: asyncio.Semaphore) -> None:
        super().__init__(sandbox, settings.opening(task), command_timeout=settings.command_timeout)
        self.max_turns = turn_limit(task)
        self._task = task
        self._cores = cores

    async def grade(self, reply: str, episode: Episode) -> Grade:
        result = await run_check(self.sandbox, self._task, self.command_timeout, self._cores)
        passed = result.exit_code == 0
        info: dict[str, Any] = {"exit_code": result.exit_code, "output": result.output, "timed_out": result.timed_out}
        if not passed:
            info["feedback"] = result.output.strip()
        found = f"no end within {self.command_timeout:g} s" if result.timed_out else f"exit code {result.exit_code}"
        info |= compared("exit code 0", found)
        return Grade(float(passed), {key: value for key, value in info.items() if value})
