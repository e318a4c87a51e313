"""What every `[agent]` table has, and what the run asks of it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field

from atoll.core.agent import Agent
from atoll.core.delegation import DelegationSettings
from atoll.core.records import Check, Task
from atoll.core.sandbox import Needs
from atoll.core.settings import Settings
from atoll.tasks.columns import find


class AgentSettings(Settings):
    uses_gateway: ClassVar[bool] = True  # whether it may call `Policy.serve`
    repeatable: ClassVar[bool] = False  # whether the same replies always lead it to the same requests
    can_report_reward: ClassVar[bool] = False  # whether it can be a harness, which grades its own episodes

    kind: str
    """Which agent."""
    max_turns: int = Field(default=8, ge=1)
    """The most model calls in an episode. Summaries do not count."""
    timeout: float | None = Field(default=None, gt=0)
    """Seconds that the agent may work, not counting waits for the sampler or a core. By default the task's, or 600."""
    delegation: DelegationSettings | None = None
    """With this table, even an empty one, the agent may hand sub-tasks to child episodes."""

    @property
    def shown_columns(self) -> list[str]:
        """The columns of a task's row that the agent is given."""
        return []

    @property
    def may_summarise(self) -> bool:
        """False if no episode can have a summary, so that `algorithm.train_summaries` has no effect."""
        return True

    @property
    def needs_tools(self) -> bool:
        """True if the agent is known to offer the model tools."""
        return False

    def check_delegation(self) -> None:
        """Raise `ValueError` if the agent could not use its `delegation` table."""

    def needs(self) -> Needs:
        """Return what the agent needs of each sandbox."""
        return Needs()

    def doctor(self) -> list[Check]:
        """Check whether this machine can run the agent. A run starts only if every check passes."""
        return []

    def check_tasks(self, tasks: Sequence[Task], split: str) -> None:
        """Raise `UserError` if the agent cannot work on these tasks."""

    def fields_of(self, task: Task) -> dict[str, Any]:
        """Return the part of the task's row that the agent may see."""
        return {name: find(task.data, name) for name in self.shown_columns}

    @abstractmethod
    def build(self) -> Agent:
        """Return the agent. Raises `UserError`."""
