"""Tasks whose final reply is graded, by a built-in grader or by the user's function."""

import asyncio
import copy
import inspect
import math
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from pydantic import Field, field_validator, model_validator

from atoll.core import plugins
from atoll.core.environment import Environment, Grader, Session
from atoll.core.errors import EpisodeFailure, UserError, describe
from atoll.core.records import Check, Episode, Task
from atoll.core.settings import REFERENCE, Reference
from atoll.envs.aside import call_aside
from atoll.envs.base import Context, EnvSettings

_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")


async def exact(task: Task, reply: str) -> float:
    """1 if the reply is the answer, apart from white space around it. Numbers compare by value."""
    answer, reply = task.data["answer"], reply.strip()
    if isinstance(answer, bool):
        return float(reply.lower() == str(answer).lower())
    answer = str(answer).strip()
    if _NUMBER.fullmatch(answer) and _NUMBER.fullmatch(reply):
        return float(Decimal(answer) == Decimal(reply))
    return float(reply == answer)


GRADERS: dict[str, Grader] = {"exact": exact}


class AnswerSettings(EnvSettings):
    kind: Literal["answer"] = "answer"
    """Tasks graded on the agent's final reply."""
    grader: Reference = "exact"
    """`exact`, or your own `score(task, reply) -> float` as `file.py:score`, plain or async."""
    grader_timeout: float | None = Field(default=None, gt=0)
    """Seconds that your own grader may take on one reply. By default 60."""
    system: str | None = None
    """The system prompt, for tasks whose prompt is a string."""

    @field_validator("grader")
    @classmethod
    def _known(cls, grader: str) -> str:
        if grader not in GRADERS and not REFERENCE.fullmatch(grader):
            raise ValueError(f"there is no grader {grader!r}: use {', '.join(GRADERS)}, or your own as file.py:score")
        return grader

    @model_validator(mode="after")
    def _effective(self) -> "AnswerSettings":
        if self.grader == "exact" and self.grader_timeout is not None:
            raise ValueError("grader_timeout has no effect with the exact grader")
        return self

    def check_task(self, task: Task) -> None:
        answer = task.data.get("answer")
        if self.grader in GRADERS and not (isinstance(answer, str | int | float) and str(answer).strip()):
            raise ValueError(f"the {self.grader} grader needs `answer`, as text or a number")

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        try:
            self._load(context)
        except UserError as error:
            return [Check("grader", False, str(error))]
        return [Check("grader", True, self.grader)]

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        yield AnswerEnvironment(self._load(context), self.grader_timeout or 60.0, self.system)

    def _load(self, context: Context) -> Grader:
        if context.needs.processes:
            raise UserError('this agent runs inside a sandbox, and an environment of kind "answer" has none')
        grader: Grader = GRADERS.get(self.grader) or plugins.load(self.grader)
        try:
            inspect.signature(grader).bind("task", "reply")
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.grader} must take two arguments, (task, reply): {error}") from None
        return grader


@dataclass(frozen=True)
class AnswerEnvironment:
    grader: Grader
    timeout: float
    system: str | None

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        yield AnswerSession(self, task)


class AnswerSession(Session):
    def __init__(self, environment: AnswerEnvironment, task: Task) -> None:
        self.messages = task.messages(environment.system)
        self._environment, self._task = environment, task

    async def grade(self, reply: str, episode: Episode) -> float:
        try:
            async with asyncio.timeout(self._environment.timeout) as limit:
                # A copy, so that a grader that changes the row cannot change its siblings' rewards.
                grader = self._environment.grader
                score = await (plugins.call if grader is exact else call_aside)(
                    grader, copy.deepcopy(self._task), reply
                )
        except Exception as error:
            late = f"it gave no score within {self._environment.timeout:g} s"
            raise EpisodeFailure("grader", late if limit.expired() else describe(error)) from error
        try:
            if math.isfinite(score):
                return float(score)
        except (TypeError, ValueError, OverflowError):
            pass
        raise EpisodeFailure("grader", f"it returned {score!r:.80}, not a finite number")
