"""The user's own agent, which calls the policy directly and not over HTTP."""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, cast

from pydantic import Field

from atoll.agents.base import AgentSettings
from atoll.core import objects, plugins
from atoll.core.agent import Agent, Endpoint, Policy
from atoll.core.environment import Session
from atoll.core.errors import UserError, describe
from atoll.core.proxies import Proxy, enter_on_run_loop, this_loop_caller, user_loop_caller
from atoll.core.settings import Reference
from atoll.core.user_code import Call, Loop


class CustomAgentSettings(AgentSettings):
    kind: Reference
    """Your own agent class or async function, as `file.py:Name` or `package.module:Name`, or the object itself."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the class."""

    def build(self) -> Agent:
        factory = plugins.load(self.kind)
        name = objects.with_names(self.kind)
        if not _is_agent(factory):
            raise UserError(
                f"{name} must be a class with a method `async def __call__(self, policy, session)`, an instance of "
                "one, or an async function of those two arguments"
            )
        if not inspect.isclass(factory):
            if self.options:
                raise UserError(f"agent.options has no effect, since {name} is not a class")
            return UserAgent(lambda: cast(Agent, factory))

        def make() -> Agent:
            try:
                return cast(Agent, factory(**copy.deepcopy(self.options)))
            except (Exception, SystemExit) as error:
                raise UserError(f"{name} could not start: {describe(error)}") from error

        return UserAgent(make)


def _is_agent(candidate: Any) -> bool:
    if inspect.isclass(candidate):
        return inspect.iscoroutinefunction(candidate.__call__)
    if plugins.signature_error(candidate, "policy", "session"):
        return False
    is_lambda = getattr(candidate, "__name__", "") == "<lambda>"  # it cannot be async, but may return a coroutine
    return is_lambda or inspect.iscoroutinefunction(candidate) or inspect.iscoroutinefunction(candidate.__call__)


class UserAgent:
    """Runs the user's agent on the user's event loop. Its calls to the policy and the session run on the run's loop."""

    def __init__(self, make: Callable[[], Agent]) -> None:
        self._make = make
        self._agent = make()
        self._loop: Loop | None = None

    async def __call__(self, policy: Policy, session: Session, /) -> str | None:
        run_caller = this_loop_caller()
        call = Call()
        if self._loop and self._loop.given_up and call.loop is not self._loop:
            self._agent = self._make()  # its clients and locks belong to the loop that was given up
        self._loop = call.loop
        agent = self._agent

        async def work() -> str | None:
            policy_proxy = cast(Policy, _PolicyProxy(policy, run_caller))
            return await agent(policy_proxy, cast(Session, Proxy(session, run_caller)))

        return cast(str | None, await call(work))


class _PolicyProxy(Proxy):
    def serve(self, session: Session) -> AbstractAsyncContextManager[Endpoint]:
        return enter_on_run_loop(self._target.serve(_for_run_loop(session)), self._caller)

    async def delegate(self, agent: Agent, session: Session, prompt: str) -> str:
        child = UserAgent(lambda: agent)
        return cast(str, await self._caller(self._target.delegate, child, _for_run_loop(session), prompt))


def _for_run_loop(session: Session) -> Session:
    """Return a session that the run can call. The agent may pass on the proxy that it was given, or its own session."""
    return cast(Session, session._target if isinstance(session, Proxy) else Proxy(session, user_loop_caller()))
