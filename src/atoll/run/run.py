"""A run's live parts, and how it records and stops."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from atoll.config.plan import Plan
from atoll.core.records import Episode, Event, Split
from atoll.model.compute import Compute
from atoll.rollout.groups import Rollouts
from atoll.rollout.pool import Pool
from atoll.run.learners import Learners
from atoll.run.publisher import Publisher
from atoll.store.folder import RunFolder

T = TypeVar("T")
# Told of each event on the tape, and of progress between them.
Watcher = Callable[[Event, Sequence[Episode]], None]


class Interrupted(Exception):
    """The user asked the run to stop."""


@dataclass
class Run:
    """Training and evaluation have the same pool and samplers, unless the recipe has `[eval.sampler]`."""

    plan: Plan
    folder: RunFolder
    compute: Compute
    learners: Learners
    publisher: Publisher
    pools: dict[Split, Pool]
    rollouts: Rollouts
    tasks: asyncio.TaskGroup  # a failure in one of these ends the run
    stop: asyncio.Event
    watcher: Watcher

    def record(self, kind: str, stored: Sequence[Episode] = (), name: str = "", **fields: Any) -> None:
        """Episodes are stored before the event that names their file."""
        for episode in stored:
            episode.step = fields["step"]
        if stored:
            fields |= self.folder.write_episodes(name, stored)
        self.watcher(self.folder.log.append(kind, **fields), stored)

    async def unless_stopped(self, work: Coroutine[Any, Any, T]) -> T:
        """Raises `Interrupted` as soon as the user asks. Only waits go through here: an update is never cut short."""
        task, stopped = asyncio.create_task(work), asyncio.create_task(self.stop.wait())
        try:
            await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopped.cancel()
            task.cancel()
        if self.stop.is_set():
            await asyncio.gather(task, return_exceptions=True)
            raise Interrupted
        return task.result()
