"""The `[[envs]]` table of kind "file", whose episodes come from a file or an earlier run, and not from an agent."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

from atoll.core.environment import Environment, Session
from atoll.core.errors import UserError
from atoll.core.records import Episode, Split, Task
from atoll.core.settings import REFERENCE, Free
from atoll.envs.base import Context, EnvSettings, RowFormat
from atoll.envs.file.layouts import MAIN_COLUMNS, to_standard_row
from atoll.envs.file.stored import rows_of_run
from atoll.envs.file.turns import to_turns
from atoll.store.places import is_run
from atoll.tasks.read import read_tasks


class FileSettings(EnvSettings):
    has_episodes: ClassVar[bool] = True
    limits_its_time: ClassVar[bool] = True
    only_prompt: ClassVar[bool] = True

    kind: Literal["file"] = "file"
    """Finished episodes, from a file or an earlier run."""
    threshold: Free[float] = 1.0
    """The least reward that an earlier run's episode must have to be used."""

    def read(self, source: str, split: Split) -> list[Task]:
        """Return no tasks. Reading the rows needs the algorithm and the model's template, so `rows` does it."""
        return []

    def rows(self, source: str, split: Split, wanted: RowFormat) -> list[Task]:
        """Every row is rendered once here, so that a bad one is found before a model loads."""
        check = partial(_check_row, wanted=wanted, needs_answers=wanted.offline or split == "eval")
        if not REFERENCE.fullmatch(source) and is_run(source):
            rows = rows_of_run(source, split, wanted, self.threshold)
            _check_all(rows, check, f"{source}, episode")
            return rows
        if self.threshold != 1 and split == "train":
            raise UserError(f"threshold has no effect on {source}: it filters the episodes of a run")
        rows = self._read_file(source, split, check, wanted.paired)
        # `read_tasks` loads images last, so it has checked these rows only without theirs.
        _check_all([row for row in rows if row.images], check, f"{source}, row")
        return rows

    def content(self, task: Task) -> Any:
        """A row's `task_hash` says which task it came from, and changes nothing that is trained."""
        data = {key: value for key, value in task.data.items() if key != "task_hash"}
        return super().content(replace(task, data=data))

    def preflight(self, source: str, split: Split, paired: bool) -> list[Task]:
        if not os.path.isfile(source):  # The episodes of a run cannot be checked without the model's template.
            return []
        return self._read_file(source, split, self.check_task, paired)

    def _read_file(self, source: str, split: Split, check: Callable[[Task], None], paired: bool) -> list[Task]:
        convert = partial(to_standard_row, pairs=paired, trains=split == "train")
        return read_tasks(source, check, convert, MAIN_COLUMNS, self.columns)

    def start(self, context: Context) -> AbstractAsyncContextManager[Environment]:
        return nullcontext(_PromptEnvironment())


def _check_row(row: Task, wanted: RowFormat, needs_answers: bool) -> None:
    """Raise `ValueError` if the row lacks what the algorithm needs, or does not fit the context."""
    renderer = wanted.renderer
    turns = []
    if needs_answers:
        if not row.data["answers"]:
            raise ValueError("`completion` is missing or empty")
        turns = [turn for answer in to_turns(row, renderer) for turn in answer]
        if not all(turn.completion_ids for turn in turns):
            raise ValueError("the text has no tokens to train on")
    elif row.data.keys() & {"raw", "stored"}:
        raise ValueError("on-policy distillation needs a `prompt` or `messages` to answer")

    if turns:
        length = max(turn.length for turn in turns)
    else:
        prompt_ids = renderer.encode(renderer.render(row.messages(), row.data["tools"]))
        length = len(prompt_ids) + 1  # The reply needs at least one token.
    if length > wanted.context:
        raise ValueError(f"the row takes {length} tokens, over the context of {wanted.context} (sampling.context)")


def _check_all(rows: list[Task], check: Callable[[Task], None], label: str) -> None:
    for row in rows:
        try:
            check(row)
        except ValueError as error:
            raise UserError(f"{label} {row.id}: {error}") from None


class _PromptEnvironment:
    """Has the policy answer each row's prompt once, for on-policy distillation."""

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        yield _PromptSession(task)


class _PromptSession(Session):
    def __init__(self, task: Task) -> None:
        self.messages = task.messages()
        self.tools = task.data["tools"]
        self.max_turns = 1

    async def grade(self, reply: str, episode: Episode) -> float:
        return 0.0  # Only the teacher judges the reply.
