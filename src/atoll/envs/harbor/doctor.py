"""Whether a container engine can hold the tasks, at the concurrency asked for."""

import math
import shutil
import sys
from pathlib import Path

from atoll.core.errors import EpisodeFailure
from atoll.core.records import Check
from atoll.envs.base import Context
from atoll.sandbox.compose import read_project
from atoll.sandbox.engine import connect
from atoll.sandbox.images import Images
from atoll.sandbox.machine import Blueprint

# What a task that names no limit is expected to use.
ASSUMED_CPUS, ASSUMED_MEMORY_MB, ASSUMED_STORAGE_MB = 1, 2048, 1024


async def examine(choice: str | None, context: Context, plans: list[Blueprint]) -> list[Check]:
    async with connect(choice) as engine:
        info, local = engine.info, engine.address.startswith("unix://")
        name = f"{'Podman' if engine.podman else 'Docker'} {info['ServerVersion']} at {engine.address}"
        checks = [Check("container engine", True, name)]
        # Podman does not fill in the CPU flags of this reply.
        if lacking := [flag for flag in ("MemoryLimit", "CpuCfsQuota")[: 2 - engine.podman] if not info.get(flag)]:
            checks.append(Check("limits", False, f"the engine lacks {' and '.join(lacking)}: turn on cgroups for it"))
        if context.needs.processes and not (local and sys.platform == "linux"):
            checks.append(Check("relay", False, "an agent inside the sandbox needs an engine on this Linux machine"))
        images, sized, missing, refused = Images(engine), [], 0, []
        for plan in plans:
            try:
                sized.append((plan, len((await read_project(engine, plan))["services"]) if plan.compose_file else 1))
                missing += not plan.compose_file and not await images.has(plan.image or await images.tag(plan.folder))
            except EpisodeFailure as error:
                refused.append(error.detail)
        if refused and not sized:
            return [*checks, Check("images", False, refused[0])]
        if refused:
            share = f"{len(refused):,} of {len(plans):,}"
            checks.append(
                Check("images", True, f"{share} tasks cannot start, and get no reward, such as: {refused[0]}")
            )
        projects = sum(plan.compose_file is not None for plan, _ in sized)
        unsafe = missing + projects > 0 and images.kills_builds and not await images.direct()
    detail = f"{len(sized) - projects - missing} ready, {missing} to build or pull, {projects} from compose files"
    if not (can := bool(shutil.which(images.program)) or not missing + projects):
        detail += f": install the {images.program} command"
    elif unsafe:
        detail += (
            ". This Podman kills builds while containers start, and its store cannot be opened from here:"
            " use Podman 4.6 or later, or first run `atoll data check` on the tasks, which builds them one at a time"
        )
    checks.append(Check("images", can, detail))
    # A group's episodes share a task, so the largest task may fill every place at once.
    megabytes = info["MemTotal"] // 2**20
    cpus = max((min((plan.cpus or ASSUMED_CPUS) * size, info["NCPU"]) for plan, size in sized), default=0)
    memories = [(plan.memory_mb or ASSUMED_MEMORY_MB) * size for plan, size in sized]
    fitting = [memory for memory in memories if memory <= megabytes]
    if fitting and len(fitting) < len(memories):
        too_large = len(memories) - len(fitting)
        checks.append(Check("memory", True, f"{too_large:,} tasks ask for more than the engine has, and may run out"))
    disk = max((plan.storage_mb or ASSUMED_STORAGE_MB for plan, _ in sized), default=0)
    checks.append(capacity("CPU", "cores", cpus, info["NCPU"], context.concurrency))
    checks.append(capacity("memory", "MB", max(fitting or memories, default=0), megabytes, context.concurrency))
    if local and (store := Path(info["DockerRootDir"])).exists():
        checks.append(capacity("disk", "MB", disk, shutil.disk_usage(store).free // 2**20, context.concurrency))
    else:
        checks.append(Check("disk", True, "not checked: the engine keeps its data on another machine"))
    return checks


def capacity(name: str, unit: str, each: float, total: float, concurrency: int) -> Check:
    detail = f"{concurrency} at once need up to {each * concurrency:.10g} {unit} of {total:.10g}"
    fit = math.floor(total / each + 1e-9) if each else concurrency
    if fit >= concurrency:
        return Check(name, True, detail)
    advice = (
        f"lower `concurrency` to {fit}" if fit else f"even one is too many; leave out the tasks that ask {each:.10g}"
    )
    return Check(name, False, f"{detail}: {advice}")
