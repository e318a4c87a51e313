"""Rules between a recipe and its model, which are checked from the model's configuration before it loads."""

from pathlib import Path

from atoll.config.recipe import Recipe
from atoll.config.teacher import TeacherFiles
from atoll.core.errors import UserError
from atoll.core.images import images_of
from atoll.core.records import Task
from atoll.core.vision import OPTIONAL_VISION, Layout
from atoll.gateway.render import Renderer
from atoll.model.settings import context_length, expert_count, is_hybrid, is_quantised, key_value_heads, layer_count
from atoll.tasks.images import missing_image_problem


def choose_context(recipe: Recipe, model: Path, teacher: TeacherFiles | None) -> int | None:
    """Return the most tokens that a sequence may have, or None if neither the recipe nor a model says."""
    limits = [context_length(model)]
    if teacher:
        limits.append(context_length(teacher.folder))
    limit = min((limit for limit in limits if limit), default=None)
    wanted = recipe.sampling.context
    if limit and wanted and wanted > limit:
        raise UserError(f"sampling.context = {wanted} is over the model's own limit of {limit}")
    return wanted or limit


def check_model(recipe: Recipe, model: Path, teacher: TeacherFiles | None = None) -> None:
    engine = _external_engine(recipe)
    if engine and is_quantised(model) and not recipe.lora:
        raise UserError(f"{engine} would hold this model quantised, and takes no full weights then: use [lora]")
    if recipe.sampling.routing_replay is not None and not expert_count(model):
        raise UserError("sampling.routing_replay has no effect, since the model is not a mixture of experts")
    layers = layer_count(model)
    critic_layers = recipe.critic_method.critic.layers if recipe.critic_method else None
    if layers and critic_layers and critic_layers > layers:
        raise UserError(f"algorithm.critic.layers = {critic_layers}, but the model has only {layers}")
    stages = recipe.learner.pipeline_parallel or 1
    if critic_layers and critic_layers < stages:
        raise UserError(f"learner.pipeline_parallel = {stages} is more than algorithm.critic.layers = {critic_layers}")
    # A teacher is different: one with no experts is sharded as if the key were not set.
    if (recipe.learner.expert_parallel or 1) > 1 and not expert_count(model):
        raise UserError(f"learner.expert_parallel has no effect: {recipe.model.name} is not a mixture of experts")
    _check_layout(recipe, model, "the model")
    if teacher:
        _check_layout(recipe, teacher.folder, "the teacher")


def _check_layout(recipe: Recipe, folder: Path, role: str) -> None:
    """Check that this model can be divided between the ranks as `[learner]` asks."""
    learner = recipe.learner
    heads = key_value_heads(folder)
    if heads and heads % learner.tensor_parallel:
        raise UserError(f"learner.tensor_parallel must divide {role}'s {heads} key-value heads")
    if learner.context_parallel > 1 and is_hybrid(folder):
        raise UserError(f"learner.context_parallel needs plain attention in every layer, and {role} is a hybrid")
    experts = expert_count(folder)
    if experts and experts % (learner.expert_parallel or 1):
        raise UserError(f"learner.expert_parallel must divide {role}'s {experts} experts")
    stages = learner.pipeline_parallel or 1
    layers = layer_count(folder)
    if layers and layers < stages:
        raise UserError(f"learner.pipeline_parallel = {stages} is more than {role}'s {layers} layers")
    if stages > 1 and Layout.of(folder, recipe.vision):
        raise UserError(f"learner.pipeline_parallel passes only hidden states between stages, and {role} takes images")


def check_images(recipe: Recipe, renderer: Renderer, teacher: TeacherFiles | None, tasks: list[Task]) -> None:
    """Check that the model, the sampler and the teacher can all take the images of the environments and tasks."""
    layout = renderer.layout  # None for a model that takes text only
    if layout:
        _check_vision_model(recipe, layout, teacher)
    for env in recipe.envs:
        if env.needs_vision and not layout:
            raise UserError(f'kind = "{env.kind}" needs a model that sees, and {recipe.model.name} takes text only')
    for task in tasks:
        if layout or task.images or not isinstance(task.prompt, str):
            _check_task_images(recipe, layout, task)


def _check_vision_model(recipe: Recipe, layout: Layout, teacher: TeacherFiles | None) -> None:
    if recipe.tinker:
        raise UserError("atoll sends no images to Tinker: choose a model that takes text only, or leave out [tinker]")
    engine = _external_engine(recipe)
    trains_tower = recipe.vision is not None and not recipe.vision.frozen
    if engine and (layout.per_tile or trains_tower):
        raise UserError(f'atoll sends images to {engine} only for Qwen with a frozen tower: use kind = "embedded"')
    if teacher and Layout.of(teacher.folder, recipe.vision) != layout:
        raise UserError("algorithm.teacher must turn an image into the same tokens as the student does")


def _check_task_images(recipe: Recipe, layout: Layout | None, task: Task) -> None:
    images = [image for message in task.messages() for image in images_of(message.get("content"))]
    if not images:
        problem = missing_image_problem(task) if layout else None
        if problem:
            raise UserError(f"task {task.id}: {problem}")
        return
    if not layout:
        advice = f"choose one that sees, such as SmolVLM or Qwen-VL ({OPTIONAL_VISION[0]} needs a [vision] table)"
        raise UserError(f"task {task.id} has an image, but {recipe.model.name} takes text only: {advice}")
    limit = recipe.vision.max_images if recipe.vision else None
    if limit and len(images) > limit:
        raise UserError(f"task {task.id} has {len(images)} images, over vision.max_images = {limit}")
    try:
        for image in images:
            layout.grid(image.width, image.height)
    except ValueError as error:
        raise UserError(f"task {task.id}: {error}") from None


def _external_engine(recipe: Recipe) -> str | None:
    """Return "vllm" or "sglang" if one of the recipe's samplers is of that kind."""
    return next((sampler.kind for sampler in recipe.samplers.values() if sampler.is_server), None)
