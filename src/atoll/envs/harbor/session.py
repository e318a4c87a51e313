"""An episode of a Harbor task, from its container's start to its signed reward."""

import asyncio
import contextlib
import functools
import shlex
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atoll.core import evidence
from atoll.core.credentials import redact
from atoll.core.environment import Grade, Observation
from atoll.core.errors import EpisodeFailure, RunError
from atoll.core.records import Episode, Message, Task
from atoll.core.sandbox import Result
from atoll.envs.actions import tool_names
from atoll.envs.base import Context
from atoll.envs.harbor.config import McpServer
from atoll.envs.harbor.grading import Grading, Rules
from atoll.envs.harbor.reference import References
from atoll.envs.harbor.task import Step, TaskFolder, load_task
from atoll.envs.harbor.trial import Trial, open_trial
from atoll.envs.terminal import SYSTEM_WITH_TERMINAL, SYSTEM_WITHOUT_TERMINAL, TerminalSession, has_terminal
from atoll.sandbox.container import Container
from atoll.sandbox.images import content_hash
from atoll.sandbox.machine import Machine, MachineSpec

if TYPE_CHECKING:
    from atoll.envs.harbor.tools import ServerTool


class HarborEnvironment:
    def __init__(
        self,
        make: Callable[[MachineSpec], Machine],
        where: str,
        rules: Rules,
        context: Context,
        opening: Callable[[Task, str | None], list[Message]],
    ) -> None:
        """`make` creates a sandbox, and `where` names the engine or the provider that it uses.

        `opening` returns a task's first messages, given the default system prompt.
        """
        self.opening = opening
        self.rules = rules
        self.key = context.key
        self.agent_is_inside = context.needs.processes
        self._make = make
        # The solution gets the network that its task allows, even where the agent does not.
        open_reference_trial = functools.partial(open_trial, make, agent_network=True)
        self.references = References(
            open_reference_trial, rules.passes, f"{where} {rules.threshold} {rules.reward_key}"
        )

    def open_trial(self, folder: TaskFolder) -> contextlib.AbstractAsyncContextManager[Trial]:
        return open_trial(self._make, folder, self.rules.agent_network)

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator["HarborSession"]:
        if problem := task.data.get("problem"):
            raise EpisodeFailure("environment", problem)
        await asyncio.to_thread(_require_unchanged, task)
        folder = await asyncio.to_thread(load_task, Path(task.data["path"]), self.rules.variables)
        async with self.open_trial(folder) as trial, contextlib.AsyncExitStack() as stack:
            await trial.begin(folder.steps[0])
            session = HarborSession(self, trial, task)
            if session.mcp_servers and isinstance(trial.machine, Container) and not self.agent_is_inside:
                from atoll.envs.harbor.tools import server_tools

                connection = server_tools(trial.machine, session.mcp_servers, taken=tool_names(session.tools))
                session.add_server_tools(await stack.enter_async_context(connection))
            yield session

    async def aclose(self) -> None:
        await self.references.aclose()


class HarborSession(TerminalSession):
    sandbox: Machine

    def __init__(self, environment: HarborEnvironment, trial: Trial, task: Task) -> None:
        super().__init__(trial.machine, [], command_timeout=environment.rules.command_timeout)
        self.environment = environment
        self.trial = trial
        self.task = task
        self.mcp_servers = trial.task.config.environment.mcp_servers
        references = functools.partial(environment.references.of, trial.task, task.data["hash"])
        self._grading = Grading(trial, environment.rules, references, environment.open_trial)
        self._server_tools: Mapping[str, ServerTool] = {}
        self._set_instruction()

    @property
    def step(self) -> Step:
        return self._grading.step

    def add_server_tools(self, tools: Mapping[str, "ServerTool"]) -> None:
        self._server_tools = tools
        self.calls_only = True
        self.tools = [*self.tools, *(tool.schema for tool in tools.values())]
        self._set_instruction()

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        if name not in self._server_tools:
            return await super().call(name, arguments)
        self._uses_tools = True
        return await self._server_tools[name].call(arguments, self.command_timeout)

    async def solve(self) -> Result:
        """Run the step's reference solution in the agent's place."""
        return await self.trial.solve(self.step)

    async def next_step(self) -> bool:
        """Grade the step that the agent has ended. Return True if there is another, with new `messages`."""
        if not await self._grading.advance():
            return False
        # As in Harbor, each step has a new conversation and a new shell, and what the last one started goes on.
        self._consoles.clear()
        self._set_instruction()
        return True

    async def grade(self, reply: str, episode: Episode) -> Grade:
        # An agent that stopped early is graded on the remaining steps too.
        while await self._grading.advance():
            pass
        await asyncio.to_thread(_require_unchanged, self.task)
        reward, info, result = self._grading.outcome()
        info["evidence"] = evidence.sign(
            episode,
            self.environment.key,
            reward=reward,
            exit_code=None if result.timed_out else result.exit_code,
            output=redact(result.output),  # Secrets are hidden now, since signed text cannot be changed later.
            task_hash=self.task.data["hash"],
        )
        return Grade(reward, info)

    def _set_instruction(self) -> None:
        """Set the opening messages and the time limit for the current step."""
        system = SYSTEM_WITH_TERMINAL if has_terminal(self.sandbox) else SYSTEM_WITHOUT_TERMINAL
        prompt = self.step.instruction
        if self.mcp_servers and not self._server_tools:
            servers = [_describe(server) for server in self.mcp_servers]
            prompt = "\n".join([prompt, "The task has these MCP servers:", *servers])
        # An agent inside the sandbox has its own way to run commands, which our system prompt would contradict.
        default_system = None if self.environment.agent_is_inside else system
        self.messages = self.environment.opening(replace(self.task, prompt=prompt), default_system)
        self.timeout = self.step.agent.timeout_sec


def _describe(server: McpServer) -> str:
    where = shlex.join([server.command or "", *server.args]) if server.transport == "stdio" else server.url
    return f"- {server.name} ({server.transport}): {where}"


def _require_unchanged(task: Task) -> None:
    """Stop the run if the task's folder has changed. Evidence names it by its first hash, and rewards must compare."""
    path = Path(task.data["path"])
    stamps = []
    for file in sorted(path.rglob("*")):
        status = file.lstat()
        stamps.append((file, status.st_size, status.st_ctime_ns))
    if _cached_hash(path, hash(tuple(stamps))) != task.data["hash"]:
        raise RunError(f"{path} was changed during the run: undo that to resume")


@functools.lru_cache(maxsize=4096)
def _cached_hash(path: Path, stamp: int) -> str:
    """`stamp` is only part of the cache's key, so that a folder is read again when its sizes or times change."""
    return content_hash(path)
