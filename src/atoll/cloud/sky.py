"""SkyPilot's managed jobs, through its own command, which may live in another environment."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path

from atoll.cloud.task import Job
from atoll.core.errors import RunError, UserError


def launch(job: Job, yes: bool) -> None:
    """Without `yes`, SkyPilot shows the price and asks."""
    name = job.task["name"]
    try:
        # This fails where no job has ever run, and then there is none to find.
        if f'"job_name": "{name}"' in _run("queue", "--skip-finished", "--all", "--output", "json", quiet=True).stdout:
            raise UserError(f"{name} is running already, and a run has one writer. To stop it: atoll cloud down {name}")
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "task.yaml")).write_text(job.yaml())
            # Only names go on the command line. SkyPilot takes the values from its environment.
            secrets = [f"--secret={secret}" for secret in job.secrets]
            jobs("launch", str(file), f"--name={name}", "--detach-run", *secrets, *["--yes"] * yes, env=job.secrets)
    finally:
        shutil.rmtree(job.task["workdir"], ignore_errors=True)


def which(job: str) -> str:
    """A job's number or name, as SkyPilot's commands take it."""
    return job if job.isdecimal() else f"--name={job}"


def jobs(*words: str, env: Mapping[str, str] | None = None) -> None:
    if status := _run(*words, env=env).returncode:
        raise RunError(f"`sky jobs {words[0]}` exited with {status}")


def _run(*words: str, env: Mapping[str, str] | None = None, quiet: bool = False) -> "subprocess.CompletedProcess[str]":
    if not (sky := shutil.which("sky") or shutil.which("sky", path=sysconfig.get_path("scripts"))):
        raise UserError("atoll cloud needs SkyPilot's `sky`. Install it from atoll's folder: pip install '.[cloud]'")
    environment = {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", **os.environ, **(env or {})}
    return subprocess.run([sky, "jobs", *words], env=environment, capture_output=quiet, text=True)
