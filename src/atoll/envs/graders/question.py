"""A task's question: find it, add to it, and take copies of it out of a reply."""

import re
from itertools import pairwise

from atoll.core.records import Message, text_of


def question_of(messages: list[Message]) -> str:
    """Return the text of the last user message. Earlier ones are worked examples or history."""
    return text_of(_question_message(messages).get("content"))


def add_to_question(messages: list[Message], text: str) -> list[Message]:
    """Append `text` to the last user message, in place."""
    message = _question_message(messages)
    content = message["content"]
    if isinstance(content, str):
        message["content"] = content.rstrip() + text
    else:
        message["content"] = [*content, {"type": "text", "text": text}]
    return messages


def _question_message(messages: list[Message]) -> Message:
    return next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])


def comparable(text: str) -> str:
    """Drop case, spacing and emphasis, which a copy of the text may change."""
    return re.sub(r"[\s*$]", "", text).casefold()


def without_question(reply: str, question: str) -> str:
    """Drop the whole question from the reply, and every run of two or more of the question's lines.

    A reply must not earn a reward for an answer that it only copies. One line alone stays, since `Answer: B` may also
    end a worked example in the question.
    """
    question_lines = [comparable(line) for line in question.splitlines() if line.strip()]
    question_pairs = set(pairwise(question_lines))
    question_text = "".join(question_lines)

    lines = reply.splitlines()
    numbered = [(index, comparable(line)) for index, line in enumerate(lines) if line.strip()]
    copied: set[int] = set()
    for (first, above), (second, below) in pairwise(numbered):
        # A copy may start or stop in the middle of a line.
        is_long_excerpt = len(above + below) > 40 and above + below in question_text
        if (above, below) in question_pairs or is_long_excerpt:
            copied |= {first, second}
    reply = "\n".join(line for index, line in enumerate(lines) if index not in copied)
    # A question of one or two words, such as "2+2", may be a part of its own answer.
    return reply.replace(question.strip(), "\n") if len(question.split()) > 2 else reply
