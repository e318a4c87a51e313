"""The built-in agent: reply, act, observe, until the task is done or a limit is reached."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from atoll.agents import delegation
from atoll.agents.base import AgentSettings
from atoll.agents.compaction import CompactionSettings, History, compact_if_due
from atoll.core.agent import Agent, Policy, Reply, ToolCall
from atoll.core.blame import blame
from atoll.core.delegation import Subtask
from atoll.core.environment import Observation, Session
from atoll.core.errors import EpisodeFailure, LimitReached
from atoll.core.images import Content, content, parts_of, text_of
from atoll.core.records import Message


class BuiltinSettings(AgentSettings):
    repeatable: ClassVar[bool] = True
    uses_gateway: ClassVar[bool] = False

    kind: Literal["builtin"] = "builtin"
    """Which agent."""
    tools: bool | None = None
    """Whether the model is offered the environment's tools. By default, if its template or the task wants them."""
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

    @property
    def may_summarise(self) -> bool:
        return self.compaction is not None

    def check_delegation(self) -> None:
        if self.max_turns == 1:
            raise ValueError("agent.delegation needs max_turns above 1, or no parent could read its children's answers")

    def build(self) -> Agent:
        return BuiltinAgent(self)


class BuiltinAgent:
    def __init__(self, settings: BuiltinSettings) -> None:
        self.settings = settings

    async def __call__(self, policy: Policy, session: Session) -> str | None:
        settings = self.settings
        usual = policy.native_tools or getattr(session, "calls_only", False)
        in_text = not (usual if settings.tools is None else settings.tools)
        tools, history = [] if in_text else list(session.tools), History(list(session.messages))
        if settings.delegation and any(tool["function"]["name"] == "delegate" for tool in tools):
            raise EpisodeFailure("environment", "it has a tool named 'delegate', which [agent.delegation] would hide")
        if policy.may_delegate and in_text:
            history.opening = delegation.told_how(history.opening)
        elif policy.may_delegate:
            tools.append(delegation.DELEGATE)
        for turn in range(policy.budget.max_turns or settings.max_turns):
            if turn and settings.compaction:
                await compact_if_due(history, policy, tools, settings.compaction)
            if turn and (settings.show_context or settings.context_warning):
                left = policy.budget.context - policy.count(history.messages(), tools)
                if history.turns and (note := self._context_note(left)):
                    last = history.turns[-1][-1]
                    last["content"] = content([*parts_of(last["content"]), note])
            reply = await policy.chat(history.messages(), tools)
            answers = await self._act(policy, session, reply, in_text)
            if answers is None:
                # In a shell without tools any other reply is a command, so a child answers with its last output.
                left_shell = isinstance(session, Subtask) and reply.content.strip() == "exit" and history.turns
                return text_of(history.turns[-1][-1]["content"]) if left_shell else None
            history.turns.append([reply.message, *answers])
        raise LimitReached("turns", "the episode used all of its turns")

    def _context_note(self, left: int) -> str:
        if left < (self.settings.context_warning or 0):
            return f"[Warning: only {max(0, left)} tokens of context are left.]"
        return f"[{left} tokens of context are left.]" if self.settings.show_context else ""

    async def _act(self, policy: Policy, session: Session, reply: Reply, in_text: bool) -> list[Message] | None:
        """The messages that answer a reply, or None when the episode is over."""
        if in_text and self.settings.delegation and (tasks := delegation.written(reply.content)):
            return [{"role": "user", "content": await delegation.hand_out(self, policy, session, tasks)}]
        if not reply.tool_calls:
            with _environment():
                seen = await session.act(reply.content)
                return None if seen is None or seen.done else [{"role": "user", "content": seen.content}]
        texts: list[Content] = []
        # Calls run in order, but those of `delegate` that follow one another run together.
        for delegates, calls in groupby(reply.tool_calls, self._delegates):
            if delegates:
                texts += await delegation.together(delegation.answer_call(self, policy, session, c) for c in calls)
                continue
            for call in calls:
                with _environment():
                    seen = (
                        Observation(f"error: {call.error}")
                        if call.error
                        else await session.call(call.name, call.arguments)
                    )
                    if seen.done:
                        return None
                    texts.append(seen.content)
        pairs = zip(reply.tool_calls, texts, strict=True)
        return [{"role": "tool", "tool_call_id": call.id, "name": call.name, "content": text} for call, text in pairs]

    def _delegates(self, call: ToolCall) -> bool:
        return bool(self.settings.delegation) and call.name == "delegate" and not call.error


@contextmanager
def _environment() -> Iterator[None]:
    try:
        yield
    except EpisodeFailure:
        raise
    except Exception as error:
        raise blame("environment", error) from error
