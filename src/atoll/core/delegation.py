"""Delegation: its limits, and what a child sees of the environment."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pydantic import Field

from atoll.core.environment import Observation, Session
from atoll.core.images import content, images_of
from atoll.core.records import Episode
from atoll.core.settings import Settings

# This is the child whose action a session is answering, or None for the root. A session may keep state for each.
ACTING_CHILD: ContextVar["Subtask | None"] = ContextVar("acting_child", default=None)


class DelegationSettings(Settings):
    max_depth: int = Field(default=2, ge=1, le=8)
    """The most levels of children below the root."""
    max_children: int = Field(default=4, ge=1, le=64)
    """The most children that one episode may open."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The most tokens that all the children of one rollout may sample together. By default there is no such limit."""


class CannotDelegate(Exception):
    """A sub-task is empty or over a limit. The agent is told so, and goes on."""


class Subtask(Session):
    """A child works in its root's session, with its tools and sandbox. The sub-task stands in for the task."""

    def __init__(self, root: Session, prompt: str) -> None:
        self.root = root
        self.prompt = prompt
        self.tools = root.tools
        self.sandbox = root.sandbox
        self.calls_only = getattr(root, "calls_only", False)
        last = max((index for index, message in enumerate(root.messages) if message["role"] == "user"), default=None)
        # A parent can put the task's words in a sub-task, but not its images.
        images = [] if last is None else images_of(root.messages[last]["content"])
        self.messages = [*root.messages[:last], {"role": "user", "content": content([*images, prompt])}]

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        with self._acting():
            return await self.root.call(name, arguments)

    async def act(self, reply: str) -> Observation | None:
        with self._acting():
            return await self.root.act(reply)

    async def grade(self, reply: str, episode: Episode) -> float:
        raise NotImplementedError("a sub-task is scored by `judge` of its root's session")

    @contextmanager
    def _acting(self) -> Iterator[None]:
        token = ACTING_CHILD.set(self)
        try:
            yield
        finally:
            ACTING_CHILD.reset(token)
