"""Turn a recipe into a cloud job: the files, packages and secrets that it needs on a machine that has none of them."""

import os
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from atoll.config import tinker
from atoll.config.cloud import CloudSettings
from atoll.config.load import load
from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.core.records import Split
from atoll.core.settings import Trait, is_gym, is_hub, is_url, refuse_credentials
from atoll.placement.cloud import install, task
from atoll.placement.cloud.wheel import write_wheel
from atoll.placement.files import input_files, moved, worker_files
from atoll.store.events import SECRET
from atoll.store.files import link_or_copy
from atoll.store.objects import cache, credentials, driver

SPLITS: tuple[Split, Split] = ("train", "eval")
WANDB_VARIABLES = ["WANDB_API_KEY", "WANDB_BASE_URL"]


def make_job(
    source: str,
    overrides: Mapping[str, Any],
    name: str | None = None,
    command: Sequence[str] = ("train",),
    arguments: Sequence[str] = (),
) -> task.Job:
    """Return a job that runs `atoll COMMAND recipe.toml ARGUMENTS`, and gather its files in the task's `workdir`."""
    recipe = load(source, overrides)
    if recipe.objects.descriptions:
        raise UserError("a cloud job takes its tasks and its code from files, and not as rows or objects")
    if recipe.cluster and recipe.cluster.address == "auto":  # the job says where its own cluster is
        recipe = recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update={"address": None})})
    cloud = recipe.cloud or CloudSettings()
    _check(recipe, cloud)
    name = name or job_name(recipe.out)
    if not re.fullmatch(r"[A-Za-z]([\w.-]*[A-Za-z0-9])?", name, re.ASCII):
        raise UserError(f"{name!r} cannot name a job: use letters, digits and hyphens, and start with a letter")
    urls = [refuse_credentials(place) for place in [recipe.out, *_inputs(recipe)] if is_url(place)]
    job_secrets = _secrets(recipe, cloud, urls)
    paths = worker_files(recipe) | input_files(recipe) | _check_tasks(recipe)
    resources = task.resources(recipe, cloud)

    workdir = empty_workdir(name)
    _copy_files(paths, workdir)
    installs = install.commands(_requirements(recipe, cloud, write_wheel(workdir), urls), recipe)
    recipe_there = moved(recipe, paths, Path("files"))
    spec = {
        "name": name,
        "num_nodes": cloud.nodes,
        "resources": resources,
        "workdir": str(workdir),
        "secrets": dict.fromkeys(job_secrets),
        "setup": task.setup_script(cloud, installs, bubblewrap=any(env.runs_python for env in recipe.envs)),
        "run": task.run_script(cloud, recipe_there.toml(), [*command, "recipe.toml", *arguments]),
    }
    return task.Job(spec, job_secrets)


def job_name(out: str) -> str:
    """Return a name that is always the same for this `out`, and differs from that of any other."""
    last_part = out.rstrip("/").rsplit("/", 1)[-1]
    name_parts = re.findall("[a-z0-9]+", last_part.lower()[:24])
    short_hash = cache("jobs", out).name[:6]
    return "-".join(["atoll", *name_parts, short_hash])


def empty_workdir(name: str) -> Path:
    """Return an empty folder for the files of the job with this name."""
    folder = cache("jobs", name)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def _copy_files(paths: set[Path], workdir: Path) -> None:
    """Put each file and folder under `files/` in the workdir, at its own absolute path."""
    (workdir / ".skyignore").touch()  # or SkyPilot would leave out what a task's own .gitignore names
    for path in paths:
        copy = Path(f"{workdir}/files{path}")
        folder = copy if path.is_dir() else copy.parent
        folder.mkdir(parents=True, exist_ok=True)
        if path.is_file():
            link_or_copy(path, copy)


