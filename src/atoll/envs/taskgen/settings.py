"""The `[[envs]]` tables for writing tasks, and for training on what was written."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from atoll.core.environment import Environment
from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.records import Check, Task
from atoll.core.settings import Free, LocalPath, Source, Unscored, is_url
from atoll.core.threads import run_async
from atoll.envs.base import Context, EnvSettings, Surroundings
from atoll.envs.shell_tasks import turn_limit
from atoll.envs.taskgen.gate import static_faults
from atoll.envs.taskgen.proposer import ACCEPTED, ProposerEnvironment
from atoll.envs.taskgen.solver import SolverEnvironment
from atoll.envs.taskgen.workspace import ORIGINAL, Contents, Workspace, read_database, read_folder
from atoll.sandbox.limits import Limits
from atoll.sandbox.local import Sandboxes, choose

DOCTOR_TASKS = 10  # `doctor` runs the verifiers of this many tasks.
OUTPUT_BYTES = 4000  # The limit on a command's output. A verifier's result, as JSON, always fits.


class WorkspaceSettings(EnvSettings):
    """The keys that both kinds have."""

    limits_its_time: ClassVar[bool] = True

    database: Free[Unscored[Source | None]] = None
    """The database that the tasks are about: a SQLite file, a `.sql` script, or a function that returns a script."""
    folder: Free[Unscored[LocalPath | None]] = None
    """A folder of files that the tasks are about, in place of a database."""
    solver_example: list[str] | None = None
    """A worked example that opens each attempt at a task: the user's messages and the replies, in turn."""

    @model_validator(mode="after")
    def _check_workspace(self) -> Self:
        if bool(self.database) == bool(self.folder):
            raise ValueError("set either database or folder: what the tasks are about")
        if len(self.solver_example or ()) % 2:
            raise ValueError("solver_example needs a reply to each message")
        if is_url(self.database):
            raise ValueError("database must be on this machine, and not a URL")
        return self

    @property
    def runs_python(self) -> bool:
        return True

    def _read_contents(self) -> Contents:
        return read_database(self.database) if self.database else read_folder(self.folder or "")

    @cached_property
    def _contents_hash(self) -> str:
        return self._read_contents().hash

    def content(self, task: Task) -> Any:
        return super().content(task), self._contents_hash

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        try:
            return run_async(self._examine(context, tasks))
        except (UserError, EpisodeFailure) as error:
            return [Check(self.kind, False, str(error))]

    async def _examine(self, context: Context, tasks: list[Task]) -> list[Check]:
        async with self._open_workspace(context) as workspace:
            score, why = await workspace.verify_untouched("def verify(state, answer): return 0")
            if score is None:
                return [Check(self.kind, False, f"verifiers need /usr/bin/python3 (apt install python3): {why}")]
            if problem := await self._find_task_problem(workspace, tasks):
                return [Check(self.kind, False, problem)]
            return [Check(self.kind, True, f"in bubblewrap, on {workspace.contents.outline:.200}")]

    async def _find_task_problem(self, workspace: Workspace, tasks: list[Task]) -> str | None:
        """Return why the tasks do not suit the workspace, if they do not."""
        return None

    def _solver(self, workspace: Workspace) -> SolverEnvironment:
        return SolverEnvironment(workspace, self.solver_example or [])

    @asynccontextmanager
    async def _open_workspace(self, context: Context) -> AsyncIterator[Workspace]:
        contents = self._read_contents()
        kind, _ = choose("bubblewrap", context.needs)
        with contents.snapshot() as snapshot:
            needs = replace(context.needs, mounts={**context.needs.mounts, ORIGINAL: snapshot})
            async with Sandboxes(kind, Limits(output=OUTPUT_BYTES), needs) as sandboxes:
                yield Workspace(contents, sandboxes)


class TaskgenSettings(WorkspaceSettings):
    kind: Literal["taskgen"] = "taskgen"
    """The policy writes a task and its verifier. Each row's prompt says what kind of task is wanted."""
    threshold: Free[float] = ACCEPTED
    """The reward at which an episode counts as a success. By default, that of any accepted task."""
    solver_rollouts: int = Field(default=4, ge=1, le=64)
    """The number of attempts at each accepted task without a hint. As many again are made with one."""
    solver_turns: int | None = Field(default=None, ge=1)
    """The most turns in each attempt. By default, and at most, `agent.max_turns`."""
    variance_weight: float = Field(default=1.0, ge=0)
    """The weight, in the reward, of the variance of the scores without a hint."""

    @model_validator(mode="after")
    def _refuse_unused_variance_weight(self) -> Self:
        if self.solver_rollouts == 1 and self.variance_weight != 1:
            raise ValueError("variance_weight has no effect with solver_rollouts = 1")
        return self

    def grader_of(self, task: Task) -> str:
        return "the checks of the proposed task, and then the policy's attempts at it"

    def check_recipe(self, surroundings: Surroundings) -> None:
        if self.solver_turns and self.solver_turns > surroundings.max_turns:
            raise ValueError("solver_turns has no effect above agent.max_turns")

    def check_task(self, task: Task) -> None:
        if "verifier" in task.data:
            raise ValueError('this task has its verifier already: to train on it, set kind = "generated"')

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        async with self._open_workspace(context) as workspace:
            yield ProposerEnvironment(
                self._solver(workspace), self.solver_rollouts, self.solver_turns, self.variance_weight
            )


class GeneratedSettings(WorkspaceSettings):
    kind: Literal["generated"] = "generated"
    """Tasks that are graded by a `verifier`, as `taskgen` writes them."""

    def check_task(self, task: Task) -> None:
        verifier = task.data.get("verifier")
        if not isinstance(verifier, str):
            raise ValueError("a generated task needs `verifier`, the Python source of a function `verify`")
        if faults := static_faults(verifier):
            raise ValueError(f"in `verifier`, {faults[0]}")
        turn_limit(task)

    def grader_of(self, task: Task) -> str:
        return "the task's verifier"

    async def _find_task_problem(self, workspace: Workspace, tasks: list[Task]) -> str | None:
        for task in tasks[:DOCTOR_TASKS]:
            score, feedback = await workspace.verify_untouched(task.data["verifier"])
            if score != 0:
                fault = "passes with no work done" if score else f"breaks ({feedback})"
                return f"task {task.id}'s verifier {fault}: was it written for {self.database or self.folder}?"
        return None

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        async with self._open_workspace(context) as workspace:
            yield self._solver(workspace)
