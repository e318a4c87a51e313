"""An episode in which the policy attempts a task on a copy of the workspace, and the task's verifier grades it."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from atoll.core.environment import Grade, Observation, Session
from atoll.core.errors import EpisodeFailure
from atoll.core.records import Episode, Message, Task
from atoll.core.sandbox import Sandbox
from atoll.envs.actions import tool
from atoll.envs.fences import fences
from atoll.envs.shell_tasks import turn_limit
from atoll.envs.taskgen.workspace import COMMAND_SECONDS, Workspace, inside_command
from atoll.envs.terminal import BASH, TerminalSession

_SQL_LABELS = ("", "sql", "sqlite", "sqlite3")
_VERBS = "SELECT|INSERT|UPDATE|DELETE|REPLACE|WITH|CREATE|ALTER|DROP|PRAGMA|BEGIN"
# A final answer may start with such a word too. So SQL outside a fence must be in capitals, or end with a semicolon.
_BARE_SQL = re.compile(rf"(?s)\s*(?:(?:{_VERBS})\b.*|(?i:{_VERBS})\b.*;\s*)")
SQL = tool("sql", "Run SQL on the database and return its rows.", query="string")


def how_to_act(workspace: Workspace) -> str:
    """Return the part of the system prompt that describes the workspace and its commands."""
    outline = workspace.contents.outline
    if workspace.contents.is_database:
        return f"You work on a SQLite database with the tables {outline}. To run SQL, write it in a sql fence."
    return f"You work in a folder with the files {outline}. To run a shell command, write it in a bash fence."


class WorkspaceSession(TerminalSession):
    """Runs SQL on a database, and shell commands in a folder."""

    keeps_shell = False  # Only the files that are left matter, and the prompt offers nothing but commands.

    def __init__(self, workspace: Workspace, sandbox: Sandbox, messages: list[Message]) -> None:
        super().__init__(sandbox, messages, command_timeout=COMMAND_SECONDS)
        self.workspace = workspace
        self.tools = (SQL,) if workspace.contents.is_database else (BASH,)

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        functions = [schema["function"] for schema in self.tools]
        parameters = {function["name"]: function["parameters"]["required"] for function in functions}
        if name not in parameters:
            return Observation(f"error: there is no tool named {name!r}, only {' and '.join(parameters)}")
        values: list[Any] = [arguments.get(key) for key in parameters[name]]
        if not all(isinstance(value, str) for value in values):
            return Observation(f"error: {name!r} takes {' and '.join(parameters[name])}, as text")
        return await self._use_tool(name, *values)

    async def act(self, reply: str) -> Observation | None:
        blocks = fences(reply)
        if not self.workspace.contents.is_database:
            return await super().act(reply) if blocks else None
        script = ";\n".join(block.code for block in blocks if block.label in _SQL_LABELS)
        if not script and _BARE_SQL.fullmatch(reply):
            script = reply
        if not script:
            return None
        # In a fence on one line, the label is still part of the code.
        return await self._use_tool("sql", re.sub(r"\Asql\s", "", script))

    async def _use_tool(self, name: str, *values: str) -> Observation:
        command = inside_command("sql", self.workspace.path, *values) if name == "sql" else values[0]
        return await self._run_in_new_shell(command)


class SolverSession(WorkspaceSession):
    def __init__(self, solver: "SolverEnvironment", sandbox: Sandbox, task: Task) -> None:
        messages = task.messages(f"{how_to_act(solver.workspace)} Any other reply is your answer.")
        if isinstance(task.prompt, str):
            # The worked example goes between the system prompt and the task.
            roles = cycle(("user", "assistant"))
            messages[1:1] = [{"role": role, "content": text} for role, text in zip(roles, solver.example, strict=False)]
        super().__init__(solver.workspace, sandbox, messages)
        self.max_turns = turn_limit(task)
        self._verifier = task.data["verifier"]

    async def grade(self, reply: str, episode: Episode) -> Grade:
        score, feedback = await self.workspace.verify(self.sandbox, self._verifier, reply)
        if score is None:
            # If the verifier works on an untouched workspace, the policy broke it, and scores 0.
            control = await self.workspace.verify_untouched(self._verifier)
            if control.score is None:
                raise EpisodeFailure("grader", f"the verifier breaks even with no work done: {feedback}")
        return Grade(score or 0.0, {"feedback": feedback} if feedback else {})


@dataclass(frozen=True)
class SolverEnvironment:
    workspace: Workspace
    example: list[str]  # the recipe's `solver_example`

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        async with self.workspace.open_copy() as sandbox:
            yield SolverSession(self, sandbox, task)
