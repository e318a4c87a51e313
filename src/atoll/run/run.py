"""The parts of a run that has started, and how it records events and stops."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from atoll.algorithms.explanations import mark_untrained
from atoll.config.plan import Plan
from atoll.core.errors import Interrupted
from atoll.core.records import Episode, Event, Split
from atoll.model.compute import Compute
from atoll.report.rollout_metrics import summarise
from atoll.rollout.groups import Rollouts
from atoll.rollout.pool import Pool
from atoll.run.learners import Learners
from atoll.run.publisher import Publisher
from atoll.sample.pool import SamplerPool
from atoll.store.events import UNFINISHED
from atoll.store.folder import RunFolder

T = TypeVar("T")
# A watcher is called with each event of the log and its episodes, and with reports of progress between events.
Watcher = Callable[[Event, Sequence[Episode]], None]


@dataclass
class Run:
    """Training and evaluation have the same pool and samplers, unless the recipe has `[eval.sampler]`."""

    plan: Plan
    folder: RunFolder
    compute: Compute  # runs a function on the learner's thread
    learners: Learners
    publisher: Publisher
    pools: dict[Split, Pool]
    rollouts: Rollouts[SamplerPool]
    tasks: asyncio.TaskGroup  # a failure in one of these ends the run
    stop: asyncio.Event  # set when the user asks the run to stop
    watcher: Watcher

    def record(self, kind: str, episodes: Sequence[Episode] = (), name: str = "", /, **fields: Any) -> None:
        """Append an event to the log. Its `episodes` are first stored in a file called `name`, which it refers to."""
        for episode in episodes:
            episode.step = fields["step"]
        if episodes:
            fields |= self.folder.write_episodes(name, episodes)
        self.watcher(self.folder.log.append(kind, **fields), episodes)

    @contextmanager
    def storing_on_error(self, unstored: Callable[[], tuple[int, list[Episode]]]) -> Iterator[None]:
        """If the block fails, store the episodes that may show why. `unstored` returns their step, and them."""
        try:
            yield
        except Interrupted:
            raise
        except BaseException:
            with suppress(Exception):  # if this fails too, as on a full disk, the first error is the one to report
                self._record_unfinished(*unstored())
            raise

    def _record_unfinished(self, step: int, episodes: list[Episode]) -> None:
        if not episodes:
            return
        split = episodes[0].split
        if split == "train":
            mark_untrained(episodes, "the run failed")
        name = f"{split}-{step:08d}-{UNFINISHED}"
        self.record(UNFINISHED, episodes, name, step=step, split=split, stored=len(episodes), **summarise(episodes))

    async def unless_stopped(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`, but raise `Interrupted` as soon as the user asks the run to stop.

        Only waits go through here, so that an update is never cut short.
        """
        task = asyncio.create_task(work)
        stopped = asyncio.create_task(self.stop.wait())
        try:
            await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopped.cancel()
            task.cancel()
        if self.stop.is_set():
            await asyncio.gather(task, return_exceptions=True)
            raise Interrupted
        return task.result()
