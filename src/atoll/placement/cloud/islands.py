"""Islands on clouds: a job for each, and a small machine for their syncer."""

import shutil
from collections.abc import Mapping
from typing import Any

from atoll.config.cloud import CloudSettings
from atoll.config.load import load
from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.placement.cloud import task
from atoll.placement.cloud.jobs import job_name, make_job
from atoll.store.events import SECRET, secret
from atoll.store.folder import ISLANDS
from atoll.store.objects import cache

PORT = 7600


def island_jobs(source: str, overrides: Mapping[str, Any], name: str | None, syncer: str) -> list[task.Job]:
    """Each island tries the providers in turn from a different one. `syncer` is for a recipe that names none."""
    recipe, jobs = load(source, overrides), []
    assert recipe.islands
    if not recipe.islands.own_class and not secret():
        raise UserError(f"islands need a shared secret: set {SECRET} to a long random text, and keep it")
    providers = recipe.cloud and recipe.cloud.providers
    for index in range(recipe.islands.count):
        own: dict[str, Any] = {"islands.index": index, "islands.syncer": recipe.islands.syncer or syncer}
        if index:
            own["out"] = f"{recipe.out.rstrip('/')}/{ISLANDS}/{index}"
        if providers:
            own["cloud.providers"] = providers[index % len(providers) :] + providers[: index % len(providers)]
        jobs.append(make_job(source, {**overrides, **own}, f"{name or job_name(recipe.out)}-{index}"))
    return jobs


def syncer_job(recipe: Recipe, name: str | None) -> task.Job:
    """For a plain machine, since a managed job's address and disk do not last."""
    name, providers = f"{name or job_name(recipe.out)}-syncer", recipe.cloud and recipe.cloud.providers
    shutil.rmtree(folder := cache("jobs", name), ignore_errors=True)
    folder.mkdir(parents=True)
    resources: dict[str, Any] = {"cpus": "4+", "memory": "16+", "ports": PORT}
    if providers:
        resources["ordered"] = [{"infra": provider} for provider in providers]
    # A new launch replaces the working folder, so the rounds are kept beside it.
    words = ["syncer", "recipe.toml", "--host=0.0.0.0", f"--port={PORT}", "--folder=../atoll-syncer"]
    values = {SECRET: secret().decode(errors="surrogateescape"), **recipe.hidden()}
    spec = {
        "name": name,
        "resources": resources,
        "workdir": str(folder),
        "secrets": dict.fromkeys(values),
        "setup": task.setup_script(CloudSettings(), [f"./{task.write_wheel(folder)}"]),
        "run": task.run_script(CloudSettings(), recipe.toml(), words),
    }
    return task.Job(spec, values)
