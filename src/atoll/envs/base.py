"""The base class of every kind of environment. Read this to add one.

An environment has three layers, each of which lives for a shorter time than the one before:

1. Its settings, a subclass of `EnvSettings`, are one `[[envs]]` table of the recipe. They read and check the tasks.
2. `settings.start(context)` gives an `Environment`, which lasts for the run. It owns what the episodes share.
3. `environment.open(task)` gives a `Session`, which lasts for one episode. It answers the agent, and grades it.

`core/environment.py` defines the last two. The smallest whole environment is:

    class EchoSettings(EnvSettings):
        kind: Literal["echo"] = "echo"

        @asynccontextmanager
        async def start(self, context: Context) -> AsyncIterator[Environment]:
            yield EchoEnvironment()

    class EchoEnvironment:
        @asynccontextmanager
        async def open(self, task: Task) -> AsyncIterator[Session]:
            yield EchoSession(task)

    class EchoSession(Session):
        def __init__(self, task: Task) -> None:
            self.messages = task.messages()
            self.task = task

        async def grade(self, reply: str, episode: Episode) -> float:
            return float(reply == self.task.prompt)

Add the settings class to `ENVS` in `config/kinds.py`, and recipes can say `kind = "echo"`. The types in
`core/settings.py` mark the keys that are files, secrets, or free to change when a run resumes.
"""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import Field

from atoll.core.environment import Environment, Grade
from atoll.core.records import Check, Split, Task
from atoll.core.sandbox import Needs
from atoll.core.settings import Free, Input, Settings, Source, Unscored
from atoll.envs.judge.settings import JudgeSettings
from atoll.gateway.render import Renderer
from atoll.tasks.read import read_tasks


@dataclass(frozen=True)
class Context:
    """What the run tells an environment when it starts or checks it."""

    concurrency: int  # the most episodes that will be open at once
    needs: Needs = field(default_factory=Needs)  # what the agent needs from a sandbox
    key: bytes = b""  # The run signs rewards with this key, so no sandbox may see it.


@dataclass(frozen=True)
class Surroundings:
    """The rest of the recipe, as far as `EnvSettings.check_recipe` needs to know it."""

    envs: Sequence["EnvSettings"]  # every environment of the recipe, including the one that is checked
    copies: int  # how many copies of each environment run at once: one in every rollout worker of every island
    repeatable: bool
    max_turns: int  # the recipe's `agent.max_turns`


@dataclass(frozen=True)
class RowFormat:
    """What the algorithm and the model require of the rows that `EnvSettings.rows` reads."""

    paired: bool  # Each row must have a chosen and a rejected answer.
    offline: bool  # Training rows must have their answers, since the algorithm samples none.
    renderer: Renderer  # the model's chat template and tokenizer
    context: int  # the most tokens that a row may take


