"""Check the machine, and a recipe on it, without loading a model or downloading its weights."""

import os
import platform
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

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
from atoll.model import fla
from atoll.model.settings import ModelSettings
from atoll.placement.sampler_choice import choose_sampler
from atoll.run.critics import check_pretrained
from atoll.store.places import inspect_out

if TYPE_CHECKING:
    from atoll.cli.doctor.memory import Memory
    from atoll.model.hardware import Hardware

GB = 1e9


class _Machine(NamedTuple):
    checks: list[Check]
    hardware: "Hardware"
    # The device's free memory in bytes. It is 0 if this machine lacks the device, whose needs can still be estimated.
    free: int


def examine(recipe: Recipe | None) -> list[Check]:
    """Return the checks. A mistake in the recipe raises `UserError`, but what the machine lacks is a failed check."""
    if not recipe:
        return _check_machine(ModelSettings(name="none")).checks + ShellSettings().doctor(Context(1), [])
    splits: list[Split] = []
    if any(env.tasks for env in recipe.envs):
        splits.append("train")
    if splits or any(env.eval_tasks for env in recipe.envs):  # some training tasks may be held out
        splits.append("eval")
    plan = choose_sampler(Plan.make(recipe, tuple(splits), weights=False))
    recipe = plan.recipe
    check_pretrained(plan)
    trains = splits != ["eval"]
    work_folder = check_out(plan) if trains else Path.cwd()
    part_checks = _check_parts(plan)
    if recipe.tinker:
        return _check_tasks(plan) + part_checks

    machine = _check_machine(recipe.model)
    checks = list(machine.checks)
    if _runs_here(recipe):
        checks += fla.checks(plan.model, machine.hardware.device)
    native = False
    if machine.free:
        kernel_checks, native = _check_kernels(plan, machine.hardware)
        checks += kernel_checks
        if machine.hardware.device == "cuda" and _runs_here(recipe):
            checks.append(_check_gpus(recipe))
    if recipe.learner_ranks > 1:
        checks.append(_check_layout(plan, machine))
    return checks + _check_tasks(plan) + _check_resources(plan, machine, trains, native, work_folder) + part_checks


def _runs_here(recipe: Recipe) -> bool:
    """Return False if the run joins an existing cluster, about whose machines this one says nothing."""
    return not (recipe.cluster and recipe.cluster.address)


def _check_parts(plan: Plan) -> list[Check]:
    """Check what the recipe's parts need, and try its environments."""
    trials = []
    for index, env in enumerate(plan.recipe.envs):
        trials += env.trial(plan.tasks_of_env(index, "train", "eval"))
    checks = plan.checks() + trials
    if all(check.ok for check in checks) and _runs_here(plan.recipe):
        checks += idle_replies(plan) + plan.judge_trials()
    return checks


def _check_machine(model: ModelSettings) -> _Machine:
    import torch

    from atoll.model.hardware import Hardware, choose

    software = Check("software", True, f"Python {platform.python_version()}, PyTorch {torch.__version__}")
    try:
        hardware = choose(model)
    except UserError as error:
        absent = Hardware(model.device, "fp32" if model.precision == "fp32" else "bf16")
        return _Machine([software, Check("device", False, str(error))], absent, free=0)
    free = torch.cuda.mem_get_info()[0] if hardware.device == "cuda" else psutil.virtual_memory().available
    detail = f"{hardware.device} in {hardware.precision}; {os.cpu_count()} cores, {free / GB:.1f} GB free"
    return _Machine([software, Check("device", True, detail)], hardware, free)


def _check_gpus(recipe: Recipe) -> Check:
    import torch

    present = torch.cuda.device_count()
    return Check("GPUs", recipe.gpus_needed <= present, f"{recipe.gpus_needed} needed, {present} here")


def _check_layout(plan: Plan, machine: _Machine) -> Check:
    from atoll.cli.doctor.layout import check_layout
    from atoll.model.hardware import Hardware

    return check_layout(plan, machine.hardware if machine.free else Hardware("cpu", "fp32"))


def _check_kernels(plan: Plan, hardware: "Hardware") -> tuple[list[Check], bool]:
    """Return the checks, and whether the model runs on atoll's own CPU kernels."""
    from atoll.model import kernels

    check = kernels.check(plan.recipe.model, plan.model, hardware)
    if not check.ok or hardware.device != "cpu":
        return [check], False
    reason = kernels.why_not_native(plan.model, hardware)
    native = reason is None
    detail = _kernels_used(plan.recipe) if native else f"not used, so steps are slower: {reason}"
    return [check, Check("CPU kernels", True, detail)], native  # a run without them is only slower, so this passes


def _kernels_used(recipe: Recipe) -> str:
    """Say which parts of this recipe run on the CPU kernels, given that its model can."""
    if recipe.sampler.is_server:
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


