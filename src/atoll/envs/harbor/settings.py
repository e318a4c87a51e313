"""The `[[envs]]` table of kind "harbor". The container code is imported only when it is used."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from atoll.core import credentials, extras
from atoll.core.errors import RunError, UserError
from atoll.core.records import Check, Message, Split, Task
from atoll.core.settings import Free, Input, Location, Unscored, Variable
from atoll.core.threads import run_async
from atoll.envs.base import Context
from atoll.envs.harbor.sets import TaskFilter, read_set
from atoll.envs.prompted import PromptedSettings
from atoll.store.download import local

if TYPE_CHECKING:
    from atoll.envs.harbor.session import HarborEnvironment
    from atoll.sandbox.hosted import Provider

MAX_SHOWN = 3  # A message lists the problems of at most this many tasks.


class HarborSettings(PromptedSettings):
    path_column: ClassVar[str | None] = "path"
    limits_its_time: ClassVar[bool] = True
    signed: ClassVar[bool] = True
    has_steps: ClassVar[bool] = True
    idle_tasks: ClassVar[int] = 0  # Each would need its image built. `atoll data check` tries them instead.

    kind: Literal["harbor"] = "harbor"
    """Tasks in Harbor's format, each in its own container."""
    tasks: Unscored[Input[Location | None]] = None
    """The training tasks: a task folder, or a folder with tasks anywhere under it."""
    eval_tasks: Free[Unscored[Input[Location | None]]] = None
    """The held-out tasks: a task folder, or a folder of them. Without them there is no evaluation."""
    filter: Unscored[TaskFilter | None] = None
    """Which of `tasks` to train on. By default all."""
    eval_filter: Free[Unscored[TaskFilter | None]] = None
    """Which of `eval_tasks` to evaluate on. By default all."""
    secrets: Free[list[Variable] | None] = None
    """Names of environment variables that a task may read as `${NAME}`. Their values are hidden in what is stored."""
    system: str | None = None
    """The system prompt. By default it explains the terminal, unless the agent runs in the sandbox. Empty for none."""
    reward_key: str | None = None
    """The key of `reward.json` that is the reward. By default `reward`, or else the mean of its keys."""
    engine: str | None = None
    """An engine's `unix://` or `tcp://` address, or "podman" or "dockerd" to start one. By default, a running one."""
    provider: str | None = None
    """One of Harbor's sandbox providers, such as "daytona" or "modal", in place of an engine."""
    agent_network: bool | None = None
    """Whether the agent gets the network that its task allows. By default it does, unless it runs in the sandbox."""
    command_timeout: float = Field(default=300, gt=0)
    """Seconds that the agent waits for a command or a tool. In a terminal, the command then goes on running."""
    train_on_canary: bool | None = None
    """Train even on a benchmark's tasks, whose canary line asks never to be trained on. The report will say so."""

    _left_out: list[str] = PrivateAttr(default_factory=list)  # why, for each training task that `read` left out

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.engine is not None and self.provider is not None:
            raise ValueError("`engine` has no effect with `provider`")
        if self.engine not in (None, "podman", "dockerd") and not str(self.engine).startswith(("unix://", "tcp://")):
            raise ValueError('`engine` must be "podman", "dockerd", or an address that starts with unix:// or tcp://')
        if self.columns is not None:
            raise ValueError("`columns` has no effect on task folders")
        for key, needed in (("train_on_canary", "tasks"), ("filter", "tasks"), ("eval_filter", "eval_tasks")):
            if getattr(self, key) is not None and getattr(self, needed) is None:
                raise ValueError(f"`{key}` has no effect without `{needed}`")
        return self

    @property
    def extras(self) -> list[str]:
        return ["harbor"] if self.provider else ["mcp"]  # A task in a container may have MCP servers.

    def read(self, source: str, split: Split) -> list[Task]:
        """A task that cannot be used is left out of training. In an evaluation it stays, and counts as unsolved."""
        task_filter = self.filter if split == "train" else self.eval_filter
        try:
            tasks = read_set(local(source), task_filter, self._secret_values())
        except OSError as error:
            raise UserError(f"{error.filename}: {error.strerror}") from error
        problems = [self.problem(task, split) for task in tasks]
        if all(problems):
            others = f" (and none of the other {len(tasks) - 1:,} tasks can be used)" if len(tasks) > 1 else ""
            raise UserError(f"{problems[0]}{others}")
        if split != "train":
            return tasks
        self._left_out = [problem for problem in problems if problem]
        return [task for task, problem in zip(tasks, problems, strict=True) if not problem]

    def problem(self, task: Task, split: Split) -> str | None:
        """Return why the task cannot be used in this split, or None if it can."""
        if task.data.get("canary") == "benchmark" and split == "train" and not self.train_on_canary:
            return (
                f"{task.data['path']}: its canary line asks that it never be trained on, and it is either one of"
                " Terminal-Bench's tasks or has another line than that benchmark's template. Give it as"
                " `eval_tasks`, or set `train_on_canary = true`, which the report will state"
            )
        return task.data.get("problem")

    def _secret_values(self) -> dict[str, str]:
        for name in self.variables:
            if name not in os.environ:
                raise UserError(f"secrets names {name}, which is not in the environment")
        credentials.learn_variables(self.variables)
        return {name: os.environ[name] for name in self.variables}

    def content(self, task: Task) -> str:
        return str(task.data["hash"])

    @property
    def keys_in_content(self) -> tuple[str, ...]:
        return ()  # a task's content is its folder alone

    def _opening(self, task: Task, default_system: str | None) -> list[Message]:
        system = default_system if self.system is None else self.system
        return self.model_copy(update={"system": system}).opening(task)

    def grader_of(self, task: Task) -> str:
        return "the task's tests"

    def findings(self, train: list[Task]) -> list[str]:
        notes = []
        if self._left_out:
            share = f"{len(self._left_out):,} of {len(train) + len(self._left_out):,}"
            notes.append(f"{share} tasks were left out of training: {_summarise(self._left_out)}.")
        if marked := [task.id for task in train if task.data["canary"] == "benchmark"]:
            notes.append(
                f"The training tasks include {len(marked)} whose canary line asks never to be trained on (such as"
                f" {marked[0]}). This model's scores on their benchmark are contaminated."
            )
        return notes

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        from atoll.envs.harbor.doctor import examine
        from atoll.envs.harbor.task import load_task

        checks = self._set_checks(tasks)
        paths = dict.fromkeys(task.data["path"] for task in tasks if "path" in task.data)
        try:
            if self.provider is not None:
                self._provider(context)
                detail = f"{self.provider}, through Harbor; its quotas are not checked"
                return [*checks, Check("provider", True, detail)]
            folders = [load_task(Path(path), self._secret_values()) for path in paths]
            if not context.needs.processes and any(folder.config.environment.mcp_servers for folder in folders):
                extras.require("mcp", "mcp", "a task with MCP servers")
            specs = [folder.machine_spec(agent_network=True) for folder in folders]
            return checks + run_async(examine(self.engine, context, specs))
        except UserError as error:
            return [Check("container engine" if self.provider is None else "provider", False, str(error))]

    def _set_checks(self, tasks: list[Task]) -> list[Check]:
        """Return remarks on the task sets. None of them stops a run."""
        remarks = []
        if self._left_out:
            remarks.append(f"{len(self._left_out):,} are left out of training: {_summarise(self._left_out)}")
        if broken := [task.data["problem"] for task in tasks if "problem" in task.data]:
            remarks.append(
                f"{len(broken):,} that are held out cannot be read, and will count as unsolved: {_summarise(broken)}"
            )
        if copied := sum(task.data.get("canary") == "copied" for task in tasks):
            remarks.append(f"{copied:,} carry Terminal-Bench's canary line, but are none of its tasks")
        return [Check("task folders", True, remark) for remark in remarks]

    @contextlib.asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator["HarborEnvironment"]:
        from atoll.envs.harbor.grading import Rules
        from atoll.envs.harbor.session import HarborEnvironment
        from atoll.sandbox.container import Container
        from atoll.sandbox.engine import connect
        from atoll.sandbox.hosted import HostedMachine
        from atoll.sandbox.images import Images

        # An agent inside the sandbox has the gateway as its only address.
        network = not context.needs.processes if self.agent_network is None else self.agent_network
        rules = Rules(self.command_timeout, network, self.threshold, self.reward_key, self._secret_values())
        if self.provider is None:
            async with connect(self.engine) as engine, contextlib.aclosing(Images(engine)) as images:
                make = partial(Container, images, mounts=context.needs.mounts)
                where = " ".join(str(engine.info.get(key)) for key in ("Name", "ServerVersion", "Driver"))
                environment = HarborEnvironment(make, where, rules, context, self._opening)
                async with contextlib.aclosing(environment):
                    yield environment
            return
        provider = self._provider(context)
        try:
            hosted = HarborEnvironment(partial(HostedMachine, provider), self.provider, rules, context, self._opening)
            async with contextlib.aclosing(hosted):
                yield hosted
        finally:
            await asyncio.gather(*(sandbox.close() for sandbox in list(provider.live)))
            if provider.live:
                raise RunError(f"{self.provider} would not stop {', '.join(box.name for box in provider.live)}")

    def _provider(self, context: Context) -> "Provider":
        from atoll.sandbox.hosted import Provider

        if context.needs.processes or context.needs.mounts:
            raise UserError("an agent inside the sandbox cannot reach the gateway from a `provider`: use an `engine`")
        return Provider(self.provider or "")


def _summarise(problems: list[str]) -> str:
    summary = "; ".join(problems[:MAX_SHOWN])
    if len(problems) > MAX_SHOWN:
        summary += f"; and {len(problems) - MAX_SHOWN:,} more, which `atoll data check --read-only` lists"
    return summary
