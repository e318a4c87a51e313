"""The user's own agent class, which is handed the policy in process."""

import copy
import inspect
from typing import Any, cast

from pydantic import Field

from atoll.agents.base import AgentSettings
from atoll.core import plugins
from atoll.core.agent import Agent
from atoll.core.errors import UserError, describe
from atoll.core.settings import Reference


class CustomAgentSettings(AgentSettings):
    kind: Reference
    """Your own agent class, as `file.py:Name` or `package.module:Name`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the class."""

    def build(self) -> Agent:
        factory = plugins.load(self.kind)
        if not inspect.isclass(factory) or not inspect.iscoroutinefunction(factory.__call__):
            raise UserError(f"{self.kind} must be a class with a method `async def __call__(self, policy, session)`")
        try:
            return cast(Agent, factory(**copy.deepcopy(self.options)))
        except (Exception, SystemExit) as error:
            raise UserError(f"{self.kind} could not start: {describe(error)}") from error
