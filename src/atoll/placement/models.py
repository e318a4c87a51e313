"""Build a recipe's models in this process: alone, or as one rank of several."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.learn.actor import Actor
from atoll.learn.critic import Critic
from atoll.learn.settings import LearnerSettings
from atoll.model import kernels
from atoll.model.hardware import Hardware
from atoll.model.lora import Adapter
from atoll.model.network import Network


def make_actor(recipe: Recipe, folder: Path, hardware: Hardware, trains: bool = True) -> Actor:
    """Load the policy. With `trains=False`, it serves as a reference model, or is only evaluated."""
    algorithm = recipe.algorithm
    actor = Actor(
        _network(recipe, folder, hardware),
        _learner_settings(recipe),
        loss=algorithm.build_loss(),
        lr=algorithm.lr,
        schedule=algorithm.schedule,
        clip=algorithm.max_grad_norm,
        temperature=1.0 if algorithm.offline else recipe.sampling.temperature,
        skips_zero_advantage_rows=algorithm.skips_zero_advantage_rows,
        trains=trains,
        entropy=bool(algorithm.entropy) and trains,
        top_temperature=recipe.distillation.temperature if recipe.distillation else 1.0,
    )
    if trains and recipe.sampling.routing_replay and not actor.network.routers:
        kind = type(actor.network.model).__name__
        raise UserError(
            f"sampling.routing_replay: the routers of {kind} cannot be given their experts, so leave it out"
        )
    actor.frees_gradients = True
    if actor.optimizer:
        actor.optimizer.configure(algorithm.adam)
    return actor


def make_teacher(recipe: Recipe, folder: Path, hardware: Hardware) -> Actor:
    return make_actor(recipe.model_copy(update={"lora": None}), folder, hardware, trains=False)


def make_critic(recipe: Recipe, folder: Path, hardware: Hardware) -> Critic:
    assert recipe.critic_method
    # A critic never trains its vision tower. It may keep only the lowest layers, so it freezes none of them.
    vision = recipe.vision.model_copy(update={"frozen": True}) if recipe.vision else None
    model = recipe.model.model_copy(update={"frozen_share": None})
    network = _network(recipe.model_copy(update={"vision": vision, "model": model}), folder, hardware)
    settings = recipe.critic_method.critic
    critic = Critic(network, _learner_settings(recipe), settings, recipe.algorithm.max_grad_norm)
    critic.frees_gradients = True
    assert critic.optimizer
    critic.optimizer.configure(settings.adam(recipe.algorithm.adam))
    return critic


def make_sampling_network(recipe: Recipe, folder: Path, hardware: Hardware) -> Network:
    """Load a copy of the model for an embedded sampler that does not share the actor's."""
    adapt, context = _adapter_factory(recipe), recipe.sampling.context
    return Network.for_sampling(folder, hardware, adapt, recipe.vision, context, recipe.model.frozen_share)


def _network(recipe: Recipe, folder: Path, hardware: Hardware) -> Network:
    model, adapt, context = recipe.model, _adapter_factory(recipe), recipe.sampling.context
    network = Network(folder, hardware, model.attention, adapt, recipe.vision, context, model.frozen_share)
    if network.kernel != "auto" and hardware.device != "cuda":  # there, the learner tests whichever it uses
        kernels.verify(network)
    return network


def _adapter_factory(recipe: Recipe) -> Callable[[Any], Adapter] | None:
    return partial(Adapter, settings=recipe.lora, seed=recipe.seed, base=recipe.model.name) if recipe.lora else None


def _learner_settings(recipe: Recipe) -> LearnerSettings:
    shares_gpu = any(sampler.shares_gpu for sampler in recipe.samplers.values())
    return recipe.learner.model_copy(update={"offload_optimizer": True}) if shares_gpu else recipe.learner
