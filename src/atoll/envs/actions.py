"""Helpers for environments in which the model acts by a tool call, or by writing `name[argument]` in its reply."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from atoll.core.images import Image, content, parts_of
from atoll.core.records import Message, Task, Tool


class Action(NamedTuple):
    name: str
    argument: str


def tool(name: str, description: str, optional: Iterable[str] = (), **types: str) -> Tool:
    """Return a tool's schema in OpenAI's format. Each keyword names a parameter, and gives its JSON type."""
    properties = {key: {"type": kind} for key, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": [key for key in types if key not in optional]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def tool_names(tools: Iterable[Tool]) -> list[str]:
    return [schema["function"]["name"] for schema in tools]


def parse_action(reply: str, tools: Iterable[Tool]) -> Action | None:
    """Find the first `name[argument]` or `name(argument)` in a reply, where the name is that of one of the tools.

    The argument runs to the last closing bracket of its line, so it may contain brackets.
    """
    names = "|".join(tool_names(tools))
    for line in reply.splitlines():
        for match in re.finditer(rf"\b({names}) ?([\[(])", line, re.IGNORECASE | re.ASCII):
            closing_bracket = "]" if match[2] == "[" else ")"
            argument, closed, _ = line[match.end() :].rpartition(closing_bracket)
            if closed:
                return Action(match[1].lower(), argument)
    return None


def unquoted(text: str) -> str:
    """Remove one pair of quotes from around the text, if it has them."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1] if is_quoted else text


def opening_messages(task: Task, system: str, page: str, images: Sequence[Image] = ()) -> list[Message]:
    """Return the task's messages, with the first observation added to the user's last message.

    The images go before that message's own content, and the text of the page goes after it.
    """
    messages = task.messages(system)
    last = messages.pop() if messages[-1]["role"] == "user" else {"role": "user"}
    parts = [*images, *parts_of(last.get("content")), page]
    return [*messages, last | {"content": content(part for part in parts if part)}]
