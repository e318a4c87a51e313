"""Tasks whose final reply is graded, by a built-in grader or by the user's function."""

import asyncio
import copy
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from atoll.core import plugins
from atoll.core.blame import blame, in_a_client
from atoll.core.clock import time_limit
from atoll.core.environment import Environment, Grade, Session
from atoll.core.errors import Crash, EpisodeFailure, UserError
from atoll.core.records import Check, Episode, Message, Split, Task
from atoll.core.settings import REFERENCE, Reference, is_gym
from atoll.core.user_code import Call
from atoll.envs.base import Context, EnvSettings
from atoll.envs.graders import choice, code, exact, gym, maths, workers
from atoll.sandbox.local import Sandboxes
from atoll.tasks.read import read_tasks

DEFAULT_SECONDS = 60.0  # the time limit of a grader that has no default of its own

# For each built-in grader, the function that raises `ValueError` for a task which it cannot grade.
TASK_CHECKS: dict[str, Callable[[Task], object]] = {
    "exact": exact.check,
    "math": maths.check,
    "choice": choice.read,
    "code": code.read,
    gym.NAME: gym.check,
}


@dataclass(frozen=True)
class LoadedGrader:
    grade: Callable[[Task, str], Awaitable[float | Grade]]
    resources: AbstractAsyncContextManager[Any] = field(default_factory=nullcontext)  # kept open for the whole run


