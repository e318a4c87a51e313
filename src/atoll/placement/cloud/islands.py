"""Make the cloud jobs of a run with islands: one for each island, and one for their syncer."""

from collections.abc import Mapping
from typing import Any

from atoll.config.cloud import CloudSettings
from atoll.config.load import load
from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.placement.cloud import install, task
from atoll.placement.cloud.jobs import empty_workdir, job_name, make_job
from atoll.placement.cloud.wheel import write_wheel
from atoll.store.events import SECRET, secret
from atoll.store.folder import ISLANDS

PORT = 7600


def island_jobs(source: str, overrides: Mapping[str, Any], name: str | None, syncer: str) -> list[task.Job]:
    """Return a job for each island. `syncer` is the syncer's URL, unless the recipe names one."""
    recipe = load(source, overrides)
    assert recipe.islands
    if not recipe.islands.own_class and not secret():
        raise UserError(f"islands need a shared secret: set {SECRET} to a long random text, and keep it")
    providers = recipe.cloud.providers if recipe.cloud else None
    jobs = []
    for index in range(recipe.islands.count):
        changes: dict[str, Any] = {"islands.index": index, "islands.syncer": recipe.islands.syncer or syncer}
        if index:
            changes["out"] = f"{recipe.out.rstrip('/')}/{ISLANDS}/{index}"
        if providers:  # each island tries a different provider first
            first = index % len(providers)
            changes["cloud.providers"] = providers[first:] + providers[:first]
        jobs.append(make_job(source, {**overrides, **changes}, f"{name or job_name(recipe.out)}-{index}"))
    return jobs


def syncer_job(recipe: Recipe, name: str | None) -> task.Job:
    """Return the syncer's job. It is for a plain machine, since a managed job's address and disk do not last."""
    name = f"{name or job_name(recipe.out)}-syncer"
    providers = recipe.cloud.providers if recipe.cloud else None
    folder = empty_workdir(name)
    resources: dict[str, Any] = {"cpus": "4+", "memory": "16+", "ports": PORT}
    if providers:
        resources["ordered"] = [{"infra": provider} for provider in providers]
    # A new launch replaces the working folder, so the rounds are kept beside it.
    arguments = ["syncer", "recipe.toml", "--host=0.0.0.0", f"--port={PORT}", "--folder=../atoll-syncer"]
    secrets = {SECRET: secret().decode(errors="surrogateescape"), **recipe.hidden()}
    spec = {
        "name": name,
        "resources": resources,
        "workdir": str(folder),
        "secrets": dict.fromkeys(secrets),
        "setup": task.setup_script(CloudSettings(), install.commands([f"./{write_wheel(folder)}"])),
        "run": task.run_script(CloudSettings(), recipe.toml(), arguments),
    }
    return task.Job(spec, secrets)
