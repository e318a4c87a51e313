"""Tasks whose final reply is graded, by a built-in grader, by the user's function, or by several of those."""

import asyncio
import copy
import inspect
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, model_validator

from atoll.core import objects, plugins
from atoll.core.blame import blame, in_a_client
from atoll.core.clock import time_limit
from atoll.core.environment import Environment, Grade, Session
from atoll.core.errors import Crash, EpisodeFailure, UserError
from atoll.core.records import Check, Episode, Message, Split, Task
from atoll.core.settings import REFERENCE, Reference, Settings, is_gym
from atoll.core.user_code import Call
from atoll.envs.base import Context
from atoll.envs.graders import choice, code, exact, gym, maths, workers
from atoll.envs.graders.trl import TrlReward
from atoll.envs.graders.weighted import SCORES, GradeFunction, Term, curve_names, weighted_sum
from atoll.envs.prompted import PromptedSettings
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
    grade: GradeFunction
    resources: AbstractAsyncContextManager[Any] = field(default_factory=nullcontext)  # kept open for the whole run


def _check_grader_name(grader: str) -> str:
    if grader not in TASK_CHECKS and not REFERENCE.fullmatch(grader):
        raise ValueError(f"there is no grader {grader!r}: use {', '.join(TASK_CHECKS)}, or your own as file.py:score")
    return grader


GraderName = Annotated[Reference, AfterValidator(_check_grader_name)]


class GraderSettings(Settings):
    """One of a list of graders."""

    kind: GraderName
    """One grader of a list: a built-in one, or your own."""
    weight: float = Field(default=1.0, ge=-1e9, le=1e9)
    """Its score is multiplied by this in the reward. With 0, it is only reported."""
    name: str | None = Field(default=None, min_length=1, max_length=80)
    """The name of its curve. By default, that of the grader or the function."""


