"""Check the machine, and a recipe on it, without loading a model."""

import math
import os
import platform
import shutil
from pathlib import Path

import psutil
from safetensors import SafetensorError, safe_open

from atoll.core.errors import UserError
from atoll.core.records import Check
from atoll.envs.base import Context
from atoll.envs.shell import ShellSettings
from atoll.model.settings import ModelSettings
from atoll.run.critics import check_pretrained
from atoll.run.folder import RunFolder, check_place
from atoll.run.plan import Plan
from atoll.run.recipe import Recipe

GB = 1e9


def examine(recipe: Recipe | None) -> list[Check]:
    """A mistake in the recipe raises `UserError`. What the machine lacks is a failed check."""
    plan = None
    if recipe:
        trains = any(env.tasks for env in recipe.envs) or not any(env.eval_tasks for env in recipe.envs)
        plan = Plan.make(recipe, ("train", "eval") if trains else ("eval",))
        check_pretrained(plan)
        if trains:
            check_place(Path(recipe.out))
            folder = RunFolder(Path(recipe.out))
            folder.refuse_changes(plan.identity(), plan.made_for)
            folder.resume_point(recipe.steps)

    import torch

    from atoll.model.hardware import choose

    hardware = choose(recipe.model if recipe else ModelSettings(name="none"))
    memory = torch.cuda.mem_get_info()[0] if hardware.device == "cuda" else psutil.virtual_memory().available
    checks = [
        Check("software", True, f"Python {platform.python_version()}, PyTorch {torch.__version__}"),
        Check(
            "device",
            True,
            f"{hardware.device} in {hardware.precision}; {os.cpu_count()} cores, {memory / GB:.1f} GB free",
        ),
    ]
    if not plan:
        return checks + ShellSettings().doctor(Context(1), [])
    return checks + _tasks(plan) + _room(plan, memory, hardware.dtype.itemsize) + plan.checks()


def _tasks(plan: Plan) -> list[Check]:
    first = (plan.tasks["train"] or plan.tasks["eval"])[:200]
    longest = max(len(plan.renderer.encode(plan.renderer.render(task.messages()))) for _, task in first)
    counts = f"{len(plan.tasks['train'])} to train on, {len(plan.tasks['eval'])} held out"
    fits = f"the longest of the first {len(first)} prompts takes {longest} of {plan.context} tokens"
    fits += ", before any system prompt and tools are added"
    return [Check("tasks", True, counts), Check("context", longest < plan.context, fits)]


def _room(plan: Plan, memory: int, width: int) -> list[Check]:
    recipe, count = plan.recipe, 0
    for file in plan.model.glob("*.safetensors"):
        try:
            with safe_open(file, "pt") as tensors:
                count += sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(f"{file} is damaged: {error}") from None
    trained = (2 if recipe.with_critic else 1) * bool(plan.tasks["train"])
    # Masters, gradients and Adam's two moments are fp32. So is a model while it loads.
    needed = count * (max(4, trained * (16 + width % 4)) + width * bool(recipe.max_lag))
    stored = count * (12 * trained * (recipe.checkpoint.keep + 1) + 4 * bool(trained))
    place = next(path for path in (Path(recipe.out), *Path(recipe.out).parents) if path.exists())
    free = shutil.disk_usage(place).free
    return [
        Check("model", True, f"{recipe.model.name}, {count / 1e6:.1f}M parameters"),
        Check("memory", needed < memory, f"weights and optimizer take {needed / GB:.1f} GB, before activations"),
        Check(
            "disk",
            stored < free,
            f"checkpoints take up to {stored / GB:.1f} GB (checkpoint.keep); {free / GB:.0f} GB free",
        ),
    ]