def _check_tasks(plan: Plan) -> list[Check]:
    first = (plan.tasks["train"] or plan.tasks["eval"] or list(enumerate(plan.rows)))[:200]
    if not first:
        return [Check("tasks", False, "there are none: set envs.0.tasks")]

    counts = f"{len(plan.tasks['train'])} to train on, {len(plan.tasks['eval']) + len(plan.rows)} held out"
    if leaked := sum(leak["count"] for leak in plan.leaks().values()):
        counts += f", of which {leaked} are also trained on"
    if copy_of := plan.held_out_duplicates.get("copy_of"):
        counts += f", and {len(copy_of) - len(set(copy_of))} are copies of others"

    longest = max(len(plan.renderer.encode(plan.renderer.render(task.messages()))) for _, task in first)
    lengths = (
        f"the longest of the first {len(first)} prompts takes {longest} of {plan.context} tokens, "
        "before any system prompt and tools are added"
    )
    return [Check("tasks", True, counts), Check("context", longest < plan.context, lengths)]


def _check_resources(plan: Plan, machine: _Machine, trains: bool, native: bool, work_folder: Path) -> list[Check]:
    """Check that the model's files can be read, and that the run fits in memory and on disk."""
    from atoll.cli.doctor.memory import estimate

    for file in plan.model.glob("*.safetensors"):
        try:
            with safe_open(file, "pt"):
                pass
        except SafetensorError as error:
            raise UserError(f"{file} is damaged: {error}") from None
    recipe = plan.recipe
    memory = estimate(plan, machine.hardware, trains, native)
    checks = [
        Check("model", True, f"{recipe.model.name}, {memory.parameters / 1e6:,.1f}M parameters"),
        _check_learner_memory(plan, machine, memory, trains),
        _check_sampler_memory(recipe, machine, memory),
    ]
    if memory.peak:
        detail = f"about {memory.peak / GB:.1f} GB, once the prefix cache and a micro-batch are full"
        if machine.free and memory.peak > machine.free:
            detail += (
                ". That is more than is free: lower sampling.cache_mb or learner.micro_batch_tokens, or use [lora]"
            )
        checks.append(Check("peak memory", True, detail))  # this passes, since a short run may never fill them
    return [*checks, _check_disk(recipe, memory, work_folder)]


def _check_learner_memory(plan: Plan, machine: _Machine, memory: "Memory", trains: bool) -> Check:
    recipe = plan.recipe
    detail = f"weights and optimizer take {memory.state / GB:.1f} GB"
    if recipe.cluster:
        detail += f" on the fullest of {recipe.cluster.learner_ranks} ranks"
    if trains:
        detail += f", and an episode of {plan.context} tokens about {memory.activations / GB:.1f} GB more"
    if memory.host:
        detail += f"; {memory.host / GB:.0f} GB in all are offloaded to the hosts"
    if not machine.free:
        return Check("learner memory", True, detail)

    # Activations count only on a GPU. Runs on a CPU seldom fill the context, and share their memory with much else.
    needed = memory.state + memory.activations if machine.hardware.device == "cuda" else memory.state
    offload_fits = not _runs_here(recipe) or memory.host < psutil.virtual_memory().available
    return Check("learner memory", needed < machine.free and offload_fits, detail)


def _check_sampler_memory(recipe: Recipe, machine: _Machine, memory: "Memory") -> Check:
    detail = f"weights and one full context take {memory.sampler / GB:.1f} GB"
    if recipe.sampler.gpus > 1:
        detail += f" on each of a replica's {recipe.sampler.gpus} GPUs"
    return Check("sampler memory", not machine.free or memory.sampler < machine.free, detail)


def _check_disk(recipe: Recipe, memory: "Memory", work_folder: Path) -> Check:
    # A new checkpoint is written before the oldest is deleted.
    needed = memory.checkpoint * (recipe.checkpoint.keep + 1) + memory.export
    what = "checkpoints"
    if islands := recipe.islands:
        # An island's three vectors are as large as a checkpoint, and one of them is in each checkpoint too.
        needed += memory.checkpoint * (1 + (recipe.checkpoint.keep + 1) / 3)
        needed *= islands.count if islands.index is None else 1
        what = "checkpoints and the islands' vectors"
    nearest = next(path for path in (work_folder, *work_folder.parents) if path.exists())
    free = shutil.disk_usage(nearest).free
    detail = f"{what} take up to {needed / GB:.1f} GB (checkpoint.keep); {free / GB:.0f} GB free"
    return Check("disk", needed < free, detail)


def check_out(plan: Plan) -> Path:
    """Refuse an `out` that training would refuse, but download no checkpoint. Return where the run would work."""
    folder = inspect_out(plan.recipe.out)
    refuse_changes(folder, plan.identity(), plan.made_for)
    if not is_url(plan.recipe.out):
        folder.resume_point(plan.recipe.steps)
    return folder.path
