"""The `exact` grader: the reply is the task's answer and nothing else."""

import re
from decimal import Decimal

from atoll.core.environment import Grade
from atoll.core.explanation import compared
from atoll.core.records import Task

# Any number: -3, 0.50, 1e-3.
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
# A whole number, with or without the zeros that a table of floats adds: 4, 4.0.
_WHOLE = re.compile(r"-?(0|[1-9][0-9]*)(\.0+)?")


def check(task: Task) -> None:
    answer = task.data.get("answer")
    if not (isinstance(answer, str | int | float) and str(answer).strip()):
        raise ValueError("the exact grader needs `answer`, as text or a number")


async def grade(task: Task, reply: str) -> Grade:
    """Give 1 if the reply is the answer, apart from white space around it."""
    answer = task.data["answer"]
    return Grade(float(_is_answer(reply.strip(), answer)), compared(str(answer).strip(), reply.strip()))


def _is_answer(reply: str, answer: str | float) -> bool:
    expected = str(answer).strip()
    if expected.lower() in ("true", "false"):  # JSON, Python and spreadsheets each have their own case
        return reply.lower() == expected.lower()
    # An answer that is text may only look like a number, as the version "3.10" does. Whole numbers are still compared
    # by value, since a CSV file holds nothing but text.
    number = _WHOLE if isinstance(answer, str) else _NUMBER
    if number.fullmatch(expected) and number.fullmatch(reply):
        return Decimal(expected) == Decimal(reply)
    return reply == expected