class AnswerSettings(PromptedSettings):
    limits_its_time: ClassVar[bool] = True
    only_prompt: ClassVar[bool] = True

    kind: Literal["answer"] = "answer"
    """Tasks graded on the agent's final reply."""
    grader: GraderName | list[GraderSettings] = "exact"
    """The grader: `exact`, `math`, `choice`, `code`, `reasoning-gym` (default for its tasks), or `file.py:score`.
    The scores of a list of them are added up, and `threshold` then applies to the first one's score."""
    grader_timeout: float | None = Field(default=None, gt=0, le=86_400)
    """Seconds to grade one reply. By default 5 for `math` and `reasoning-gym`, 20 for `code`, and otherwise 60."""
    sandbox: Reference | None = None
    """Your own sandbox class, as `file.py:Name`, in which the `code` grader runs tests. By default, bubblewrap."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_gym_grader(cls, values: Any) -> Any:
        from_gym = isinstance(values, dict) and (is_gym(values.get("tasks")) or is_gym(values.get("eval_tasks")))
        return {"grader": gym.NAME, **values} if from_gym else values

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> "AnswerSettings":
        if self.judge_only and self.grader != "exact":
            raise ValueError("grader has no effect, since the judge gives the whole reward: set judge.only = false")
        if set(self.kinds) == {"exact"} and self.grader_timeout is not None:
            raise ValueError("grader_timeout has no effect with the exact grader")
        if self.sandbox is not None and "code" not in self.kinds:
            raise ValueError("sandbox has no effect without the code grader")
        if self.sandbox is not None and not REFERENCE.fullmatch(self.sandbox):
            raise ValueError("sandbox names your own class, as file.py:Name: leave it out for bubblewrap")
        sources = [source for source in (self.tasks, self.eval_tasks) if source]
        if self.columns and sources and all(map(is_gym, sources)):
            raise ValueError("columns has no effect on tasks from reasoning-gym")
        return self

    @model_validator(mode="after")
    def _check_list_of_graders(self) -> "AnswerSettings":
        if not any(grader.weight for grader in self.graders):
            raise ValueError("grader needs at least one grader whose weight is not 0")
        if len(set(self.grader_names)) < len(self.graders):
            raise ValueError(f"two graders have the same name: {', '.join(self.grader_names)}")
        return self

    @property
    def graders(self) -> list[GraderSettings]:
        return [GraderSettings.model_construct(kind=self.grader)] if isinstance(self.grader, str) else self.grader

    @property
    def kinds(self) -> list[str]:
        return [self.grader] if isinstance(self.grader, str) else [grader.kind for grader in self.grader]

    @property
    def grader_names(self) -> list[str]:
        return curve_names([vars(grader) for grader in self.graders])

    @property
    def extras(self) -> list[str]:
        return [kind for kind in ("math", "code", gym.NAME) if kind in self.kinds]

    @property
    def runs_python(self) -> bool:
        return "code" in self.kinds and not self.sandbox

    def read(self, source: str, split: Split) -> list[Task]:
        if not is_gym(source):
            return self._read_choices(source) if "choice" in self.kinds else super().read(source, split)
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
            tasks = choice.resolve_answers(tasks, read_other_split)
            if len(self.kinds) > 1:
                for task in tasks:
                    self.check_task(task)
        except ValueError as error:
            raise UserError(f"{objects.with_names(source)}: {error}") from None
        return tasks

    def check_task(self, task: Task) -> None:
        if self.judge_only:
            return
        for kind in self.kinds:
            if kind in TASK_CHECKS:
                TASK_CHECKS[kind](task)

    def is_success(self, grade: Grade) -> bool:
        """Of several graders the first decides, so that a bonus for style cannot make a wrong answer a success."""
        score = grade.reward if isinstance(self.grader, str) else grade.info[SCORES].get(self.grader_names[0])
        return score is not None and score >= self.threshold

    def grader_of(self, task: Task) -> str:
        description = self._describe_graders()
        return os.path.basename(description) if isinstance(self.grader, str) else description

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        if self.judge_only and not context.needs.processes:
            return []
        try:
            for kind in self.kinds:
                self._load_grader(kind, context)
                _require_columns(kind, tasks)
        except UserError as error:
            return [Check("grader", False, str(error))]
        return [Check("grader", True, self._describe_graders())]

    def _describe_graders(self) -> str:
        if isinstance(self.grader, str):
            return objects.with_names(self.grader)
        names = self.grader_names
        terms = [f"{grader.weight:g} × {name}" for grader, name in zip(self.graders, names, strict=True)]
        return f"{' + '.join(terms)}; a success is {self.threshold:g} or more from {names[0]}"

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        async with AsyncExitStack() as stack:
            stack.callback(workers.close)
            terms = []
            for settings, name in zip(self.graders, self.grader_names, strict=True):
                grader = self._load_grader(settings.kind, context)
                await stack.enter_async_context(grader.resources)
                terms.append(Term(name, settings.weight, grader.grade))
            grade = terms[0].grade if isinstance(self.grader, str) else partial(weighted_sum, terms)
            yield AnswerEnvironment(self, grade)

    def _load_grader(self, kind: str, context: Context) -> LoadedGrader:
        if context.needs.processes:
            raise UserError('this agent runs inside a sandbox, and an environment of kind "answer" has none')
        if kind == "exact":
            return LoadedGrader(_of_reply(exact.grade))
        if kind == "math":
            return LoadedGrader(_of_reply(partial(maths.grade, seconds=self.grader_timeout or maths.SECONDS)))
        if kind == gym.NAME:
            return LoadedGrader(_of_reply(partial(gym.grade, seconds=self.grader_timeout or gym.SECONDS)))
        if kind == "code":
            sandboxes = Sandboxes(code.sandbox_kind(self.sandbox))
            tester = code.Tester(sandboxes, self.grader_timeout or code.SECONDS)
            return LoadedGrader(_of_reply(tester), resources=sandboxes)
        function = choice.grade if kind == "choice" else plugins.load(kind)
        return LoadedGrader(_own_grader(function, objects.with_names(kind), self.grader_timeout or DEFAULT_SECONDS))

    def opening(self, task: Task) -> list[Message]:
        """Return the messages that start an episode. Two graders add what the model must know to answer."""
        messages = super().opening(task)
        if "code" in self.kinds:
            messages = code.add_starter_code(task, messages)
        if "choice" in self.kinds:
            messages = choice.add_options(task, messages)
        return messages


def _of_reply(grade: Callable[[Task, str], Awaitable[float | Grade]]) -> GradeFunction:
    return lambda task, reply, episode: grade(task, reply)


def _require_columns(kind: str, tasks: list[Task]) -> None:
    """Raise `UserError` if a TRL reward function has an argument that the tasks cannot give."""
    function = None if kind in TASK_CHECKS else plugins.load(kind)
    if tasks and isinstance(function, TrlReward) and (missing := function.missing_columns(tasks)):
        raise UserError(f"{function.__name__} needs `{missing[0]}`, and no task has a column of that name")


def _own_grader(function: Callable[..., Any], name: str, seconds: float) -> GradeFunction:
    """Check the user's function. One that has a parameter `episode` is given a copy of the episode too."""
    parameters: Any = ()
    with suppress(TypeError, ValueError):  # that is reported below
        parameters = inspect.signature(function).parameters
    if "completions" in parameters or "completion_ids" in parameters:
        raise UserError(f"{name} takes a batch, as TRL's reward functions do: give atoll.from_trl({name}) in its place")
    wants_episode = "episode" in parameters
    keywords = {"episode": None} if wants_episode else {}
    if why := plugins.signature_error(function, "task", "reply", **keywords):
        raise UserError(f"{name} must take two arguments, (task, reply): {why}")

    def grade(task: Task, reply: str, episode: Episode) -> Awaitable[float | Grade]:
        bound = partial(function, episode=copy.deepcopy(episode)) if wants_episode else function
        return _call_grader(bound, seconds, task, reply)

    return grade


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
        if math.isfinite(score.reward if isinstance(score, Grade) else score):
            return score if isinstance(score, Grade) else float(score)
    raise Crash("grader", f"it returned {score!r:.80}, not a finite number")


@dataclass(frozen=True)
class AnswerEnvironment:
    settings: AnswerSettings
    grade: GradeFunction

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        yield AnswerSession(self, task)


class AnswerSession(Session):
    def __init__(self, environment: AnswerEnvironment, task: Task) -> None:
        self.messages = environment.settings.opening(task)
        self._grade = environment.grade
        self._task = task

    async def grade(self, reply: str, episode: Episode) -> float | Grade:
        return await self._grade(self._task, reply, episode)
