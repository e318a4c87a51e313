"""Use a reward function that was written for TRL's `GRPOTrainer` as a grader. This needs no part of TRL."""

import inspect
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from atoll.core.errors import UserError
from atoll.core.objects import name_of
from atoll.core.records import Episode, Task, Turn
from atoll.envs.graders.weighted import NoScore
from atoll.tasks.formats import standard_key

UNKNOWN_ID = -1
_FROM_TRAINER = ("prompts", "completions", "completion_ids", "log_extra", "log_metric")
_CONVERSATIONS = re.compile(r"(?i)list\[(\w+\.)?list\[")  # in the annotation `list[list[dict[str, str]]]`


def from_trl(function: Callable[..., Any], *, conversational: bool | None = None) -> "TrlReward":
    """Return a grader that calls a TRL reward function, plain or async, with a batch of one completion.

    With `conversational`, prompts and completions are lists of messages, and otherwise text. By default they are
    messages if the task's prompt is, as in TRL, or if the function's annotation of `completions` asks for them.
    """
    if not callable(function) or hasattr(function, "state_dict"):
        raise UserError("from_trl takes a reward function. To use a reward model, call it in a function of your own")
    completions = inspect.signature(function).parameters.get("completions")
    if conversational is None and completions and _CONVERSATIONS.search(str(completions.annotation)):
        conversational = True
    return TrlReward(function, conversational)


@dataclass(frozen=True)
class TrlReward:
    function: Callable[..., Any]
    conversational: bool | None

    @property
    def __name__(self) -> str:
        return name_of(self.function)

    def __call__(self, task: Task, reply: str, *, episode: Episode | None = None) -> float | Awaitable[float]:
        rewards = self.function(**self._arguments(task, reply, episode))
        return _await_score(rewards) if inspect.isawaitable(rewards) else _score(rewards)

    def missing_columns(self, tasks: Sequence[Task]) -> list[str]:
        """Return the function's required arguments that none of the tasks has a column for."""
        return [name for name in self._columns() if not any(standard_key(name) in task.data for task in tasks)]

    def _columns(self) -> list[str]:
        parameters = inspect.signature(self.function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        return [each.name for each in named if each.default is each.empty and each.name not in _FROM_TRAINER]

    def _arguments(self, task: Task, reply: str, episode: Episode | None) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters
        row = dict.fromkeys(self._columns())  # a task has no key for a null, and TRL would pass None
        row |= {name: value for name, value in task.data.items() if name not in ("prompt", "completion")}
        row |= {name: task.data[standard_key(name)] for name in parameters if standard_key(name) in task.data}

        text = _sampled_text(reply, episode)
        as_messages = not isinstance(task.prompt, str) if self.conversational is None else self.conversational
        row["prompts"] = task.messages() if as_messages else task.prompt
        row["completions"] = [{"role": "assistant", "content": text}] if as_messages else text
        if episode:
            turns = [turn for turn in episode.turns if turn.used and turn.kind == "act"]
            row["completion_ids"] = [token for turn in turns for token in _completion_ids(turn)]

        arguments = {name: [value] for name, value in row.items()} | {"log_extra": _ignore, "log_metric": _ignore}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in parameters}


def _completion_ids(turn: Turn) -> list[int]:
    """A hosted model gives only the number of its tokens. As many stand-ins keep a reward for length right."""
    return [UNKNOWN_ID] * turn.completion_tokens if turn.usage else turn.completion_ids


def _sampled_text(reply: str, episode: Episode | None) -> str:
    """Return the reply with its reasoning, which a grader's `reply` leaves out and TRL's format rewards look for."""
    for turn in reversed(episode.turns if episode else ()):
        if turn.used and turn.kind == "act":
            is_this_turn = turn.reply is not None and (turn.reply.get("content") or "") == reply
            return turn.text if is_this_turn else reply  # an agent may return an answer of its own
    return reply


def _ignore(*arguments: Any, **keywords: Any) -> None:
    """Stands in for the trainer's logging functions."""


async def _await_score(rewards: Awaitable[Any]) -> float:
    return _score(await rewards)


def _score(rewards: Any) -> float:
    if not hasattr(rewards, "__len__") or len(rewards) != 1:
        raise ValueError(f"a TRL reward function returns one reward for each completion, and not {rewards!r:.80}")
    (reward,) = rewards
    if reward is None or math.isnan(reward):  # TRL reads both as "does not apply"
        raise NoScore("grader", "the reward function returned None")
    return float(reward)
