"""The built-in agent: reply, act, observe, until the task is done or a limit is reached."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from atoll.agents.base import AgentSettings
from atoll.agents.compaction import CompactionSettings, History, compact_if_due
from atoll.core.agent import Agent, Policy, Reply
from atoll.core.environment import Observation, Session
from atoll.core.errors import EpisodeFailure, LimitReached, describe
from atoll.core.records import Message


class BuiltinSettings(AgentSettings):
    uses_gateway: ClassVar[bool] = False

    kind: Literal["builtin"] = "builtin"
    """Which agent."""
    tools: bool | None = None
    """Whether the model is offered the environment's tools. By default, if its chat template has a place for them."""
    show_context: bool = False
    """Tell the model after each observation how many tokens of context are left."""
    context_warning: int | None = Field(default=None, ge=1)
    """Warn the model when fewer tokens of context than this are left."""
    compaction: CompactionSettings | None = None
    """With this table, even an empty one, the policy summarises its history near the context limit."""

    @model_validator(mode="after")
    def _history_needs_turns(self) -> Self:
        for key in ("show_context", "context_warning", "compaction"):
            if self.max_turns == 1 and getattr(self, key):
                raise ValueError(f"{key} has no effect with max_turns = 1")
        return self

    def build(self) -> Agent:
        return BuiltinAgent(self)


class BuiltinAgent:
    def __init__(self, settings: BuiltinSettings) -> None:
        self.settings = settings

    async def __call__(self, policy: Policy, session: Session) -> None:
        settings = self.settings
        tools = session.tools if (policy.native_tools if settings.tools is None else settings.tools) else ()
        history = History(list(session.messages))
        for turn in range(policy.budget.max_turns or settings.max_turns):
            if turn and settings.compaction:
                await compact_if_due(history, policy, tools, settings.compaction)
            if turn and (settings.show_context or settings.context_warning):
                left = policy.budget.context - policy.count(history.messages(), tools)
                if history.turns:
                    history.turns[-1][-1]["content"] += self._context_note(left)
            reply = await policy.chat(history.messages(), tools)
            answers = await _act(session, reply)
            if answers is None:
                return
            history.turns.append([reply.message, *answers])
        raise LimitReached("turns", "the episode used all of its turns")

    def _context_note(self, left: int) -> str:
        if left < (self.settings.context_warning or 0):
            return f"\n[Warning: only {max(0, left)} tokens of context are left.]"
        return f"\n[{left} tokens of context are left.]" if self.settings.show_context else ""


async def _act(session: Session, reply: Reply) -> list[Message] | None:
    """The messages that answer a reply, or None when the episode is over."""
    try:
        if not reply.tool_calls:
            seen = await session.act(reply.content)
            return None if seen is None or seen.done else [{"role": "user", "content": seen.text}]
        answers = []
        for call in reply.tool_calls:
            seen = Observation(f"error: {call.error}") if call.error else await session.call(call.name, call.arguments)
            if seen.done:
                return None
            answers.append({"role": "tool", "tool_call_id": call.id, "name": call.name, "content": seen.text})
        return answers
    except EpisodeFailure:
        raise
    except Exception as error:
        raise EpisodeFailure("environment", describe(error)) from error