def _check(recipe: Recipe, cloud: CloudSettings) -> None:
    if not is_url(recipe.out):
        raise UserError("a run must outlive its cloud machine: set `out` to a URL, such as out=s3://bucket/runs/mine")
    for place in [recipe.out, *_inputs(recipe)]:
        if re.match("(file|local|memory)://", place):
            raise UserError(f"{place} is on this machine, where a cloud machine cannot reach it")
    if cloud.nodes > 1 and not recipe.cluster:
        raise UserError("cloud.nodes has no effect without [cluster], which spreads the run over them")
    if recipe.cluster and recipe.cluster.address:
        raise UserError("cluster.address has no effect on a cloud, where the job starts a cluster of its own")
    if 0 < cloud.gpu_count < recipe.gpus_needed:
        raise UserError(f"the recipe needs {recipe.gpus_needed} GPUs; cloud.nodes × cloud.gpus is {cloud.gpu_count}")
    needs_gpus = recipe.model.device == "cuda" or any(sampler.gpus_needed for sampler in recipe.samplers.values())
    if needs_gpus and not cloud.gpus:
        raise UserError('the recipe needs GPUs: set cloud.gpus, such as "H100:8"')
    if not any(env.tasks for env in recipe.envs):
        raise UserError("there is nothing to train on: set envs.0.tasks")


def _check_tasks(recipe: Recipe) -> set[Path]:
    """Read the local tasks, since a mistake in one is cheaper to find here. Return the files of their images."""
    images: set[Path] = set()
    for env in recipe.envs:
        for split, source in zip(SPLITS, (env.tasks, env.eval_tasks), strict=True):
            if source and os.path.isabs(source):
                tasks = env.preflight(source, split, recipe.algorithm.paired)
                images |= {Path(image.path) for row in tasks for image in row.images if image.path}
    return images


def _inputs(recipe: Recipe) -> list[str]:
    """Return the paths, URLs and names of what the run reads, such as its tasks and its model."""
    # `islands.syncer` is an input if it names the user's class. If it is a server's address, nothing is read from it.
    syncer_url = recipe.islands.syncer if recipe.islands and not recipe.islands.own_class else None
    return [place for place in recipe.values_with(Trait.INPUT) if place != syncer_url]


def _secrets(recipe: Recipe, cloud: CloudSettings, urls: list[str]) -> dict[str, str]:
    """Return the environment variables that the job gets."""
    required = list(recipe.forwarded_variables)
    if recipe.tinker:
        required.append(tinker.KEY)
    required += [name for env in recipe.envs for name in env.variables]
    required += [models[0].variable for models in recipe.outside_models.values() if models[0].variable]
    missing = [name for name in required if name not in os.environ]
    if missing:
        raise UserError(f"the job needs {', '.join(missing)} from this environment, where it is not set")

    optional: list[str] = []
    if recipe.track and recipe.track.wandb:
        optional += WANDB_VARIABLES
    if any(is_hub(place) for place in _inputs(recipe)):
        optional.append("HF_TOKEN")
    optional.append(SECRET)
    for url in urls:
        optional += credentials(url)

    values = {name: os.environ[name] for name in required + optional if name in os.environ} | recipe.hidden()
    if cloud.nodes > 1:
        values["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    return values


def _requirements(recipe: Recipe, cloud: CloudSettings, wheel: str, urls: list[str]) -> list[str]:
    """Return what atoll's environment needs: atoll with the extras that the recipe uses, and storage drivers."""
    drivers = {driver(url) for url in urls}
    is_needed = {
        "cluster": recipe.cluster is not None,
        "gpu": cloud.gpus is not None,
        "s3": "s3fs" in drivers,
        "tinker": recipe.tinker is not None,
        "reasoning-gym": any(is_gym(place) for place in _inputs(recipe)),
        "hub": any(is_hub(place) for place in _inputs(recipe)),
    }
    extras = {extra for extra, needed in is_needed.items() if needed}
    for env in recipe.envs:
        extras.update(env.extras)
    if recipe.track:
        extras.update(recipe.track.names)
    atoll = f"./{wheel}[{','.join(sorted(extras))}]" if extras else f"./{wheel}"

    packages = {name for name in drivers if name and name != "s3fs"}  # that one comes with its extra
    return [atoll, *sorted(packages)]
