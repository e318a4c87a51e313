"""Rules about where a recipe's parts run: between its tables, and against its model's configuration."""

from pathlib import Path
from typing import TYPE_CHECKING

from atoll.core.errors import UserError
from atoll.core.images import images_of
from atoll.core.records import Task
from atoll.core.vision import IF_ASKED, Layout
from atoll.envs.servers.settings import McpSettings
from atoll.model.settings import is_hybrid, is_quantised, key_value_heads
from atoll.tasks.pictures import unshown

if TYPE_CHECKING:
    from atoll.gateway.render import Renderer
    from atoll.run.config.recipe import Recipe
    from atoll.run.config.teacher import Teacher


def check_placement(recipe: "Recipe") -> None:
    cluster, learner, sampler = recipe.cluster, recipe.learner, recipe.sampler
    ranks, together = cluster.learner_ranks if cluster else 1, learner.tensor_parallel * learner.context_parallel
    embedded = [name for name, each in recipe.samplers.items() if each.kind == "embedded"]
    islands, offloads = recipe.islands, learner.offload_optimizer or learner.offload_activations
    neighbours = islands and islands.index is None and islands.count > 1
    # Each table, rollout worker and island counts its own sessions, and by default an MCP server gets one in all.
    servers = [env for env in recipe.envs if isinstance(env, McpSettings) and env.url]
    clients = (cluster.rollout_workers if cluster else 1) * (islands.count if islands else 1)
    crowded = any(not env.sessions and clients * sum(e.url == env.url for e in servers) > 1 for env in servers)
    broken = {
        "several [[envs]], rollout workers or islands would use one MCP server at once: "
        "set sessions if it keeps its clients' state apart, or else start it with command": crowded,
        f"cluster.learner_ranks = {ranks} is no multiple of tensor_parallel × context_parallel = {together}": (
            ranks % together
        ),
        f"publish_every = {recipe.publish_every} needs max_lag = {recipe.publish_every - 1} or more": (
            recipe.publish_every > recipe.max_lag + 1
        ),
        "secrets has no effect without [cluster] or [cloud]": recipe.secrets and not (cluster or recipe.cloud),
        "repeatable needs the embedded sampler, in one process": (
            recipe.repeatable and (cluster or recipe.eval.sampler or not embedded)
        ),
        "several replicas of the embedded sampler need [cluster]": (
            not cluster and any(recipe.samplers[name].replicas > 1 for name in embedded)
        ),
        "sampling.cache_mb has no effect without an embedded sampler": recipe.sampling.cache_mb and not embedded,
        "sampler.shares_gpu needs max_lag = 0, since the two take turns": sampler.shares_gpu and recipe.max_lag,
        "only the training sampler can have shares_gpu": recipe.eval.sampler and recipe.eval.sampler.shares_gpu,
        f"with shares_gpu, sampler.replicas × gpus must be at most the learner's {ranks} ranks": (
            sampler.shares_gpu and sampler.replicas * sampler.gpus > ranks
        ),
        'transfer = "collective" has no effect with [lora]: an adapter goes through files': (
            recipe.lora and any(each.transfer == "collective" for each in recipe.samplers.values())
        ),
        "gateway.port cannot be set with several rollout workers, which may share a node": (
            cluster and cluster.rollout_workers > 1 and recipe.gateway.port
        ),
        'learner.offload_optimizer and offload_activations have no effect with model.device = "cpu"': (
            offloads and recipe.model.device == "cpu"
        ),
        "islands cannot share sampler.urls or gateway.port: start each by itself, with islands.index": (
            neighbours and (sampler.urls or recipe.gateway.port)
        ),
        "repeatable cannot go with islands.quorum, since timing then decides the rounds": (
            recipe.repeatable and islands and islands.needed < islands.count
        ),
        "solver_turns has no effect above agent.max_turns": any(
            (getattr(env, "solver_turns", None) or 0) > recipe.agent.max_turns for env in recipe.envs
        ),
        'a cluster has CPUs or CUDA, so model.device cannot be "mps"': cluster and recipe.model.device == "mps",
    }
    for message, is_broken in broken.items():
        if is_broken:
            raise ValueError(message)


def check_model(recipe: "Recipe", model: Path) -> None:
    learner, heads = recipe.learner, key_value_heads(model)
    served = _outside_engine(recipe)
    if served and is_quantised(model) and not recipe.lora:
        raise UserError(f"{served} would hold this model quantised, and takes no full weights then: use [lora]")
    if heads and heads % learner.tensor_parallel:
        raise UserError(f"learner.tensor_parallel must divide the model's {heads} key-value heads")
    if learner.context_parallel > 1 and is_hybrid(model):
        raise UserError("learner.context_parallel needs plain attention in every layer, and this model is a hybrid")


def check_images(recipe: "Recipe", renderer: "Renderer", teacher: "Teacher | None", tasks: list[Task]) -> None:
    layout, limit = renderer.layout, recipe.vision and recipe.vision.max_images
    served = _outside_engine(recipe)
    if not layout and any(env.kind == "browser" for env in recipe.envs):
        raise UserError(f'kind = "browser" needs a model that sees, and {recipe.model.name} takes text only')
    if layout and recipe.tinker:
        raise UserError("atoll sends no images to Tinker: choose a model that takes text only, or leave out [tinker]")
    if layout and served and (layout.per_tile or (recipe.vision and not recipe.vision.frozen)):
        raise UserError(f'atoll sends images to {served} only for Qwen with a frozen tower: use kind = "embedded"')
    if layout and teacher and Layout.of(teacher.folder, recipe.vision) != layout:
        raise UserError("algorithm.teacher must turn an image into the same tokens as the student does")
    for task in (task for task in tasks if layout or task.images or not isinstance(task.prompt, str)):
        images = [image for message in task.messages() for image in images_of(message.get("content"))]
        if layout and not images and (cause := unshown(task)):
            raise UserError(f"task {task.id}: {cause}")
        if images and not layout:
            cure = f"choose one that sees, such as SmolVLM or Qwen-VL ({IF_ASKED[0]} needs a [vision] table)"
            raise UserError(f"task {task.id} has an image, but {recipe.model.name} takes text only: {cure}")
        if limit and len(images) > limit:
            raise UserError(f"task {task.id} has {len(images)} images, over vision.max_images = {limit}")
        try:
            for image in images:
                assert layout
                layout.grid(image.width, image.height)
        except ValueError as error:
            raise UserError(f"task {task.id}: {error}") from None


def _outside_engine(recipe: "Recipe") -> str | None:
    return next((each.kind for each in recipe.samplers.values() if each.kind != "embedded"), None)
