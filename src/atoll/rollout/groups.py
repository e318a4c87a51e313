"""Make the group of episodes for a task, and run each one, again if a sampler or a rollout worker dies under it."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from atoll.config.mixtures import TrainingMix, training_mix
from atoll.config.plan import Plan
from atoll.core.errors import Lost, RunError
from atoll.core.records import Episode, Split, Task, excerpt
from atoll.core.sampling import Sampler, derive_seed
from atoll.envs.file.turns import to_turns
from atoll.rollout.failures import mark_failed
from atoll.rollout.judging import Judges
from atoll.rollout.pool import JobFunction, Lockstep
from atoll.rollout.scheduler import Draw
from atoll.rollout.worker import RolloutWorker
from atoll.tasks.curriculum import family_of

# An episode fails once this many samplers or workers have died while running it, since it may be the cause.
MAX_DEATHS_PER_EPISODE = 3
# When an episode blocks the event loop of the user's code for good, that episode ends and the others start again.
# The run stops if one episode has to start again this many times.
MAX_RESTARTS_AFTER_BLOCKING = 20


class Samplers(Protocol):
    """A pool of a sampler's replicas, or a hosted model."""

    def lease(self, user: str) -> AbstractAsyncContextManager[Sampler]: ...


P = TypeVar("P", bound=Samplers)


class PlannedEpisode(NamedTuple):
    episode: Episode  # still empty
    run: JobFunction  # fills in its turns and its reward


@dataclass(frozen=True)
class Rollouts(Generic[P]):
    """Makes the episodes of a run. Nothing is sampled until the caller awaits an episode's `run`."""

    plan: Plan
    worker: RolloutWorker
    samplers: dict[Split, P]
    lockstep: Lockstep | None  # in a repeatable run
    judges: Judges

    @cached_property
    def mix(self) -> TrainingMix:
        recipe, tasks = self.plan.recipe, self.plan.tasks["train"]
        families = [family_of(env, task) for env, task in tasks] if recipe.algorithm.curriculum else []
        return training_mix(recipe, [env for env, _ in tasks], families)

    def training_group(self, draw: Draw) -> list[PlannedEpisode]:
        """Make the group for a task that the scheduler has drawn."""
        recipe = self.plan.recipe
        # No two islands use the same number, so their names and seeds differ.
        number = draw.cursor * recipe.island_count + recipe.island_index
        name = f"train-{number:08d}"
        if draw.attempt:
            name += f"-{draw.attempt}"
        return self.group("train", self.mix.order[draw.cursor], name, recipe.algorithm.group_size, number, draw.attempt)

    def group(self, split: Split, task_index: int, name: str, size: int, *seed_parts: object) -> list[PlannedEpisode]:
        """Make `size` episodes of a task. Each one's seed comes from `seed_parts` and its place in the group."""
        recipe = self.plan.recipe
        env, task = self.plan.tasks[split][task_index]
        prompt = excerpt(task)
        # An offline method samples nothing: it has one episode for each answer in the task's row.
        answers = to_turns(task, self.plan.renderer) if split == "train" and recipe.algorithm.offline else []
        group = []
        for member in range(len(answers) or size):
            seed = derive_seed(recipe.seed, split, *seed_parts, member)
            episode = Episode(f"{name}.{member}", task.id, name, recipe.env_names[env], split, seed=seed, prompt=prompt)
            episode.task_hash = self.plan.task_hashes[split][task_index]
            if answers:
                episode.turns = answers[member]
                group.append(PlannedEpisode(episode, _do_nothing))
            else:
                group.append(PlannedEpisode(episode, partial(self._run, env, task, episode)))
        return group

    def hinted_episodes(self, group: list[Episode], hints: list[str]) -> list[PlannedEpisode]:
        """Make one more episode of a training group for each hint."""
        return [self._hinted(group[0], member, hint) for member, hint in enumerate(hints, len(group))]

    def _hinted(self, first: Episode, member: int, hint: str) -> PlannedEpisode:
        env, task = self._training_tasks[first.env, first.task_id]
        episode = Episode(f"{first.group}.{member}", task.id, first.group, first.env, hint=hint)
        episode.seed = derive_seed(first.seed, member)
        episode.prompt = first.prompt
        episode.task_hash = first.task_hash
        return PlannedEpisode(episode, partial(self._run, env, task, episode))

    def task_of(self, episode: Episode) -> Task:
        _, task = self._training_tasks[episode.env, episode.task_id]
        return task

    def family_of(self, episode: Episode) -> str:
        return family_of(*self._training_tasks[episode.env, episode.task_id])

    @cached_property
    def _training_tasks(self) -> dict[tuple[str, str], tuple[int, Task]]:
        """Maps an environment's name and a task's id to the environment's index and the task."""
        names = self.plan.recipe.env_names
        return {(names[env], task.id): (env, task) for env, task in self.plan.tasks["train"]}

    async def _run(self, env: int, task: Task, episode: Episode) -> None:
        """Run the episode, and start it again from nothing whenever it is lost."""
        empty = replace(episode, turns=[])
        deaths = 0
        restarts = 0
        while True:
            try:
                await self._run_once(env, task, episode)
                return
            except Lost as lost:
                if lost.kind == "timeout":  # another episode blocked the event loop
                    restarts += 1
                else:
                    deaths += 1
                if restarts >= MAX_RESTARTS_AFTER_BLOCKING:
                    raise RunError(f"an episode was started {restarts} times, and each time {lost.detail}") from None
                vars(episode).update(vars(empty), turns=[])
                if deaths >= MAX_DEATHS_PER_EPISODE:
                    mark_failed(episode, lost)
                    return

    async def _run_once(self, env: int, task: Task, episode: Episode) -> None:
        async with self.samplers[episode.split].lease(episode.group) as server:
            sampler = self.lockstep.wrap(server) if self.lockstep else server
            await self.worker.run_episode(env, task, episode, sampler)
        await self.judges.grade(task, episode)
        if self.plan.recipe.envs[env].has_episodes:  # the prompt came from a file, which has no grader
            episode.reward = None
            episode.success = False


async def _do_nothing() -> None:
    """An episode from a file has its turns already, and gets no reward."""
