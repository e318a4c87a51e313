"""Build the chat messages of the packaged tasks, whose prompts often start with worked examples."""

from collections.abc import Iterable
from itertools import cycle

from atoll.core.records import Message


def alternating(texts: Iterable[str]) -> list[Message]:
    """Return the texts as messages from the user and the assistant in turn."""
    return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]


def chat(system: str, *texts: str) -> list[Message]:
    """Return a system prompt, followed by the texts as messages from the user and the assistant in turn."""
    return [{"role": "system", "content": system}, *alternating(texts)]
