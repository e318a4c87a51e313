"""Learned compaction: near the context limit the policy summarises its history, and goes on from the summary."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import Field

from atoll.core.agent import Policy
from atoll.core.images import with_paragraph
from atoll.core.records import Message, Tool
from atoll.core.settings import Settings


class CompactionSettings(Settings):
    limit: int = Field(default=3, ge=1)
    """The most compactions in an episode."""
    keep_turns: int = Field(default=2, ge=0)
    """Recent turns that stay beside the summary, as far as they fit."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The most tokens in a summary. By default those of one turn, and never more than that."""
    prompt: str = "Your context is nearly full. Write a short summary of every fact that you will still need."
    """The message that asks the model for the summary."""


@dataclass
class History:
    """The built-in agent's conversation: its first messages, the latest summary, and the turns since."""

    opening: list[Message]
    summary: str | None = None
    turns: list[list[Message]] = field(default_factory=list)  # each is a reply and the messages that answered it
    compactions: int = 0

    def messages(self, turns: int | None = None) -> list[Message]:
        """Return the conversation, or only as far as its first `turns` turns."""
        opening = self.opening
        if self.summary is not None:
            opening = with_note(opening, f"Your summary so far: {self.summary}")
        return [*opening, *(message for turn in self.turns[:turns] for message in turn)]


def with_note(messages: list[Message], note: str) -> list[Message]:
    """Add `note` as the user. It joins a last user message, since some templates refuse two in a row."""
    last = messages[-1]
    if last["role"] == "user":
        return [*messages[:-1], {**last, "content": with_paragraph(last["content"], note)}]
    return [*messages, {"role": "user", "content": note}]


async def compact_if_due(history: History, policy: Policy, tools: Sequence[Tool], settings: CompactionSettings) -> None:
    """Summarise the history if one more reply would leave no room to ask for a summary and write it."""
    budget = policy.budget
    summary_tokens = min(settings.max_tokens or budget.max_tokens, budget.max_tokens)

    def request(turns: int | None = None) -> list[Message]:
        return with_note(history.messages(turns), settings.prompt)

    def is_due() -> bool:
        return policy.count(request(), tools) + budget.max_tokens + summary_tokens > budget.context

    if history.compactions >= settings.limit or not history.turns or not is_due():
        return
    # The latest observation may be too long to summarise. It is then left out here, and kept as a recent turn.
    summarised = len(history.turns)
    while summarised and policy.count(request(summarised), tools) + summary_tokens > budget.context:
        summarised -= 1
    if not summarised:
        return
    reply = await policy.chat(request(summarised), tools, kind="summary", max_tokens=summary_tokens)
    history.summary = reply.content.strip()
    history.compactions += 1
    left_out = len(history.turns) - summarised
    kept = max(settings.keep_turns, left_out)
    history.turns = history.turns[max(0, len(history.turns) - kept) :]
    while len(history.turns) > max(1, left_out) and is_due():
        del history.turns[0]
