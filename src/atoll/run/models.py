"""Build a recipe's models in this process: alone, or as one rank of several."""

from pathlib import Path

from atoll.learn.actor import Actor
from atoll.learn.critic import Critic
from atoll.model.hardware import Hardware
from atoll.model.network import Network
from atoll.run.recipe import Recipe


def make_actor(recipe: Recipe, folder: Path, hardware: Hardware, trains: bool = True) -> Actor:
    """One that never trains is a reference, or a policy to evaluate."""
    algorithm = recipe.algorithm
    return Actor(
        Network(folder, hardware),
        recipe.learner,
        loss=algorithm.build_loss(),
        lr=algorithm.lr,
        schedule=algorithm.schedule,
        clip=algorithm.max_grad_norm,
        temperature=recipe.sampling.temperature,
        skips_idle_rows=algorithm.skips_idle_rows,
    )


def make_critic(recipe: Recipe, folder: Path, hardware: Hardware) -> Critic:
    assert recipe.with_critic
    return Critic(Network(folder, hardware), recipe.learner, recipe.with_critic.critic, recipe.algorithm.max_grad_norm)


def make_sampling_network(recipe: Recipe, folder: Path, hardware: Hardware) -> Network:
    """For an embedded sampler that does not share the actor's."""
    return Network.for_sampling(folder, hardware)
