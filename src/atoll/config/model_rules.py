"""Rules between a recipe and its model, which are checked from the model's configuration before it loads."""

from pathlib import Path

from atoll.config.recipe import Recipe
from atoll.config.teacher import TeacherFiles
from atoll.core.errors import UserError
from atoll.core.images import images_of
from atoll.core.records import Task
from atoll.core.vision import IF_ASKED, Layout
from atoll.gateway.render import Renderer
from atoll.model.settings import is_hybrid, is_quantised, key_value_heads
from atoll.tasks.pictures import unshown


def check_model(recipe: Recipe, model: Path) -> None:
    learner, heads = recipe.learner, key_value_heads(model)
    served = _outside_engine(recipe)
    if served and is_quantised(model) and not recipe.lora:
        raise UserError(f"{served} would hold this model quantised, and takes no full weights then: use [lora]")
    if heads and heads % learner.tensor_parallel:
        raise UserError(f"learner.tensor_parallel must divide the model's {heads} key-value heads")
    if learner.context_parallel > 1 and is_hybrid(model):
        raise UserError("learner.context_parallel needs plain attention in every layer, and this model is a hybrid")


def check_images(recipe: Recipe, renderer: Renderer, teacher: TeacherFiles | None, tasks: list[Task]) -> None:
    layout, limit = renderer.layout, recipe.vision and recipe.vision.max_images
    served = _outside_engine(recipe)
    for env in recipe.envs:
        if env.needs_vision and not layout:
            raise UserError(f'kind = "{env.kind}" needs a model that sees, and {recipe.model.name} takes text only')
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


def _outside_engine(recipe: Recipe) -> str | None:
    return next((each.kind for each in recipe.samplers.values() if each.kind != "embedded"), None)
