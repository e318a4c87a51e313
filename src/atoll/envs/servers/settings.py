"""The `[[envs]]` tables of OpenEnv and MCP servers. A protocol's client is an extra, so only `start` imports it."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from atoll.core.environment import Environment
from atoll.core.records import Task
from atoll.envs.base import Context, Surroundings
from atoll.envs.servers.base import PORT, ServerSettings, row_arguments
from atoll.envs.servers.provision import ServerEnvironment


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

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        self.check()
        from atoll.envs.servers import openenv

        connect = partial(openenv.connect, reward=self.reward)
        async with aclosing(ServerEnvironment(self, connect, self.sessions or context.concurrency)) as environment:
            yield environment


class McpSettings(ServerSettings):
    library: ClassVar[str] = "mcp"

    kind: Literal["mcp"] = "mcp"
    """An MCP server: over stdio, one process for each episode, or with `url` or `{port}`, over streamable HTTP."""
    reset: str | None = None
    """The tool that sets up an episode. The policy cannot see or call it."""

    @property
    def hidden_tools(self) -> set[str]:
        names = super().hidden_tools
        if self.reset:
            names.add(self.reset)
        return names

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
        if row_arguments(task, "reset") and not self.reset:
            raise ValueError("the row's `reset` has no effect until `reset` in the recipe names a tool")
        super().check_task(task)

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        self.check()
        from atoll.envs.servers import mcp

        connect = partial(mcp.connect, reset_tool=self.reset)
        # Nothing says that a server over HTTP keeps its clients' state apart.
        default_sessions = 1 if self.url or self.listens else 8
        async with aclosing(ServerEnvironment(self, connect, self.sessions or default_sessions)) as environment:
            yield environment
