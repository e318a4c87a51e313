"""Check the machine, and a recipe on it, without loading a model or downloading its weights."""

import os
import platform
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from safetensors import SafetensorError, safe_open

from atoll.cli.doctor.idle import idle_replies
from atoll.config.identity import refuse_changes
from atoll.config.plan import Plan
from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.core.records import Check, Split
from atoll.core.settings import is_url
from atoll.envs.base import Context
from atoll.envs.shell import ShellSettings
from atoll.model.settings import ModelSettings
from atoll.run.critics import check_pretrained
from atoll.store.places import inspect_out

if TYPE_CHECKING:
    from atoll.model.hardware import Hardware

GB = 1e9


def examine(recipe: Recipe | None) -> list[Check]:
    """A mistake in the recipe raises `UserError`. What the machine lacks is a failed check."""
    if not recipe:
        return _machine(ModelSettings(name="none"))[0] + ShellSettings().doctor(Context(1), [])
    given: dict[Split, bool] = {
        "train": any(env.tasks for env in recipe.envs),
        "eval": any(env.eval_tasks for env in recipe.envs),
    }
    plan = Plan.make(recipe, tuple(split for split in given if given[split]), weights=False)
    check_pretrained(plan)
    trains = given["train"] or not given["eval"]
    place = check_out(plan) if trains else Path.cwd()
    trials = [check for n, env in enumerate(recipe.envs) for check in env.trial(plan.of_env(n, "train", "eval"))]
    parts = plan.checks() + trials
    if all(check.ok for check in parts) and not (recipe.cluster and recipe.cluster.address):
        parts += idle_replies(plan)
    if recipe.tinker:
        return _tasks(plan) + parts

    import torch

    from atoll.model import kernels

    checks, hardware, free = _machine(recipe.model)
    native = False
    if free:
        checks.append(kernels.check(recipe.model, plan.model, hardware))
        if checks[-1].ok and hardware.device == "cpu":
            reason = kernels.why_not_native(plan.model, hardware)
            native = reason is None
            # A run without them is only slower, so this never fails.
            told = _kernels_used(recipe) if native else f"not used, so steps are slower: {reason}"
            checks.append(Check("CPU kernels", True, told))
    if free and hardware.device == "cuda" and not (recipe.cluster and recipe.cluster.address):
        found = torch.cuda.device_count()
        checks.append(Check("GPUs", recipe.gpus_needed <= found, f"{recipe.gpus_needed} needed, {found} here"))
    return checks + _tasks(plan) + _room(plan, hardware, free, trains, native, place) + parts


def _machine(model: ModelSettings) -> tuple[list[Check], "Hardware", int]:
    """With the device's free memory, or 0 if it is not here. What it would need can still be said."""
    import torch

    from atoll.model.hardware import Hardware, choose

    software = Check("software", True, f"Python {platform.python_version()}, PyTorch {torch.__version__}")
    try:
        hardware = choose(model)
    except UserError as error:
        absent = Hardware(model.device, "fp32" if model.precision == "fp32" else "bf16")
        return [software, Check("device", False, str(error))], absent, 0
    free = torch.cuda.mem_get_info()[0] if hardware.device == "cuda" else psutil.virtual_memory().available
    told = f"{hardware.device} in {hardware.precision}; {os.cpu_count()} cores, {free / GB:.1f} GB free"
    return [software, Check("device", True, told)], hardware, free


def _kernels_used(recipe: Recipe) -> str:
    """Which parts of this recipe run on the kernels, given that its model can."""
    if recipe.sampler.kind != "embedded":
        sampler = f"the sampler is {recipe.sampler.kind}, which has its own"
    elif recipe.lora:
        sampler = "the sampler uses them, with the adapter and under any constraint"
    else:
        sampler = "the sampler uses them, under any constraint too"
    if recipe.cluster and recipe.cluster.learner_ranks > 1:
        learner = "the learner does not, since it is sharded"
    elif recipe.model.attention != "auto":
        learner = "the learner uses them, except for attention, since model.attention is set"
    else:
        learner = "the learner uses them"
    return f"compiled for this processor and model: {sampler}; {learner}"


