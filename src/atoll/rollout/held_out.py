"""Schedule the episodes of an evaluation. Every task is run, and none is filtered or drawn again."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from atoll.core.records import Episode
from atoll.rollout.groups import Rollouts
from atoll.rollout.pool import Pool


class HeldOutScheduler:
    """`groups` has the episodes of the tasks that are done already, by index. The other tasks are started at once.

    Seeds do not depend on the step, so that two evaluations can be compared task by task.
    """

    def __init__(self, rollouts: Rollouts, pool: Pool, name: str, groups: dict[int, list[Episode]]) -> None:
        self.pool, self.groups = pool, groups
        self._ended = asyncio.Queue[Episode]()
        self._task_of: dict[str, int] = {}  # by the name of its group
        self._running: dict[int, int] = {}  # episodes, by task
        self._finished: list[int] = []  # tasks, since `take_finished`
        samples = rollouts.plan.recipe.eval.samples
        for index, (env, task) in enumerate(rollouts.plan.tasks["eval"]):
            if index in groups:
                continue
            members = rollouts.group("eval", index, f"{name}-{index}", samples, env, task.id)
            groups[index] = [episode for episode, _ in members]
            self._task_of[f"{name}-{index}"] = index
            self._running[index] = len(members)
            for episode, run_episode in members:
                pool.submit(run_episode, partial(self._ended.put_nowait, episode))
        self.episodes_left = sum(self._running.values())

    async def wait(self, seconds: float, on_episode: Callable[[Episode], None]) -> None:
        """Return when every episode has ended, or when `seconds` have passed and a task has finished."""
        deadline = time.monotonic() + seconds
        while self.episodes_left:
            timeout = deadline - time.monotonic() if self._finished else None
            try:
                episode = await asyncio.wait_for(self._ended.get(), timeout)
            except TimeoutError:
                return
            self.pool.check()
            index = self._task_of[episode.group]
            self.episodes_left -= 1
            self._running[index] -= 1
            on_episode(episode)
            # A task with a failure does not count as finished: a resume runs it again, as its cause may be mended.
            if not self._running[index] and all(each.status == "ok" for each in self.groups[index]):
                self._finished.append(index)

    def take_finished(self) -> list[int]:
        """Return the tasks that have finished since the last call."""
        finished, self._finished = self._finished, []
        return finished
