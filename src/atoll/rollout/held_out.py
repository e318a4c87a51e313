"""Schedule the episodes of an evaluation. Every task is run, and none is filtered or drawn again."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from atoll.core.records import Episode
from atoll.rollout.groups import Rollouts
from atoll.rollout.pool import Pool


class HeldOutScheduler:
    """Starts the episodes of every held-out task that `groups` lacks, and adds them to it.

    `groups` maps a task's index to its episodes. It begins with those that an interrupted evaluation had finished.
    Seeds do not depend on the step, so that two evaluations can be compared task by task.
    """

    def __init__(self, rollouts: Rollouts, pool: Pool, name: str, groups: dict[int, list[Episode]]) -> None:
        self.pool = pool
        self.groups = groups
        self._ended = asyncio.Queue[Episode]()
        self._task_of_group: dict[str, int] = {}
        self._running: dict[int, int] = {}  # how many episodes of each task have yet to end
        self._finished: list[int] = []  # the tasks that have finished since the last `take_finished`
        samples = rollouts.plan.recipe.eval.samples
        for index, (env, task) in enumerate(rollouts.plan.tasks["eval"]):
            if index in groups:
                continue
            members = rollouts.group("eval", index, f"{name}-{index}", samples, env, task.id)
            groups[index] = [episode for episode, _ in members]
            self._task_of_group[f"{name}-{index}"] = index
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
            index = self._task_of_group[episode.group]
            self.episodes_left -= 1
            self._running[index] -= 1
            on_episode(episode)
            # A task with a failure does not count as finished: a resume runs it again, as its cause may be mended.
            if not self._running[index] and all(member.status == "ok" for member in self.groups[index]):
                self._finished.append(index)

    def take_finished(self) -> list[int]:
        """Return the tasks that have finished since the last call."""
        finished, self._finished = self._finished, []
        return finished