class AnswerSettings(EnvSettings):
    limits_its_time: ClassVar[bool] = True
    only_prompt: ClassVar[bool] = True

    kind: Literal["answer"] = "answer"
    """Tasks graded on the agent's final reply."""
    grader: Reference = "exact"
    """The grader: `exact`, `math`, `choice`, `code`, `reasoning-gym` (default for its tasks), or `file.py:score`."""
    grader_timeout: float | None = Field(default=None, gt=0, le=86_400)
    """Seconds to grade one reply. By default 5 for `math` and `reasoning-gym`, 20 for `code`, and otherwise 60."""
    system: str | None = None
    """The system prompt, for tasks whose prompt is a string."""
    sandbox: Reference | None = None
    """Your own sandbox class, as `file.py:Name`, in which the `code` grader runs tests. By default, bubblewrap."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_gym_grader(cls, values: Any) -> Any:
        from_gym = isinstance(values, dict) and (is_gym(values.get("tasks")) or is_gym(values.get("eval_tasks")))
        return {"grader": gym.NAME, **values} if from_gym else values

    @field_validator("grader")
    @classmethod
    def _check_grader_name(cls, grader: str) -> str:
        if grader not in TASK_CHECKS and not REFERENCE.fullmatch(grader):
            raise ValueError(
                f"there is no grader {grader!r}: use {', '.join(TASK_CHECKS)}, or your own as file.py:score"
            )
        return grader

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> "AnswerSettings":
        if self.grader == "exact" and self.grader_timeout is not None:
            raise ValueError("grader_timeout has no effect with the exact grader")
        if self.sandbox is not None and self.grader != "code":
            raise ValueError("sandbox has no effect without the code grader")
        if self.sandbox is not None and not REFERENCE.fullmatch(self.sandbox):
            raise ValueError("sandbox names your own class, as file.py:Name: leave it out for bubblewrap")
        sources = [source for source in (self.tasks, self.eval_tasks) if source]
        if self.columns and sources and all(map(is_gym, sources)):
            raise ValueError("columns has no effect on tasks from reasoning-gym")
        return self

    @property
    def extras(self) -> list[str]:
        return [self.grader] if self.grader in ("math", "code", gym.NAME) else []

    @property
    def runs_python(self) -> bool:
        return self.grader == "code" and not self.sandbox

    def read(self, source: str, split: Split) -> list[Task]:
        if not is_gym(source):
            return self._read_choices(source) if self.grader == "choice" else super().read(source, split)
        tasks = gym.read(source, split)
        for task in tasks:
            try:
                self.check_task(task)
            except ValueError as error:
                raise UserError(f"{source}, task {task.id}: {error}") from None
        return tasks

    def _read_choices(self, source: str) -> list[Task]:
        """Read multiple-choice tasks. The other split may be needed to tell how the answer column is meant."""

        def read_rows(path: str) -> list[Task]:
            return read_tasks(path, choice.readings, columns=self.columns)

        def read_other_split() -> list[Task]:
            found = []
            for other in (self.tasks, self.eval_tasks):
                if other and other != source:
                    with suppress(UserError):  # an evaluation does not need the training file
                        found += read_rows(other)
            return found

        tasks = read_rows(source)
        try:
            return choice.resolve_answers(tasks, read_other_split)
        except ValueError as error:
            raise UserError(f"{source}: {error}") from None

    def check_task(self, task: Task) -> None:
        if self.grader in TASK_CHECKS:
            TASK_CHECKS[self.grader](task)

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        try:
            self._load_grader(context)
        except UserError as error:
            return [Check("grader", False, str(error))]
        return [Check("grader", True, self.grader)]

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        try:
            grader = self._load_grader(context)
            async with grader.resources:
                yield AnswerEnvironment(self, grader)
        finally:
            workers.close()

    def _load_grader(self, context: Context) -> LoadedGrader:
        if context.needs.processes:
            raise UserError('this agent runs inside a sandbox, and an environment of kind "answer" has none')
        if self.grader == "exact":
            return LoadedGrader(exact.grade)
        if self.grader == "math":
            return LoadedGrader(partial(maths.grade, seconds=self.grader_timeout or maths.SECONDS))
        if self.grader == gym.NAME:
            return LoadedGrader(partial(gym.grade, seconds=self.grader_timeout or gym.SECONDS))
        if self.grader == "code":
            sandboxes = Sandboxes(code.sandbox_kind(self.sandbox))
            return LoadedGrader(code.Tester(sandboxes, self.grader_timeout or code.SECONDS), resources=sandboxes)
        function = choice.grade if self.grader == "choice" else plugins.load(self.grader)
        if why := plugins.signature_error(function, "task", "reply"):
            raise UserError(f"{self.grader} must take two arguments, (task, reply): {why}")
        return LoadedGrader(partial(_call_grader, function, self.grader_timeout or DEFAULT_SECONDS))

    def opening(self, task: Task) -> list[Message]:
        """Return the messages that start an episode. Two graders add what the model must know to answer."""
        messages = task.messages(self.system)
        if self.grader == "code":
            return code.add_starter_code(task, messages)
        if self.grader == "choice":
            return choice.add_options(task, messages)
        return messages


async def _call_grader(function: Callable[..., Any], seconds: float, task: Task, reply: str) -> float | Grade:
    """Call a grading function away from the run's event loop, within a time limit."""
    call = Call(patience=seconds)
    # The grader gets a copy, so that it cannot change the rewards of the group's other episodes by changing the row.
    scoring = asyncio.create_task(call(function, copy.deepcopy(task), reply))
    try:
        async with time_limit(seconds):
            await asyncio.wait([scoring])
    except TimeoutError:
        too_late = f"it gave no score within {seconds:g} s"
        if in_a_client(call.stack()):
            raise EpisodeFailure("grader", f"{too_late}, as it was waiting for a service") from None
        raise Crash("grader", too_late) from None
    finally:
        scoring.cancel()
    if error := scoring.exception():
        raise blame("grader", error) from error
    return _checked_score(scoring.result())


def _checked_score(score: Any) -> float | Grade:
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(score, Grade):
            return score
        if math.isfinite(score):
            return float(score)
    raise Crash("grader", f"it returned {score!r:.80}, not a finite number")


@dataclass(frozen=True)
class AnswerEnvironment:
    settings: AnswerSettings
    grader: LoadedGrader

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        yield AnswerSession(self, task)


class AnswerSession(Session):
    def __init__(self, environment: AnswerEnvironment, task: Task) -> None:
        self.messages = environment.settings.opening(task)
        self._grader = environment.grader
        self._task = task

    async def grade(self, reply: str, episode: Episode) -> float | Grade:
        return await self._grader.grade(self._task, reply)
