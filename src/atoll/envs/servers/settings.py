"""The `[[envs]]` tables of tool servers."""

import os
import re
import shutil
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from atoll.core import extras
from atoll.core.environment import Environment
from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.processes import search_path
from atoll.core.records import Check, Episode, Task
from atoll.core.settings import Free, LocalPath, NotCopied, ProgramFiles, Unscored, Variable, refuse_credentials
from atoll.core.threads import run_async
from atoll.envs.base import Context, EnvSettings, Surroundings
from atoll.tasks.columns import find
from atoll.tasks.formats import json_cell

if TYPE_CHECKING:
    from atoll.envs.servers.provision import Connect

PORT = "{port}"


class ServerSettings(EnvSettings):
    limits_its_time: ClassVar[bool] = True
    library: ClassVar[str]
    idle_tasks: ClassVar[int] = 2

    command: list[str] | None = Field(default=None, min_length=1)
    """The program that atoll starts, and its arguments. `{port}` stands for the port on which it must listen."""
    folder: Free[Unscored[NotCopied[LocalPath | None]]] = None
    """Where `command` starts. By default, the recipe's folder."""
    secrets: Free[Unscored[list[Variable] | None]] = None
    """Names of environment variables to give `command`, which sees few others. Their values are never stored."""
    url: Free[str | None] = None
    """The address of a server that is already running, in place of `command`."""
    key_variable: Free[Unscored[Variable | None]] = None
    """The name of the environment variable that holds the key for `url`."""
    sessions: Free[Unscored[int | None]] = Field(default=None, ge=1)
    """Episodes on the server at once. By default, as many as OpenEnv accepts; for MCP, 8 over stdio and 1 over HTTP."""
    verifier: str | None = None
    """The tool that scores an episode when it ends. The policy cannot see or call it."""
    hide: list[str] | None = None
    """Other tools that the policy cannot see or call."""
    system: str | None = None
    """The system prompt, for tasks whose prompt is a string."""
    start_timeout: Free[Unscored[float]] = Field(default=120.0, gt=0, le=86_400)
    """Seconds that one try at starting the server and setting up an episode may take."""
    call_timeout: Free[float] = Field(default=60.0, gt=0, le=86_400)
    """Seconds that the server may take over one call."""
    output_limit: int = Field(default=8000, ge=16, le=1 << 20)
    """Bytes of an observation's text that the agent is shown: its start and its end."""

    @model_validator(mode="before")
    @classmethod
    def _default_folder(cls, table: Any) -> Any:
        return {"folder": ".", **table} if isinstance(table, dict) and table.get("command") else table

    @field_validator("url")
    @classmethod
    def _http(cls, url: str | None) -> str | None:
        parts = urlsplit(refuse_credentials(url or ""))
        if url is not None and (parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0):
            raise ValueError("it should start with http:// or https://, and name a host")
        return url

    @model_validator(mode="after")
    def _one_way_to_the_server(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("set either `command`, to start a server, or `url`, to use one that is running")
        for key, needed in (("folder", "command"), ("secrets", "command"), ("key_variable", "url")):
            if getattr(self, key) and not getattr(self, needed):
                raise ValueError(f"{key} has no effect without {needed}")
        if self.key_variable and not self.local and urlsplit(self.url or "").scheme == "http":
            raise ValueError("the key would cross the network in the clear: use an https:// URL")
        return self

    @property
    def local(self) -> bool:
        return not self.url or urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")

    @property
    def listens(self) -> bool:
        return any(PORT in word for word in self.command or ())

    @property
    def program(self) -> ProgramFiles | None:
        if not (self.command and self.folder):
            return None
        paths = [os.path.abspath(f"{self.folder}/{word}") for word in self.command if not os.path.isabs(word)]
        return ProgramFiles(self.folder, [path for path in paths if os.path.isfile(path)])

    @property
    def hidden(self) -> set[str]:
        return {*filter(None, [self.verifier]), *(self.hide or ())}

    @property
    def extras(self) -> list[str]:
        return [self.kind]

    def check_recipe(self, surroundings: Surroundings) -> None:
        if surroundings.repeatable:
            raise ValueError("repeatable cannot hold with a tool server, where episodes wait their turn for a session")

    def headers(self) -> dict[str, str]:
        if not self.key_variable:
            return {}
        if not re.fullmatch(r"[!-~]+", key := os.environ.get(self.key_variable, "").strip()):
            raise UserError("key_variable names a variable that is not set, or that holds more than a key")
        return {"Authorization": f"Bearer {key}"}

    def redacted(self, text: str) -> str:
        for name in self.variables:
            # A short value is a placeholder, such as "x" or "1", which any observation may hold by chance.
            if len(value := os.environ.get(name, "").strip()) >= 8:
                text = text.replace(value, f"${name}")
        return text

    def verifier_of(self, task: Task) -> Any:
        return find(task.data, "verifier") or self.verifier

    def check_task(self, task: Task) -> None:
        arguments(task, "reset")
        verifier = self.verifier_of(task)
        # Else the policy could call it in the episodes of other tasks.
        if verifier and (not isinstance(verifier, str) or verifier not in self.hidden):
            raise ValueError(f"the row's `verifier`, {verifier!r:.60}, must be listed under `hide` in the recipe")
        if arguments(task, "verify") and not verifier:
            raise ValueError("`verify` has no effect without a `verifier`")

    def check(self) -> None:
        """What can be known without the server. Raises `UserError`."""
        extras.require(self.library, self.kind, f'kind = "{self.kind}"')
        self.headers()
        if unset := [name for name in self.secrets or () if name not in os.environ]:
            raise UserError(f"secrets names {unset[0]}, which is not in the environment")
        if self.command and self.folder:
            program = os.path.join(self.folder, self.command[0]) if "/" in self.command[0] else self.command[0]
            if not os.path.isdir(self.folder) or not shutil.which(program, path=search_path()):
                raise UserError(f"{self.command[0]!r} is not a program that can be run from {self.folder}")

    def _line(self, ok: bool, detail: str) -> Check:
        return Check(f"{self.name or self.kind} server", ok, detail)

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        try:
            self.check()
        except UserError as error:
            return [self._line(False, str(error))]
        return []

    def trial(self, tasks: list[Task]) -> list[Check]:
        async def idle_episode() -> Check:
            try:
                async with self.start(Context(1)) as environment, environment.open(tasks[0]) as session:
                    grade: Any = await session.grade("", Episode("doctor", tasks[0].id, "doctor"))
            except EpisodeFailure as failure:
                return self._line(False, failure.detail)
            names = ", ".join(tool["function"]["name"] for tool in session.tools) or "no tools"
            told = f"offers {names:.300}; an idle agent scores {grade.reward:g} on task {tasks[0].id}"
            return self._line(grade.reward < self.threshold, told)

        return [run_async(idle_episode())] if tasks and not self.doctor(Context(1), tasks) else []

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        from atoll.envs.servers.provision import ServerEnvironment

        self.check()
        connect, room = self.protocol()
        environment = ServerEnvironment(self, connect, self.sessions or room or context.concurrency)
        try:
            yield environment
        finally:
            await environment.close()

    @abstractmethod
    def protocol(self) -> tuple["Connect", int | None]:
        """What opens a session, and the default of `sessions`."""


class OpenEnvSettings(ServerSettings):
    library: ClassVar[str] = "websockets"

    kind: Literal["openenv"] = "openenv"
    """An OpenEnv server."""
    reward: Literal["sum", "last"] = "sum"
    """Without a `verifier`, the episode's reward is the sum of its steps' rewards, or the last that was given."""

    @model_validator(mode="after")
    def _every_key_counts(self) -> Self:
        if self.command and not self.listens:
            raise ValueError(f'`command` must tell the server its port, as in "--port", "{PORT}"')
        if self.verifier and self.reward != "sum":
            raise ValueError("reward has no effect with a verifier")
        return self

    def protocol(self) -> tuple["Connect", int | None]:
        from atoll.envs.servers.openenv import connect

        return connect, None


class McpSettings(ServerSettings):
    library: ClassVar[str] = "mcp"

    kind: Literal["mcp"] = "mcp"
    """An MCP server: over stdio, one process for each episode, or with `url` or `{port}`, over streamable HTTP."""
    reset: str | None = None
    """The tool that sets up an episode. The policy cannot see or call it."""

    @property
    def hidden(self) -> set[str]:
        return super().hidden | {*filter(None, [self.reset])}

    def check_recipe(self, surroundings: Surroundings) -> None:
        # Each table, rollout worker and island counts its own sessions, and by default the server gets one in all.
        tables = sum(isinstance(env, McpSettings) and env.url == self.url for env in surroundings.envs)
        if self.url and not self.sessions and tables * surroundings.copies > 1:
            raise ValueError(
                "several [[envs]], rollout workers or islands would use one MCP server at once: "
                "set sessions if it keeps its clients' state apart, or else start it with command"
            )
        super().check_recipe(surroundings)

    def check_task(self, task: Task) -> None:
        if not self.verifier_of(task):
            raise ValueError("MCP has no rewards: set `verifier` in the recipe to the tool that scores an episode")
        if arguments(task, "reset") and not self.reset:
            raise ValueError("the row's `reset` has no effect until `reset` in the recipe names a tool")
        super().check_task(task)

    def protocol(self) -> tuple["Connect", int | None]:
        from atoll.envs.servers.mcp import connect

        # Nothing says that a server over HTTP keeps its clients' state apart.
        return connect, 1 if self.url or self.listens else 8


def arguments(task: Task, key: str) -> dict[str, Any]:
    """A row's `reset` or `verify`. A table's cell holds it as JSON."""
    if (value := find(task.data, key)) is None:
        return {}
    value = json_cell(value.strip() or "{}", key) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise ValueError(f'`{key}` must be an object of arguments, such as {{"seed": 1}}')
    return value
