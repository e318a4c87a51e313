"""From the `weight` and `minimum` of each `[[envs]]` to the piles that training draws from."""

from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.tasks.draw import Mixture, Piles


def mix(recipe: Recipe, homes: list[int]) -> tuple[Mixture, Piles]:
    """`homes` has the environment of each training task. With no weight or minimum, all tasks are one pile."""
    size = recipe.algorithm.tasks_per_step
    if not any(env.weight or env.minimum for env in recipe.envs) or not homes:
        return Mixture(size), Piles([range(len(homes))], recipe.seed, *recipe.share)
    piles: dict[int, list[int]] = {}
    for index, home in enumerate(homes):
        piles.setdefault(home, []).append(index)
    for home, pile in piles.items():
        if len(pile) < recipe.share[1]:
            raise UserError(f"envs.{home} has {len(pile)} training tasks, too few for {recipe.share[1]} islands")
    envs, weighted = [recipe.envs[home] for home in piles], any(env.weight for env in recipe.envs)
    weights = [(env.weight or 1) if weighted else len(pile) for env, pile in zip(envs, piles.values(), strict=True)]
    mixture = Mixture(size, [env.minimum or 0 for env in envs], weights)
    return mixture, Piles([*piles.values()], recipe.seed, *recipe.share)
