"""Turn a recipe into a cloud job: the files, packages and secrets that it needs on a machine that has none of them."""

import os
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from atoll.config.cloud import CloudSettings
from atoll.config.load import load
from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.core.records import Split
from atoll.core.settings import Trait, is_gym, is_hub, is_url, refuse_credentials
from atoll.placement.cloud import task
from atoll.placement.files import input_files, moved, worker_files
from atoll.store.events import SECRET
from atoll.store.files import link_or_copy
from atoll.store.objects import cache, credentials, driver

SPLITS: tuple[Split, Split] = ("train", "eval")
WANDB = ["WANDB_API_KEY", "WANDB_BASE_URL"]
ENGINES = {"vllm": "vllm>=0.35", "sglang": "sglang>=1.0"}


def make_job(
    source: str,
    overrides: Mapping[str, Any],
    name: str | None = None,
    command: Sequence[str] = ("train",),
    arguments: Sequence[str] = (),
) -> task.Job:
    """The job runs `atoll COMMAND recipe.toml ARGUMENTS`. Its files are gathered in a folder, the task's `workdir`."""
    recipe = load(source, overrides)
    if recipe.cluster and recipe.cluster.address == "auto":  # the job says where its own cluster is
        recipe = recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update={"address": None})})
    cloud = recipe.cloud or CloudSettings()
    _check(recipe, cloud)
    name = name or job_name(recipe.out)
    if not re.fullmatch(r"[A-Za-z]([\w.-]*[A-Za-z0-9])?", name, re.ASCII):
        raise UserError(f"{name!r} cannot name a job: use letters, digits and hyphens, and start with a letter")
    urls = [refuse_credentials(place) for place in [recipe.out, *_inputs(recipe)] if is_url(place)]
    values = _secrets(recipe, cloud, urls)
    paths = worker_files(recipe) | input_files(recipe) | _check_tasks(recipe)
    runs_python = any(env.runs_python for env in recipe.envs)

    shutil.rmtree(folder := cache("jobs", name), ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / ".skyignore").touch()  # or SkyPilot would leave out what a task's own .gitignore names
    for path in paths:
        copy = Path(f"{folder}/files{path}")
        (copy if path.is_dir() else copy.parent).mkdir(parents=True, exist_ok=True)
        if path.is_file():
            link_or_copy(path, copy)
    spec = {
        "name": name,
        "num_nodes": cloud.nodes,
        "resources": task.resources(cloud),
        "workdir": str(folder),
        "secrets": dict.fromkeys(values),
        "setup": task.setup_script(cloud, _requirements(recipe, task.write_wheel(folder), urls), runs_python),
        "run": task.run_script(
            cloud, moved(recipe, paths, Path("files")).toml(), [*command, "recipe.toml", *arguments]
        ),
    }
    return task.Job(spec, values)


def job_name(out: str) -> str:
    """The same for the same `out`, and for no other."""
    words = re.findall("[a-z0-9]+", out.rstrip("/").rsplit("/", 1)[-1].lower()[:24])
    return "-".join(["atoll", *words, cache("jobs", out).name[:6]])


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
    if not cloud.gpus and (recipe.model.device == "cuda" or any(each.gpus_needed for each in recipe.samplers.values())):
        raise UserError('the recipe needs GPUs: set cloud.gpus, such as "H100:8"')
    if not any(env.tasks for env in recipe.envs):
        raise UserError("there is nothing to train on: set envs.0.tasks")


def _check_tasks(recipe: Recipe) -> set[Path]:
    """A mistake in a task is cheaper to find here. Returns the files of their images."""
    images: set[Path] = set()
    for env in recipe.envs:
        for split, source in zip(SPLITS, (env.tasks, env.eval_tasks), strict=True):
            if source and os.path.isabs(source):
                tasks = env.preflight(source, split, recipe.algorithm.paired)
                images |= {Path(image.path) for row in tasks for image in row.images if image.path}
    return images


def _inputs(recipe: Recipe) -> list[str]:
    return recipe.values_with(Trait.INPUT)


def _secrets(recipe: Recipe, cloud: CloudSettings, urls: list[str]) -> dict[str, str]:
    needed = [*recipe.passed_on, *["TINKER_API_KEY"] * bool(recipe.tinker)]
    needed += [name for env in recipe.envs for name in env.variables]
    needed += [models[0].variable for models in recipe.outside_models.values() if models[0].variable]
    if missing := [name for name in needed if name not in os.environ]:
        raise UserError(f"the job needs {', '.join(missing)} from this environment, where it is not set")
    names = [
        *needed,
        *WANDB * bool(recipe.track and recipe.track.wandb),
        *["HF_TOKEN"] * any(map(is_hub, _inputs(recipe))),
        SECRET,
        *(name for url in urls for name in credentials(url)),
    ]
    values = {name: os.environ[name] for name in names if name in os.environ} | recipe.hidden()
    return values | ({"RAY_AUTH_TOKEN": secrets.token_hex(32)} if cloud.nodes > 1 else {})


def _requirements(recipe: Recipe, wheel: str, urls: list[str]) -> list[str]:
    drivers = {name for name in map(driver, urls) if name}
    wanted = {
        "cluster": recipe.cluster,
        "s3": "s3fs" in drivers,
        "tinker": recipe.tinker,
        "reasoning-gym": any(map(is_gym, _inputs(recipe))),
        "hub": any(map(is_hub, _inputs(recipe))),
    }
    extras = {extra for extra, needed in wanted.items() if needed}
    extras.update(*(env.extras for env in recipe.envs))
    if recipe.track:
        extras.update(recipe.track.names)
    engines = {ENGINES[each.kind] for each in recipe.samplers.values() if each.gpus_needed and not each.command}
    atoll = f"./{wheel}[{','.join(sorted(extras))}]" if extras else f"./{wheel}"
    return [atoll, *sorted(drivers - {"s3fs"} | engines)]
