"""Tasks that the user's harness plays and grades: a program or a function on the host, with a sandbox of its own."""

import hashlib
import os
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from atoll.core.environment import Environment, Grade, Session
from atoll.core.errors import Crash, UserError
from atoll.core.records import Episode, Split, Task
from atoll.core.settings import is_hub
from atoll.envs.base import Context, EnvSettings
from atoll.tasks.columns import Columns, find
from atoll.tasks.pictures import with_images
from atoll.tasks.read import MAX_TASKS, canonical, source_rows, to_task

LABEL_CHARACTERS = 400
NO_REWARD = (
    "the harness reported no reward: a program writes it to the file that ATOLL_REWARD names, and a function returns it"
)


class HarnessSettings(EnvSettings):
    graded_by_agent: ClassVar[bool] = True
    limits_its_time: ClassVar[bool] = True
    idle_tasks: ClassVar[int] = 1  # each try starts the whole harness

    kind: Literal["harness"] = "harness"
    """Tasks that a `command` or `function` agent on the host plays in its own sandbox, and grades."""
    grade_timeout: float = Field(default=600.0, gt=0)
    """Seconds that the harness has to report its reward, once `agent.timeout` has run out."""

    def read(self, source: str, split: Split) -> list[Task]:
        """Only `id` and `prompt` mean anything to atoll, and a row needs neither."""
        named = Columns(self.columns or {})
        tasks: list[Task] = []
        places: dict[str, str] = {}
        repeats: Counter[str] = Counter()
        for place, row in source_rows(source, ["id", "prompt", *named.leads]):
            try:
                if len(tasks) == MAX_TASKS:
                    raise ValueError(f"a task set holds at most {MAX_TASKS:,} tasks")
                task = _task(named.rename(row), repeats)
                if task.id in places:
                    raise ValueError(f"the id {task.id!r} is already used at {places[task.id]}")
            except ValueError as error:
                raise UserError(f"{source}, {place}: {error}") from None
            places[task.id] = place
            tasks.append(task)
        if not tasks:
            raise UserError(f"{source} holds no tasks")
        if named.missing():
            raise UserError(f"{source}: {named.missing()}")
        home = "" if is_hub(source) else os.path.dirname(source)
        tasks = with_images(tasks, lambda task: f"{source}, {places[task.id]}", home)
        return [replace(task, data=task.data["row"]) for task in tasks]

    def content(self, task: Task) -> Any:
        """The id counts here, since it may be all that tells the harness which task is meant."""
        return dict(task.data), *task.images

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        yield HarnessEnvironment(self.grade_timeout)


def _task(row: Any, repeats: Counter[str]) -> Task:
    """The row is kept whole under `row`, where the rules for atoll's own columns do not change it."""
    if not hasattr(row, "items") or not row:
        raise ValueError(f"a task must be an object with at least one key, not {row!r:.60}")
    wrapped = {"id": find(row, "id"), "prompt": find(row, "prompt") or None, "row": row}
    task, _ = to_task(wrapped, repeats, _with_label)
    return task


def _with_label(data: dict[str, Any]) -> dict[str, Any]:
    """A row without a prompt is shown to people as its JSON. The hash keeps two long rows from looking the same."""
    label = canonical(data["row"])
    if len(label) > LABEL_CHARACTERS:
        digest = hashlib.sha256(label.encode(errors="replace")).hexdigest()
        label = f"{label[:LABEL_CHARACTERS]} ... {digest[:12]}"
    return {"prompt": label} | data


@dataclass
class Scorecard:
    """Where a harness's reward is put. No route of the gateway leads here, so the episode's key cannot write it."""

    grade_timeout: float
    report: Grade | Crash | None = None  # a `Crash` if what was reported is no reward


def scorecard_of(session: Session) -> Scorecard | None:
    """Return None if the session's environment grades the episode itself."""
    found = getattr(session, "scorecard", None)
    return found if isinstance(found, Scorecard) else None


@dataclass(frozen=True)
class HarnessEnvironment:
    grade_timeout: float

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        yield HarnessSession(task, Scorecard(self.grade_timeout))


class HarnessSession(Session):
    agent_has_sandbox = True  # the gateway must then be no way out of it

    def __init__(self, task: Task, scorecard: Scorecard) -> None:
        self.messages = task.messages() if find(task.data, "prompt") else []
        self.scorecard = scorecard

    async def grade(self, reply: str, episode: Episode) -> Grade:
        report = self.scorecard.report
        if isinstance(report, Grade):
            return report
        raise report or Crash("agent", NO_REWARD)
