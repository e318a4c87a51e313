"""Tasks that the user's harness runs and grades.

A harness is a program or a function on the host that has a sandbox of its own. It is the recipe's agent, so this
environment only passes on each task's row, and collects the reward that the harness reports.
"""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from atoll.core.environment import Environment, Grade, Session
from atoll.core.errors import Crash
from atoll.core.records import Episode, Split, Task
from atoll.envs.base import Context, EnvSettings
from atoll.tasks.columns import find
from atoll.tasks.read import read_tasks
from atoll.tasks.values import canonical_json

MAX_LABEL_CHARACTERS = 400
NO_REWARD = (
    "the harness reported no reward: a program writes it to the file that ATOLL_REWARD names, and a function returns it"
)


class HarnessSettings(EnvSettings):
    graded_by_agent: ClassVar[bool] = True
    limits_its_time: ClassVar[bool] = True
    idle_tasks: ClassVar[int] = 1  # each try starts the whole harness

    kind: Literal["harness"] = "harness"
    """Tasks that a `command` or `function` agent on the host runs in its own sandbox, and grades."""
    grade_timeout: float = Field(default=600.0, gt=0)
    """Seconds that the harness has to report its reward, once `agent.timeout` has run out."""

    def read(self, source: str, split: Split) -> list[Task]:
        """Read rows of any shape. Only `id` and `prompt` mean anything to atoll, and a row needs neither."""
        tasks = read_tasks(source, self.check_task, _with_label, ("id", "prompt"), self.columns, _wrap_row)
        return [replace(task, data=task.data["row"]) for task in tasks]

    def grader_of(self, task: Task) -> str:
        return "the harness"

    def content(self, task: Task) -> Any:
        """Include the task's id, since it may be all that tells the harness which task is meant."""
        return dict(task.data), *task.images

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        yield HarnessEnvironment(self.grade_timeout)


def _wrap_row(row: Any) -> dict[str, Any]:
    """Put the whole row under `row`, where the rules for atoll's own columns cannot change it."""
    if not hasattr(row, "items") or not row:
        raise ValueError(f"a task must be an object with at least one key, not {row!r:.60}")
    return {"id": find(row, "id"), "prompt": find(row, "prompt") or None, "row": row}


def _with_label(data: dict[str, Any]) -> dict[str, Any]:
    """Give a row without a prompt its JSON as one, for people to read. A hash tells two long rows apart."""
    label = canonical_json(data["row"])
    if len(label) > MAX_LABEL_CHARACTERS:
        digest = hashlib.sha256(label.encode(errors="replace")).hexdigest()
        label = f"{label[:MAX_LABEL_CHARACTERS]} ... {digest[:12]}"
    return {"prompt": label} | data


@dataclass
class Scorecard:
    """Receives a harness's reward. No route of the gateway leads here, so the episode's API key cannot write it."""

    grade_timeout: float
    report: Grade | Crash | None = None  # a `Crash` if the harness reported something other than a reward


def scorecard_of(session: Session) -> Scorecard | None:
    """Return the session's scorecard, or None if its environment grades the episode itself."""
    found = getattr(session, "scorecard", None)
    return found if isinstance(found, Scorecard) else None


@dataclass(frozen=True)
class HarnessEnvironment:
    grade_timeout: float

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        yield HarnessSession(task, Scorecard(self.grade_timeout))


class HarnessSession(Session):
    agent_has_sandbox = True  # The gateway must then offer no way out of that sandbox.

    def __init__(self, task: Task, scorecard: Scorecard) -> None:
        self.messages = task.messages() if find(task.data, "prompt") else []
        self.scorecard = scorecard

    async def grade(self, reply: str, episode: Episode) -> Grade:
        report = self.scorecard.report
        if isinstance(report, Grade):
            return report
        raise report or Crash("agent", NO_REWARD)
