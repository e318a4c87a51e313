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
from atoll.core.records import Message, Tool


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

    @property
    def needs_tools(self) -> bool:
        return bool(self.tools)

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
        offers_tools = settings.tools
        if offers_tools is None:
            offers_tools = policy.native_tools or getattr(session, "calls_only", False)
        tools = list(session.tools) if offers_tools else []
        history = History(list(session.messages))
        if settings.delegation and any(tool["function"]["name"] == "delegate" for tool in tools):
            raise EpisodeFailure("environment", "it has a tool named 'delegate', which [agent.delegation] would hide")
        if policy.may_delegate and offers_tools:
            tools.append(delegation.DELEGATE)
        elif policy.may_delegate:
            history.opening = delegation.with_instructions(history.opening)
        for turn in range(policy.budget.max_turns or settings.max_turns):
            if turn and settings.compaction:
                await compact_if_due(history, policy, tools, settings.compaction)
            if turn and (settings.show_context or settings.context_warning):
                self._add_context_note(history, policy, tools)
            reply = await policy.chat(history.messages(), tools)
            answers = await self._answer(policy, session, reply, offers_tools)
            if answers is None:
                # In a shell without tools any other reply is a command, so a child answers with its last output.
                if isinstance(session, Subtask) and reply.content.strip() == "exit" and history.turns:
                    return text_of(history.turns[-1][-1]["content"])
                return None
            history.turns.append([reply.message, *answers])
        raise LimitReached("turns", "the episode used all of its turns")

    def _add_context_note(self, history: History, policy: Policy, tools: list[Tool]) -> None:
        """Tell the model, at the end of the last observation, how much of its context is left."""
        left = policy.budget.context - policy.count(history.messages(), tools)
        if left < (self.settings.context_warning or 0):
            note = f"[Warning: only {max(0, left)} tokens of context are left.]"
        elif self.settings.show_context:
            note = f"[{left} tokens of context are left.]"
        else:
            return
        if history.turns:
            last = history.turns[-1][-1]
            last["content"] = content([*parts_of(last["content"]), note])

    async def _answer(self, policy: Policy, session: Session, reply: Reply, offers_tools: bool) -> list[Message] | None:
        """Act on a reply. Return the messages that answer it, or None when the episode is over."""
        if self.settings.delegation and not offers_tools:  # it then delegates in plain text
            subtasks = delegation.parse_subtasks(reply.content)
            if subtasks:
                return [{"role": "user", "content": await delegation.run_subtasks(self, policy, session, subtasks)}]
        if reply.tool_calls:
            return await self._run_tool_calls(policy, session, reply.tool_calls)
        with _blame_environment():
            observation = await session.act(reply.content)
            if observation is None or observation.done:
                return None
            return [{"role": "user", "content": observation.content}]

    async def _run_tool_calls(self, policy: Policy, session: Session, calls: list[ToolCall]) -> list[Message] | None:
        """Return a message with each call's result, or None when the episode is over."""
        results: list[Content] = []
        # Calls run in order, but consecutive calls of `delegate` run at the same time.
        for is_delegation, group in groupby(calls, self._is_delegation):
            if is_delegation:
                work = [delegation.answer_call(self, policy, session, call) for call in group]
                results += await delegation.gather_or_cancel(work)
                continue
            for call in group:
                with _blame_environment():
                    if call.error:
                        observation = Observation(f"error: {call.error}")
                    else:
                        observation = await session.call(call.name, call.arguments)
                    if observation.done:
                        return None
                    results.append(observation.content)
        return [
            {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": result}
            for call, result in zip(calls, results, strict=True)
        ]

    def _is_delegation(self, call: ToolCall) -> bool:
        return bool(self.settings.delegation) and call.name == "delegate" and not call.error


@contextmanager
def _blame_environment() -> Iterator[None]:
    try:
        yield
    except EpisodeFailure:
        raise
    except Exception as error:
        raise blame("environment", error) from error
