"""Make a task's episodes, and see each one played, even if a sampler or a worker dies under it."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from atoll.config.mixtures import mix
from atoll.config.plan import Plan
from atoll.core.errors import Lost, RunError
from atoll.core.records import Episode, Split, Task, excerpt
from atoll.core.sampling import derive_seed
from atoll.envs.file.layouts import to_turns
from atoll.rollout.pool import Lockstep
from atoll.rollout.scheduler import Draw
from atoll.rollout.worker import RolloutWorker, fail
from atoll.sample.pool import SamplerPool
from atoll.tasks.draw import Mixture, Piles

# An episode that is there at this many deaths may be their cause.
ATTEMPTS = 3
# Each time that the user's event loop is blocked for good, the episode that did it ends, and the others start again.
MAX_BLOCKS = 20
Play = Callable[[], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class Rollouts:
    plan: Plan
    player: RolloutWorker
    samplers: dict[Split, SamplerPool]
    lockstep: Lockstep | None

    def group(self, split: Split, index: int, name: str, size: int, *seeds: object) -> list[tuple[Episode, Play]]:
        """`size` episodes of a task, each with what plays it."""
        env, task = self.plan.tasks[split][index]
        recipe, prompt = self.plan.recipe, excerpt(task)
        members: list[tuple[Episode, Play]] = []
        answers = to_turns(task, self.plan.renderer) if split == "train" and recipe.algorithm.offline else []
        for member in range(len(answers) or size):
            seed = derive_seed(recipe.seed, split, *seeds, member)
            episode = Episode(f"{name}.{member}", task.id, name, recipe.env_names[env], split, seed=seed, prompt=prompt)
            episode.task_hash = self.plan.hashes[split][index]
            episode.turns = answers[member] if answers else []
            members.append((episode, _written if answers else partial(self._play, env, task, episode)))
        return members

    @cached_property
    def _mix(self) -> tuple[Mixture, Piles]:
        return mix(self.plan.recipe, [env for env, _ in self.plan.tasks["train"]])

    @property
    def mixture(self) -> Mixture:
        return self._mix[0]

    def drawn(self, draw: Draw) -> list[tuple[Episode, Play]]:
        """The group of a training task. Its name and seeds are this island's own."""
        (island, islands), size = self.plan.recipe.share, self.plan.recipe.algorithm.group_size
        number = draw.cursor * islands + island
        name = f"train-{number:08d}" + (f"-{draw.attempt}" if draw.attempt else "")
        return self.group("train", self._mix[1][draw.cursor], name, size, number, draw.attempt)

    @cached_property
    def _training(self) -> dict[tuple[str, str], tuple[int, Task]]:
        names = self.plan.recipe.env_names
        return {(names[env], task.id): (env, task) for env, task in self.plan.tasks["train"]}

    def task_of(self, episode: Episode) -> Task:
        _, task = self._training[episode.env, episode.task_id]
        return task

    def hinted(self, group: list[Episode], hints: list[str]) -> list[tuple[Episode, Play]]:
        """One more episode of a training group for each hint."""
        first = group[0]
        env, task = self._training[first.env, first.task_id]
        members: list[tuple[Episode, Play]] = []
        for member, hint in enumerate(hints, len(group)):
            episode = Episode(f"{first.group}.{member}", task.id, first.group, first.env, hint=hint)
            episode.seed = derive_seed(first.seed, member)
            episode.prompt, episode.task_hash = first.prompt, first.task_hash
            members.append((episode, partial(self._play, env, task, episode)))
        return members

    async def _play(self, env: int, task: Task, episode: Episode) -> None:
        blank = replace(episode, turns=[])
        deaths = blocks = 0
        while deaths < ATTEMPTS:
            try:
                async with self.samplers[episode.split].lease(episode.group) as server:
                    sampler = self.lockstep.of(server) if self.lockstep else server
                    await self.player.play(env, task, episode, sampler)
                if self.plan.recipe.envs[env].has_episodes:  # nothing graded it
                    episode.reward, episode.success = None, False
                return
            except Lost as lost:
                cause = lost
                if lost.kind != "timeout":
                    deaths += 1
                elif (blocks := blocks + 1) >= MAX_BLOCKS:
                    raise RunError(f"an episode was played {blocks} times, and each time {lost.detail}") from None
                vars(episode).update(vars(blank), turns=[])
        fail(episode, cause)


async def _written() -> None:
    """An episode from a file has its turns already, and no reward."""
