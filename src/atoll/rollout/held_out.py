"""Schedule the episodes of an evaluation. Every task is run, and none is filtered or drawn again."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from atoll.config.plan import Plan
from atoll.core.records import Episode
from atoll.report.pairs import distinct_tasks
from atoll.report.rollout_metrics import mean_scores, summarise
from atoll.rollout.crashes import Crashes
from atoll.rollout.groups import Rollouts
from atoll.rollout.pool import Pool
from atoll.store.folder import PART, RunFolder

SAVE_SECONDS = 30  # the most work that a kill costs


class HeldOutScheduler:
    """Starts the episodes of every held-out task that `groups` lacks, and adds them to it.

    `groups` maps a task's index to its episodes. It begins with those that an interrupted evaluation had finished.
    Seeds do not depend on the step, so that two evaluations can be compared task by task.
    """

    def __init__(self, rollouts: Rollouts, pool: Pool, name: str, groups: dict[int, list[Episode]]) -> None:
        self.pool = pool
        self.groups = groups
        self._ended = asyncio.Queue[Episode]()
        self.ended: list[Episode] = []  # those that `wait` has seen end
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
            self.ended.append(episode)
            on_episode(episode)
            # A task with a failure does not count as finished: a resume runs it again, as its cause may be mended.
            if not self._running[index] and all(member.status == "ok" for member in self.groups[index]):
                self._finished.append(index)

    def take_finished(self) -> list[int]:
        """Return the tasks that have finished since the last call."""
        finished, self._finished = self._finished, []
        return finished


def results(plan: Plan, groups: list[list[Episode]], duplicate_marks: dict[str, list[Any]]) -> dict[str, Any]:
    """Return what an `eval` event says of each task's episodes. Crashes are given the lowest reward first."""
    episodes = [episode for group in groups for episode in group]
    task_ids: dict[str, list[str]] = {}
    for group in groups:
        task_ids.setdefault(group[0].env, []).append(group[0].task_id)
    Crashes().lower_rewards(episodes)
    fields: dict[str, Any] = {
        "samples": plan.recipe.eval.samples,
        "solved": [sum(episode.success for episode in group) for group in groups],
        "rewards": [[episode.reward for episode in group] for group in groups],
        "task_ids": task_ids,
        **summarise(episodes, plan.budget("eval", 0)),
        **duplicate_marks,
    }
    if "graders" in fields:  # like the report's other figures, these leave out the tasks that were trained on
        counted = [episode for rows in distinct_tasks([fields]) for row in rows for episode in groups[row]]
        fields["graders"] = mean_scores(counted)
    return fields


def stored_groups(folder: RunFolder, key: dict[str, Any]) -> dict[int, list[Episode]]:
    """Return by task the episodes that an unfinished evaluation with the same weights and settings has stored."""
    parts: list[dict[str, Any]] = []
    for event in folder.log.events:
        if key.items() <= event.items():
            if event["type"] == PART:
                parts.append(event)
            else:  # a finished evaluation has used them up
                parts.clear()
    stored: dict[int, list[Episode]] = {}
    for part in parts:
        groups: dict[str, list[Episode]] = {}
        for episode in folder.read(part["file"], part["sha256"]):
            if not episode.parent:
                root = episode
                groups.setdefault(root.group, []).append(root)
            else:  # a child is stored after its root
                root.descendants.append(episode)
        stored.update(zip(part["tasks"], groups.values(), strict=True))
    return stored
