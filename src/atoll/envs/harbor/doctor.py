"""Check that a container engine can run the tasks, at the recipe's concurrency."""

import math
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from atoll.core.errors import EpisodeFailure
from atoll.core.records import Check
from atoll.envs.base import Context
from atoll.sandbox.compose import read_project
from atoll.sandbox.engine import Engine, connect
from atoll.sandbox.images import Images
from atoll.sandbox.machine import MachineSpec

# A task that names no limit is expected to use this much.
ASSUMED_CPUS = 1
ASSUMED_MEMORY_MB = 2048
ASSUMED_STORAGE_MB = 1024


class _SizedTask(NamedTuple):
    spec: MachineSpec
    containers: int


async def examine(choice: str | None, context: Context, specs: list[MachineSpec]) -> list[Check]:
    """Check the engine that `choice` names, the tasks' images, and the room for `context.concurrency` episodes."""
    async with connect(choice) as engine:
        checks = _engine_checks(engine, context)
        images = Images(engine)
        tasks = []
        refusals = []
        missing = 0  # images that must be built or pulled
        for spec in specs:
            try:
                if spec.compose_file:
                    project = await read_project(engine, spec)
                    tasks.append(_SizedTask(spec, len(project["services"])))
                else:
                    tasks.append(_SizedTask(spec, 1))
                    if not await images.has(spec.image or await images.tag(spec.folder)):
                        missing += 1
            except EpisodeFailure as error:
                refusals.append(error.detail)
        if refusals and not tasks:
            return [*checks, Check("images", False, refusals[0])]
        if refusals:
            share = f"{len(refusals):,} of {len(specs):,}"
            detail = f"{share} tasks cannot start, and get no reward, such as: {refusals[0]}"
            checks.append(Check("images", True, detail))
        checks.append(await _image_check(images, tasks, missing))
    return checks + _capacity_checks(engine, tasks, context.concurrency)


def _is_local(engine: Engine) -> bool:
    return engine.address.startswith("unix://")


def _engine_checks(engine: Engine, context: Context) -> list[Check]:
    name = "Podman" if engine.podman else "Docker"
    checks = [Check("container engine", True, f"{name} {engine.info['ServerVersion']} at {engine.address}")]
    # Podman does not fill in the CPU flags of this reply.
    flags = ["MemoryLimit"] if engine.podman else ["MemoryLimit", "CpuCfsQuota"]
    if lacking := [flag for flag in flags if not engine.info.get(flag)]:
        checks.append(Check("limits", False, f"the engine lacks {' and '.join(lacking)}: turn on cgroups for it"))
    if context.needs.processes and not (_is_local(engine) and sys.platform == "linux"):
        checks.append(Check("relay", False, "an agent inside the sandbox needs an engine on this Linux machine"))
    return checks


async def _image_check(images: Images, tasks: list[_SizedTask], missing: int) -> Check:
    projects = sum(task.spec.compose_file is not None for task in tasks)
    detail = f"{len(tasks) - projects - missing} ready, {missing} to build or pull, {projects} from compose files"
    must_build = missing + projects > 0
    builds_may_be_killed = must_build and images.kills_builds and not await images.direct_build_command()
    if must_build and not shutil.which(images.program):
        return Check("images", False, f"{detail}: install the {images.program} command")
    if builds_may_be_killed:
        detail += (
            ". This Podman kills builds while containers start, and its store cannot be opened from here:"
            " use Podman 4.6 or later, or first run `atoll data check` on the tasks, which builds them one at a time"
        )
    return Check("images", True, detail)


def _capacity_checks(engine: Engine, tasks: list[_SizedTask], concurrency: int) -> list[Check]:
    """A group's episodes share a task, so there must be room for `concurrency` episodes of the largest task."""
    checks = []
    total_cpus = engine.info["NCPU"]
    total_memory = engine.info["MemTotal"] // 2**20
    cpus = [min((task.spec.cpus or ASSUMED_CPUS) * task.containers, total_cpus) for task in tasks]
    memories = [(task.spec.memory_mb or ASSUMED_MEMORY_MB) * task.containers for task in tasks]
    disks = [task.spec.storage_mb or ASSUMED_STORAGE_MB for task in tasks]

    fitting = [memory for memory in memories if memory <= total_memory]
    if fitting and len(fitting) < len(memories):
        too_large = len(memories) - len(fitting)
        checks.append(Check("memory", True, f"{too_large:,} tasks ask for more than the engine has, and may run out"))
    checks.append(capacity("CPU", "cores", max(cpus, default=0), total_cpus, concurrency))
    checks.append(capacity("memory", "MB", max(fitting or memories, default=0), total_memory, concurrency))
    if _is_local(engine) and Path(engine.info["DockerRootDir"]).exists():
        free_disk = shutil.disk_usage(engine.info["DockerRootDir"]).free // 2**20
        checks.append(capacity("disk", "MB", max(disks, default=0), free_disk, concurrency))
    else:
        checks.append(Check("disk", True, "not checked: the engine keeps its data on another machine"))
    return checks


def capacity(name: str, unit: str, per_episode: float, total: float, concurrency: int) -> Check:
    detail = f"{concurrency} at once need up to {per_episode * concurrency:.10g} {unit} of {total:.10g}"
    episodes_that_fit = math.floor(total / per_episode + 1e-9) if per_episode else concurrency
    if episodes_that_fit >= concurrency:
        return Check(name, True, detail)
    if episodes_that_fit:
        return Check(name, False, f"{detail}: lower `concurrency` to {episodes_that_fit}")
    return Check(name, False, f"{detail}: even one is too many; leave out the tasks that ask {per_episode:.10g}")
