"""Turn the `weight` and `minimum` of each `[[envs]]` into the task sets that training draws from."""

from collections.abc import Sequence
from typing import NamedTuple

from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.tasks.draw import MixedOrder, Mixture


class TrainingMix(NamedTuple):
    mixture: Mixture  # how many tasks of a step come from each task set
    order: MixedOrder  # which task each draw gets


def training_mix(recipe: Recipe, env_of_task: list[int], families: Sequence[str] = ()) -> TrainingMix:
    """`env_of_task` has the index of each training task's environment. `families` is for `Order`."""
    size = recipe.algorithm.tasks_per_step
    if not any(env.weight or env.minimum for env in recipe.envs) or not env_of_task:
        return TrainingMix(Mixture(size), _order(recipe, [range(len(env_of_task))], families))

    tasks_of_env: dict[int, list[int]] = {}
    for task, env_index in enumerate(env_of_task):
        tasks_of_env.setdefault(env_index, []).append(task)
    has_weights = any(env.weight for env in recipe.envs)
    minimums: list[int] = []
    weights: list[float] = []
    for index, tasks in tasks_of_env.items():
        if len(tasks) < recipe.island_count:
            raise UserError(f"envs.{index} has {len(tasks)} training tasks, too few for {recipe.island_count} islands")
        env = recipe.envs[index]
        minimums.append(env.minimum or 0)
        weights.append((env.weight or 1) if has_weights else len(tasks))
    return TrainingMix(Mixture(size, minimums, weights), _order(recipe, list(tasks_of_env.values()), families))


def _order(recipe: Recipe, task_sets: Sequence[Sequence[int]], families: Sequence[str]) -> MixedOrder:
    return MixedOrder(task_sets, recipe.seed, recipe.island_index, recipe.island_count, families)
