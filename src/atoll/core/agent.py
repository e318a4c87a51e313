"""The protocols of an agent, and of the policy that it calls."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from atoll.core.environment import Session
from atoll.core.records import Message, Tool, TurnKind
from atoll.core.sampling import Budget


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    error: str | None = None  # why it could not be parsed; such a call is answered with the error, and never run


@dataclass(frozen=True)
class Reply:
    """A parsed completion. To continue the conversation, append `message` to the history."""

    message: Message
    content: str  # without reasoning and tool calls
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish: Literal["stop", "length"] = "stop"
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True)
class Endpoint:
    """Where an outside agent reaches the policy over HTTP. The key works for one episode."""

    host: str
    port: int
    key: str

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


class Policy(Protocol):
    """The model as one episode sees it. Every call is recorded, token for token."""

    budget: Budget
    native_tools: bool  # whether the chat template has a place for tools
    may_delegate: bool  # whether the recipe allows children at this depth

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        kind: TurnKind = "act",
        max_tokens: int | None = None,
    ) -> Reply:
        """Sample the next reply, of at most `max_tokens` (the budget's by default). Raises `LimitReached`."""

    def count(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> int:
        """Return the number of prompt tokens that `chat` would use."""

    def serve(self, session: Session) -> AbstractAsyncContextManager[Endpoint]:
        """Offer this policy, and the session's tools and sandbox, over HTTP until the block ends."""

    async def delegate(self, agent: "Agent", session: Session, prompt: str) -> str:
        """Let `agent` work on a sub-task in a child episode, and return its answer. Raises `CannotDelegate`."""


class Agent(Protocol):
    async def __call__(self, policy: Policy, session: Session, /) -> str | None:
        """Work on the task. Return the answer, or None to let the last model reply stand as the answer."""
