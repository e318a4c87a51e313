"""Run the user's own environment class, which a recipe names as `kind = "file.py:Name"`, or an instance.

The user's code may block, so it runs on an event loop of its own, and the run reaches it through proxies.
"""

import asyncio
import contextvars
import copy
import inspect
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, cast

from pydantic import Field

from atoll.core import objects, plugins
from atoll.core.environment import Environment, RunTrials, Session
from atoll.core.errors import UserError, describe
from atoll.core.proxies import Caller, Proxy, enter_on_user_loop, this_loop_caller
from atoll.core.records import Check, Episode, Task
from atoll.core.settings import Reference
from atoll.core.user_code import shared_loop
from atoll.envs.base import Context, EnvSettings


class CustomSettings(EnvSettings):
    kind: Reference
    """Your own environment class, as `file.py:Name` or `package.module:Name`, or the object itself."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the class."""

    @property
    def _shown(self) -> str:
        return objects.with_names(self.kind)

    def grader_of(self, task: Task) -> str:
        return os.path.basename(self._shown)

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        try:
            self._load()
        except UserError as error:
            return [Check("environment", False, str(error))]
        return [Check("environment", True, self._shown)]

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        factory = self._load()

        @asynccontextmanager
        async def construct() -> AsyncIterator[Any]:
            async with AsyncExitStack() as stack:
                try:
                    environment = factory(**copy.deepcopy(self.options))
                    if isinstance(environment, AbstractAsyncContextManager):
                        value = await stack.enter_async_context(environment)
                        environment = value if hasattr(value, "open") else environment
                except (Exception, SystemExit) as error:
                    raise UserError(f"{self._shown} could not start: {describe(error)}") from error
                self._require_open(environment)
                yield environment

        async with AsyncExitStack() as stack:
            environment = RestartableEnvironment(construct, stack)
            await environment.start()
            yield environment

    def _load(self) -> Callable[..., Any]:
        factory: Callable[..., Any] = plugins.load(self.kind)
        if not inspect.isclass(factory) and (hasattr(factory, "open") or not callable(factory)):
            return self._of_instance(factory)
        if why := plugins.signature_error(factory, **self.options):
            raise UserError(f"`options` do not fit {self._shown}: {why}")
        if inspect.isclass(factory) and not issubclass(factory, AbstractAsyncContextManager):
            self._require_open(factory)
        return factory

    def _of_instance(self, environment: Any) -> Callable[[], Any]:
        if self.options:
            raise UserError(f"`options` has no effect, since {self._shown} is an instance and not a class")
        if not isinstance(environment, AbstractAsyncContextManager):
            self._require_open(environment)
        return lambda: environment

    def _require_open(self, environment: Any) -> None:
        method = getattr(environment, "open", None)
        if not callable(method) or inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
            raise UserError(
                f"{self._shown} needs a method `open(task)` that returns an async context manager "
                "(an async generator under @contextlib.asynccontextmanager will do)"
            )


@dataclass
class RestartableEnvironment:
    """Wraps the user's environment, and constructs it again if its event loop is abandoned for staying blocked.

    The old object cannot be kept, since its clients and locks belong to the old loop.
    """

    construct: Callable[[], AbstractAsyncContextManager[Environment]]
    stack: AsyncExitStack
    _restart: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._loop = shared_loop()
        self.environment, _ = await self.stack.enter_async_context(enter_on_user_loop(self.construct))

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        while self._restart or self._loop.given_up:
            if not self._restart:
                # The restart gets a context of its own, since it is the run's work and outlasts this episode.
                self._restart = asyncio.create_task(self._start_again(), context=contextvars.Context())
            await asyncio.shield(self._restart)
        async with UserEnvironment(self.environment).open(task) as session:
            yield session

    async def _start_again(self) -> None:
        await self.stack.aclose()
        await self.start()
        self._restart = None


@dataclass(frozen=True)
class UserEnvironment:
    """Runs the sessions of the user's environment away from the run's event loop."""

    environment: Environment

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        # The session gets a copy, so that it cannot change the rewards of the group's other episodes through the row.
        async with enter_on_user_loop(lambda: self.environment.open(copy.deepcopy(task))) as (session, caller):
            yield cast(Session, _UserSession(session, caller))


class _UserSession(Proxy):
    """A proxy for the user's session. The callback that `trials` is given must lead back to the run's loop."""

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name != "trials" or not inspect.iscoroutinefunction(value):
            return value

        async def trials(reply: str, play: RunTrials) -> None:
            await value(reply, _callable_from_user_loop(play, this_loop_caller()))

        return trials


def _callable_from_user_loop(play: RunTrials, caller: Caller) -> RunTrials:
    async def call_on_run_loop(environment: Environment, tasks: Sequence[Task]) -> list[Episode]:
        return cast(list[Episode], await caller(play, UserEnvironment(environment), tasks))

    return call_on_run_loop