class EnvSettings(Settings):
    """One `[[envs]]` table of a recipe.

    A subclass must give `kind` a default and define `start`. Most also define `check_task`. Everything else has a
    default that suits a simple environment. Each field's docstring is its entry in docs/keys.md.
    """

    # The class variables describe a kind of environment to the rest of atoll. A recipe cannot set them.

    # Set this if the environment puts its own time limits on set-up, grading and tear-down. Otherwise `agent.timeout`
    # limits them too.
    limits_its_time: ClassVar[bool] = False
    # Set this if the policy sees nothing of a task but its prompt, images and files. The search for held-out tasks
    # that are also trained on can then ignore the other columns.
    only_prompt: ClassVar[bool] = False
    # Set this if observations are images. A model that cannot see is then refused.
    needs_vision: ClassVar[bool] = False
    # Set this if sessions have `async next_step() -> bool`, which may give the agent more to do after its answer.
    has_steps: ClassVar[bool] = False
    # Set this if each reward comes with evidence that is signed with `Context.key`. See `core/evidence.py`.
    signed: ClassVar[bool] = False
    # Set this if the agent is given the task's whole row, and reports the reward itself.
    graded_by_agent: ClassVar[bool] = False
    # Set this if the rows are finished episodes and not tasks. The run then reads them with `rows`.
    has_episodes: ClassVar[bool] = False
    # If a key of `Task.data` names a file or folder, name that key here. Rollout workers then get a copy.
    path_column: ClassVar[str | None] = None
    # `atoll doctor` checks on this many tasks that a reply which does no work earns no reward.
    idle_tasks: ClassVar[int] = 16

    kind: str
    """The kind of environment."""
    name: str | None = None
    """The environment's name in episodes and reports. By default, its kind."""
    tasks: Unscored[Input[Source | None]] = None
    """The training tasks: a file, `hub:OWNER/NAME[:CONFIG]:SPLIT`, a function that yields rows, or in Python a list."""
    eval_tasks: Free[Unscored[Input[Source | None]]] = None
    """The held-out tasks. If no environment has any, some of `tasks` are held out."""
    hold_out: Unscored[int | None] = Field(default=None, ge=0)
    """How many of `tasks` to hold out. With no `eval_tasks`, by default a fifth of 50 or more, and at most 200."""
    columns: Unscored[dict[str, str] | None] = None
    """The rows' own names for atoll's keys, such as `{ prompt = "question", answer = "reward_model.ground_truth" }`."""
    weight: Unscored[float | None] = Field(default=None, ge=1e-9, le=1e9)
    """Its share of a step's tasks, after each `minimum` is met. By default 1, or its task count if no weight is set."""
    minimum: Unscored[int | None] = Field(default=None, ge=0)
    """The least number of its tasks in every step."""
    threshold: Free[float] = 1.0
    """The reward at which an episode counts as a success."""
    judge: JudgeSettings | None = None
    """With this table, another model scores each episode, and that score is the reward or a part of it."""

    @property
    def judge_only(self) -> bool:
        """True if a judge gives the whole reward, so that `Session.grade` is never called."""
        return self.judge is not None and self.judge.only

    @abstractmethod
    def start(self, context: Context) -> AbstractAsyncContextManager[Environment]:
        """Start the environment for a whole run, and stop it on the way out.

        Raise `UserError` if it cannot start, and `RunError` if something that it started cannot be stopped.
        """

    # Reading the tasks. This happens before any model loads.

    def read(self, source: str, split: Split) -> list[Task]:
        """Read `tasks` or `eval_tasks`, calling `check_task` on each. Raise `UserError` if the set cannot be used."""
        return read_tasks(source, self.check_task, columns=self.columns)

    def check_task(self, task: Task) -> None:
        """Raise `ValueError` if this environment cannot run the task. The user sees the message and the row's place."""

    def rows(self, source: str, split: Split, wanted: RowFormat) -> list[Task]:
        """Read finished episodes, for a kind that sets `has_episodes`. Raise `UserError` if they cannot be used."""
        return []

    def content(self, task: Task) -> Any:
        """Return what identifies a task, which is neither its id nor the place of its files.

        The run hashes this, to notice that the tasks have changed before it resumes or reuses an evaluation.
        """
        data = {key: value for key, value in task.data.items() if key != "id"}
        return task.prompt, data, *task.images

    def with_examples(self, task: Task) -> Task:
        """Return the task as it would be if the recipe's worked examples were written in its row."""
        return task

    @property
    def keys_in_content(self) -> tuple[str, ...]:
        """The keys whose whole effect shows in `with_examples`, so that a resume need not compare them."""
        return ()

    def is_success(self, grade: Grade) -> bool:
        return grade.reward >= self.threshold

    def grader_of(self, task: Task) -> str:
        """Return what grades the task, in a few words that are stored with each episode."""
        return f"the {self.kind} environment"

    # Checks and reports.

    def check_recipe(self, surroundings: Surroundings) -> None:
        """Raise `ValueError` if these settings do not fit the rest of the recipe."""

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        """Check that this machine can run the tasks. A run starts only if every check is ok."""
        return []

    def trial(self, tasks: list[Task]) -> list[Check]:
        """Make further checks that only `atoll doctor` runs, of faults that would not stop a run."""
        return []

    def findings(self, train: list[Task]) -> list[str]:
        """Return any warnings that the run's report must give about training on these tasks."""
        return []

    # Preparing a cloud job.

    @property
    def extras(self) -> list[str]:
        """The extras of the atoll package that a cloud job must install for this environment."""
        return []

    @property
    def runs_python(self) -> bool:
        """True if the environment runs model-written Python. A cloud job then installs bubblewrap and Python."""
        return False

    def preflight(self, source: str, split: Split, paired: bool) -> list[Task]:
        """Read and check a local task set as far as is possible without the model, before a machine is rented."""
        return self.read(source, split)
