"""The protocols of environments and graders."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from atoll.core.images import Content, Image, content
from atoll.core.records import Episode, Message, Task, Tool
from atoll.core.sandbox import Sandbox


@dataclass(frozen=True)
class Observation:
    """An environment's answer to an action."""

    text: str
    done: bool = False
    reward: float = 0.0  # it goes to the turn that this answers, on top of the episode's, and is never shown over HTTP
    images: Sequence[Image] = ()

    @property
    def content(self) -> Content:
        return content([*self.images, self.text])


@dataclass(frozen=True)
class Grade:
    reward: float
    # These are JSON values, which are stored with the episode. Hints use "feedback". The viewer shows "expected" and
    # "found" together: what the grader wanted, and what it read in the reply or saw in the environment.
    info: dict[str, Any] = field(default_factory=dict)


# This has the policy attempt each task in an environment, and returns the graded episodes. None of them is trained.
RunTrials = Callable[["Environment", Sequence[Task]], Awaitable[list[Episode]]]


class Session(ABC):
    """One episode's side of an environment. Set `messages`, write `grade`, and override the rest as needed."""

    messages: list[Message]  # the conversation that the agent starts from
    tools: Sequence[Tool] = ()
    calls_only = False  # if only tool calls can act, tools are offered even if the chat template has no place for them
    sandbox: Sandbox | None = None
    timeout: float | None = None  # the task's own limit on the agent's seconds
    max_turns: int | None = None  # the task's own limit on turns

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        """Run a tool call. A wrong name or wrong arguments are the policy's doing: answer them, do not raise."""
        return Observation(f"error: there is no tool named {name!r}")

    async def act(self, reply: str) -> Observation | None:
        """Act on a reply that holds no tool call. None means that the reply is the final answer."""
        return None

    async def judge(self, subtask: str, reply: str, episode: Episode) -> float | None:
        """Score a child as it ends, on the scale of the reward. None leaves that to the agent, or else the root."""
        return None

    async def trials(self, reply: str, play: RunTrials) -> None:
        """Run any further rollouts that the reward depends on, before `grade`. If one fails, so does the episode."""
        return None

    @abstractmethod
    async def grade(self, reply: str, episode: Episode) -> float | Grade:
        """Score the episode, whose final answer is `reply`. If this raises, it gets the worst reward."""


class Environment(Protocol):
    def open(self, task: Task) -> AbstractAsyncContextManager[Session]:
        """Set up one episode, and tear it down on the way out."""


class Grader(Protocol):
    def __call__(self, task: Task, reply: str, /) -> float | Grade | Awaitable[float | Grade]: ...
