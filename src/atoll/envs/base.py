"""What every `[[envs]]` table has, and what the run asks of it."""

from abc import abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import Field

from atoll.core.environment import Environment
from atoll.core.records import Check, Split, Task
from atoll.core.sandbox import Needs
from atoll.core.settings import Settings, Source
from atoll.tasks.read import read_tasks


@dataclass(frozen=True)
class Context:
    """What an environment may know of the run."""

    concurrency: int  # episodes at once, at most
    needs: Needs = field(default_factory=Needs)
    key: bytes = b""  # signs evidence; no sandbox may see it


class EnvSettings(Settings):
    signed: ClassVar[bool] = False  # whether each reward comes with evidence, signed under `Context.key`
    only_prompt: ClassVar[bool] = False  # whether the policy meets nothing of a row but its prompt, images and files
    has_steps: ClassVar[bool] = False  # whether a session has `next_step()`, which may give the agent more to do
    idle_tasks: ClassVar[int] = 16  # on how many tasks `atoll doctor` tries replies that do no work

    kind: str
    """Which environment."""
    name: str | None = None
    """Its name in episodes and reports. By default, its kind."""
    tasks: Source | None = None
    """The training tasks: a file, `hub:OWNER/NAME[:CONFIG]:SPLIT`, or a function that yields rows."""
    eval_tasks: Source | None = None
    """The held-out tasks. Without them there is no evaluation."""
    columns: dict[str, str] | None = None
    """Where the rows name a key otherwise, such as `{ prompt = "question", answer = "reward_model.ground_truth" }`."""
    weight: float | None = Field(default=None, ge=1e-9, le=1e9)
    """Its share of the tasks that the minimums leave in a step. By default 1, or if none is set, its count of tasks."""
    minimum: int | None = Field(default=None, ge=0)
    """Its tasks in every step, at least."""
    threshold: float = 1.0
    """The reward at which an episode counts as a success."""

    @property
    def variables(self) -> list[str]:
        """The names of the user's environment variables that it reads, which other machines need too."""
        return []

    def read(self, source: str, split: Split) -> list[Task]:
        """Read and check a task set. Raises `UserError`."""
        return read_tasks(source, self.check_task, columns=self.columns)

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
