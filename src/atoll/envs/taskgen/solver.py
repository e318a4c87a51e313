"""An episode that works on a copy of the workspace, and is graded by a task's verifier."""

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
from atoll.envs.shell import turn_limit
from atoll.envs.taskgen.workspace import COMMAND_SECONDS, Workspace, inside
from atoll.envs.terminal import BASH, TerminalSession, fences

ROLES = ("user", "assistant")
_VERBS = "SELECT|INSERT|UPDATE|DELETE|REPLACE|WITH|CREATE|ALTER|DROP|PRAGMA|BEGIN"
# An answer may start with such a word too, but then is not in capitals and has no semicolon at its end.
_BARE_SQL = re.compile(rf"(?s)\s*(?:(?:{_VERBS})\b.*|(?i:{_VERBS})\b.*;\s*)")
SQL = tool("sql", "Run SQL on the database and return its rows.", query="string")


def how_to_act(workspace: Workspace) -> str:
    outline = workspace.contents.outline
    if workspace.contents.is_database:
        return f"You work on a SQLite database with the tables {outline}. To run SQL, write it in a sql fence."
    return f"You work in a folder with the files {outline}. To run a shell command, write it in a bash fence."


class Working(TerminalSession):
    """Runs SQL on a database, and shell commands in a folder."""

    keeps_shell = False  # a task is about the files that are left, and its prompt offers nothing but commands

    def __init__(self, workspace: Workspace, sandbox: Sandbox, messages: list[Message]) -> None:
        super().__init__(sandbox, messages, command_timeout=COMMAND_SECONDS)
        self.workspace, self._sql = workspace, workspace.contents.is_database
        self.tools = (SQL if self._sql else BASH,)

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        known = {each["function"]["name"]: each["function"]["parameters"]["required"] for each in self.tools}
        if name not in known:
            return Observation(f"error: there is no tool named {name!r}, only {' and '.join(known)}")
        values = [arguments.get(key) for key in known[name]]
        if not all(isinstance(value, str) for value in values):
            return Observation(f"error: {name!r} takes {' and '.join(known[name])}, as text")
        return await self._use(name, *map(str, values))

    async def act(self, reply: str) -> Observation | None:
        if not self._sql:
            return await super().act(reply) if fences(reply) else None
        script = ";\n".join(code for label, code in fences(reply) if label in ("", "sql", "sqlite", "sqlite3"))
        script = script or (reply if _BARE_SQL.fullmatch(reply) else "")
        # A fence on one line keeps its label.
        return await self._use("sql", re.sub(r"\Asql\s", "", script)) if script else None

    async def _use(self, name: str, *values: str) -> Observation:
        return await self._run(inside("sql", self.workspace.path, *values) if name == "sql" else values[0])


class Solving(Working):
    def __init__(self, solver: "Solver", sandbox: Sandbox, task: Task) -> None:
        messages = task.messages(f"{how_to_act(solver.workspace)} Any other reply is your answer.")
        if isinstance(task.prompt, str):
            messages[1:1] = [{"role": role, "content": text} for role, text in zip(cycle(ROLES), solver.example)]
        super().__init__(solver.workspace, sandbox, messages)
        self.max_turns, self._verifier = turn_limit(task), task.data["verifier"]

    async def grade(self, reply: str, episode: Episode) -> Grade:
        score, feedback = await self.workspace.verify(self.sandbox, self._verifier, reply)
        if score is None and (await self.workspace.untouched(self._verifier)).score is None:
            raise EpisodeFailure("grader", f"the verifier breaks even with no work done: {feedback}")
        return Grade(score or 0.0, {"feedback": feedback} if feedback else {})


@dataclass(frozen=True)
class Solver:
    workspace: Workspace
    example: list[str]

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        async with self.workspace.copy() as sandbox:
            yield Solving(self, sandbox, task)
