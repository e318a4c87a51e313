"""The user's own environment class."""

import copy
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from pydantic import Field

from atoll.core import plugins
from atoll.core.environment import Environment
from atoll.core.errors import UserError, describe
from atoll.core.records import Check, Task
from atoll.core.settings import Reference
from atoll.envs.base import Context, EnvSettings


class CustomSettings(EnvSettings):
    kind: Reference
    """Your own environment class, as `file.py:Name` or `package.module:Name`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the class."""

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        try:
            self._load()
        except UserError as error:
            return [Check("environment", False, str(error))]
        return [Check("environment", True, self.kind)]

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        factory = self._load()
        async with AsyncExitStack() as stack:
            try:
                environment = factory(**copy.deepcopy(self.options))
                if isinstance(environment, AbstractAsyncContextManager):
                    entered = await stack.enter_async_context(environment)
                    environment = entered if hasattr(entered, "open") else environment
            except (Exception, SystemExit) as error:
                raise UserError(f"{self.kind} could not start: {describe(error)}") from error
            self._require_open(environment)
            yield environment

    def _load(self) -> Callable[..., Any]:
        factory: Callable[..., Any] = plugins.load(self.kind)
        if why := plugins.misfit(factory, **self.options):
            raise UserError(f"`options` do not fit {self.kind}: {why}")
        if inspect.isclass(factory) and not issubclass(factory, AbstractAsyncContextManager):
            self._require_open(factory)
        return factory

    def _require_open(self, environment: Any) -> None:
        method = getattr(environment, "open", None)
        if not callable(method) or inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
            raise UserError(
                f"{self.kind} needs a method `open(task)` that returns an async context manager "
                "(an async generator under @contextlib.asynccontextmanager will do)"
            )
