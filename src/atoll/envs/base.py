"""What every `[[envs]]` table has, and what the run asks of it."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import Field

from atoll.core.environment import Environment
from atoll.core.records import Check, Split, Task
from atoll.core.sandbox import Needs
from atoll.core.settings import Free, Input, Settings, Source, Unscored
from atoll.gateway.render import Renderer
from atoll.tasks.read import read_tasks


@dataclass(frozen=True)
class Context:
    """What an environment may know of the run."""

    concurrency: int  # episodes at once, at most
    needs: Needs = field(default_factory=Needs)
    key: bytes = b""  # signs evidence; no sandbox may see it


@dataclass(frozen=True)
class Surroundings:
    """What an environment's settings may need to know of the rest of the recipe, to refuse what does not fit."""

    envs: Sequence["EnvSettings"]  # all of them, with this one
    copies: int  # how often each is started at once: in every rollout worker of every island
    repeatable: bool
    max_turns: int


@dataclass(frozen=True)
class RowFormat:
    """What the algorithm and the model ask of rows that are finished episodes."""

    paired: bool  # a chosen and a rejected answer
    offline: bool  # training rows must have their answers, since none are sampled
    renderer: Renderer
    context: int  # tokens


class EnvSettings(Settings):
    """A kind of environment subclasses this, sets `kind`, and defines `start`. All else has a default."""

    signed: ClassVar[bool] = False  # whether each reward comes with evidence, signed under `Context.key`
    only_prompt: ClassVar[bool] = False  # whether the policy meets nothing of a row but its prompt, images and files
    has_steps: ClassVar[bool] = False  # whether a session has `next_step()`, which may give the agent more to do
    limits_its_time: ClassVar[bool] = False  # if not, `agent.timeout` also limits its set-up, grading and tear-down
    needs_vision: ClassVar[bool] = False  # whether its observations are images
    graded_by_agent: ClassVar[bool] = False  # whether the agent is given the whole row, and reports the reward
    has_episodes: ClassVar[bool] = False  # whether its rows are finished episodes, which `rows` reads, and not tasks
    path_column: ClassVar[str | None] = None  # the key of `Task.data` with a file or folder that a worker must have
    idle_tasks: ClassVar[int] = 16  # on how many tasks `atoll doctor` tries replies that do no work

    kind: str
    """Which environment."""
    name: str | None = None
    """Its name in episodes and reports. By default, its kind."""
    tasks: Unscored[Input[Source | None]] = None
    """The training tasks: a file, `hub:OWNER/NAME[:CONFIG]:SPLIT`, or a function that yields rows."""
    eval_tasks: Free[Unscored[Input[Source | None]]] = None
    """The held-out tasks. Without them there is no evaluation."""
    columns: Unscored[dict[str, str] | None] = None
    """Where the rows name a key otherwise, such as `{ prompt = "question", answer = "reward_model.ground_truth" }`."""
    weight: Unscored[float | None] = Field(default=None, ge=1e-9, le=1e9)
    """Its share of the tasks that the minimums leave in a step. By default 1, or if none is set, its count of tasks."""
    minimum: Unscored[int | None] = Field(default=None, ge=0)
    """Its tasks in every step, at least."""
    threshold: Free[float] = 1.0
    """The reward at which an episode counts as a success."""

    @property
    def extras(self) -> list[str]:
        """The extras of atoll that it needs, which a cloud job installs."""
        return []

    @property
    def runs_python(self) -> bool:
        """Whether it runs model-written Python, for which a cloud job must have bubblewrap and the system's Python."""
        return False

    def check_recipe(self, surroundings: Surroundings) -> None:
        """Raise `ValueError` if these settings do not fit the rest of the recipe."""

    def read(self, source: str, split: Split) -> list[Task]:
        """Read and check a task set. Raises `UserError`."""
        return read_tasks(source, self.check_task, columns=self.columns)

    def rows(self, source: str, split: Split, wanted: RowFormat) -> list[Task]:
        """With `has_episodes`, read the rows in place of `read`. Raises `UserError`."""
        return []

    def preflight(self, source: str, split: Split, paired: bool) -> list[Task]:
        """Check a local task set as far as can be done without the model, before a cloud machine is rented."""
        return self.read(source, split)

    def check_task(self, task: Task) -> None:
        """Raise `ValueError` if this environment cannot run the task."""

    def content(self, task: Task) -> Any:
        """What makes the task the one that it is: neither its id, nor where its files lie."""
        return task.prompt, {key: value for key, value in task.data.items() if key != "id"}, *task.images

    def findings(self, train: list[Task]) -> list[str]:
        """What the report must say about training on these tasks."""
        return []

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        """Whether this machine can run the tasks. A run shows these, and starts only if all are ok."""
        return []

    def trial(self, tasks: list[Task]) -> list[Check]:
        """Further checks for `atoll doctor` alone, of what may fail during a run without stopping it."""
        return []

    @abstractmethod
    def start(self, context: Context) -> AbstractAsyncContextManager[Environment]:
        """The environment, for the length of a run. Raises `UserError` going in, `RunError` if something is left."""