def _tasks(plan: Plan) -> list[Check]:
    if not (first := (plan.tasks["train"] or plan.tasks["eval"] or [*enumerate(plan.rows)])[:200]):
        return [Check("tasks", False, "there are none: set envs.0.tasks")]
    longest = max(len(plan.renderer.encode(plan.renderer.render(task.messages()))) for _, task in first)
    counts = f"{len(plan.tasks['train'])} to train on, {len(plan.tasks['eval']) + len(plan.rows)} held out"
    fits = f"the longest of the first {len(first)} prompts takes {longest} of {plan.context} tokens"
    fits += ", before any system prompt and tools are added"
    if leaked := sum(leak["count"] for leak in plan.leaks().values()):
        counts += f", of which {leaked} are also trained on"
    if copy_of := plan.held_out_rows.get("copy_of"):
        counts += f", and {len(copy_of) - len(set(copy_of))} are copies of others"
    return [Check("tasks", True, counts), Check("context", longest < plan.context, fits)]


def _room(plan: Plan, hardware: "Hardware", free: int, trains: bool, native: bool, place: Path) -> list[Check]:
    from atoll.cli.doctor.memory import estimate

    recipe = plan.recipe
    for file in plan.model.glob("*.safetensors"):
        try:
            with safe_open(file, "pt"):
                pass
        except SafetensorError as error:
            raise UserError(f"{file} is damaged: {error}") from None
    memory = estimate(plan, hardware, trains, native)
    learner = f"weights and optimizer take {memory.state / GB:.1f} GB"
    learner += f" on each of {recipe.cluster.learner_ranks} ranks" if recipe.cluster else ""
    learner += f", and an episode of {plan.context} tokens about {memory.activations / GB:.1f} GB more" * trains
    learner += f"; {memory.host / GB:.0f} GB in all are offloaded to the hosts" * bool(memory.host)
    sampler = f"weights and one full context take {memory.sampler / GB:.1f} GB"
    sampler += f" on each of a replica's {recipe.sampler.gpus} GPUs" * (recipe.sampler.gpus > 1)
    stored = memory.checkpoint * (recipe.checkpoint.keep + 1) + memory.export
    room = shutil.disk_usage(next(path for path in (place, *place.parents) if path.exists())).free
    disk = f"checkpoints take up to {stored / GB:.1f} GB (checkpoint.keep); {room / GB:.0f} GB free"
    # A CPU's runs seldom fill the context, and share their memory with much else.
    fits = not free or memory.state + memory.activations * (hardware.device == "cuda") < free
    if free and not (recipe.cluster and recipe.cluster.address):
        fits &= memory.host < psutil.virtual_memory().available
    checks = [
        Check("model", True, f"{recipe.model.name}, {memory.parameters / 1e6:,.1f}M parameters"),
        Check("learner memory", fits, learner),
        Check("sampler memory", not free or memory.sampler < free, sampler),
    ]
    if memory.peak:
        told = f"about {memory.peak / GB:.1f} GB, once the prefix cache and a micro-batch are full"
        if free and memory.peak > free:
            told += ". That is more than is free: lower sampling.cache_mb or learner.micro_batch_tokens, or use [lora]"
        checks.append(Check("peak memory", True, told))  # a short run may never fill them
    return [*checks, Check("disk", stored < room, disk)]


def check_out(plan: Plan) -> Path:
    """Refuse an `out` that training would refuse, but download no checkpoint. Return where the run would work."""
    folder = inspect_out(plan.recipe.out)
    refuse_changes(folder, plan.identity(), plan.made_for)
    if not is_url(plan.recipe.out):
        folder.resume_point(plan.recipe.steps)
    return folder.path
