"""Record for people what a grader compared, and the arithmetic that leads to a reward and to an advantage.

The arithmetic is recorded where it is done, as a list of operations on a running number. GRPO's is:

    = 1      The reward
    - 0.25   The mean of the group's rollouts (8)
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from atoll.core.credentials import redact
from atoll.core.records import Episode, Operation, Operator

MAX_OPERATIONS = 32  # that a credit function may record for one episode
MAX_LABEL = 200  # characters
MAX_COMPARED = 2000  # characters of what a grader wanted, and of what it found
MARGIN = 4096  # a text is redacted this far past a cut, since half of a credential would not be recognised

_APPLY: dict[str, Callable[[float, float], float]] = {
    "=": lambda _, value: value,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda total, value: total / value if value else math.nan,
}
# By episode id, since a credit function is given copies of the episodes that are stored.
_recorded: ContextVar[dict[str, list[Operation]] | None] = ContextVar("explanations", default=None)


def compared(expected: object, found: object) -> dict[str, Any]:
    """Return the part of a `Grade.info` that says what a grader wanted, and what it found."""
    return {"expected": stored_text(str(expected), MAX_COMPARED), "found": stored_text(str(found), MAX_COMPARED)}


def stored_text(text: str, limit: int) -> str:
    """Return a text without its credentials, and without its middle if it is over the limit."""
    if len(text) <= limit:
        return redact(text)
    half = limit // 2
    start = redact(text[: half + MARGIN])[:half]
    end = redact(text[-half - MARGIN :])[-half:]
    return f"{start}[{len(text) - limit} characters left out]{end}"


def result_of(operations: Sequence[Operation]) -> float:
    """Return the number that the operations lead to, or NaN if one of them has a value that was not finite."""
    total = 0.0
    for each in operations:
        total = _APPLY[each["op"]](total, math.nan if each["value"] is None else each["value"])
    return total


def operation(op: Operator, value: float, label: str) -> Operation:
    if op not in _APPLY:
        raise ValueError(f"the operator must be one of {' '.join(_APPLY)}, not {op!r:.20}")
    return Operation(op=op, value=float(value) if math.isfinite(value) else None, label=label)


def change_reward(episode: Episode, op: Operator, value: float, label: str) -> None:
    """Apply an operation to the reward that the grader gave, and record it in `reward_from`."""
    before = episode.reward or 0.0
    earlier = episode.reward_from
    if not earlier and episode.reward is not None:
        earlier = [operation("=", before, "The grader's reward")]
    episode.reward_from = [*earlier, operation(op, value, label)]
    episode.reward = _APPLY[op](before, value)


def explain(episode: Episode, op: Operator, value: float, label: str) -> None:
    """In a credit function, record one operation on the way from an episode's reward to its advantage.

    The way starts at the reward, with those of the episode's turns. `op` is "+", "-", "*", "/", or "=" to replace the
    number so far. If advantages vary by token, explain their mean. This changes nothing that is trained.
    """
    recorded = _recorded.get()
    new = operation(op, value, str(label))
    if recorded is not None and len(recorded.setdefault(episode.id, [])) < MAX_OPERATIONS:
        recorded[episode.id].append(new)


@contextmanager
def recording() -> Iterator[dict[str, list[Operation]]]:
    """Collect by episode id what `explain` is told inside the block. Outside one, `explain` records nothing."""
    recorded: dict[str, list[Operation]] = {}
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)
    operations = [each for of_episode in recorded.values() for each in of_episode]
    safe = {label: redact(label)[:MAX_LABEL] for label in {each["label"] for each in operations}}
    for each in operations:
        each["label"] = safe[each["label"]]
