"""SkyPilot's managed jobs, through its own command, which may live in another environment."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from atoll.core.errors import RunError, UserError
from atoll.placement.cloud.task import Job


def launch(job: Job, yes: bool) -> None:
    """Without `yes`, SkyPilot shows the price and asks."""
    name = job.task["name"]
    with _written(job) as words:
        if is_running(name):
            raise UserError(f"{name} is running already, and a run has one writer. To stop it: atoll cloud down {name}")
        jobs("launch", *words, f"--name={name}", *["--yes"] * yes, env=job.secrets)


def serve(job: Job, port: int, yes: bool) -> str:
    """Run the job on a machine of its own, which stops when idle and keeps its disk. Returns the port's URL."""
    name = job.task["name"]
    with _written(job) as words:
        words += [f"--cluster={name}", "--idle-minutes-to-autostop=10", *["--yes"] * yes]
        if status := _run("launch", *words, env=job.secrets).returncode:
            raise RunError(f"`sky launch` exited with {status}")
    found = _run("status", name, f"--endpoint={port}", quiet=True)
    if found.returncode or not (lines := found.stdout.split()):
        raise RunError(f"SkyPilot gave no address for {name}, which `sky down {name}` removes: {found.stderr.strip()}")
    return lines[-1] if "://" in lines[-1] else f"http://{lines[-1]}"


def is_running(name: str) -> bool:
    # This fails where no job has ever run, and then there is none to find.
    listed = _run("jobs", "queue", "--skip-finished", "--all", "--output", "json", quiet=True)
    return f'"job_name": "{name}"' in listed.stdout


@contextmanager
def _written(job: Job) -> Iterator[list[str]]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, f"{job.task['name']}.yaml")).write_text(job.yaml())
            # Only names go on the command line. SkyPilot takes the values from its environment.
            yield [str(file), "--detach-run", *(f"--secret={secret}" for secret in job.secrets)]
    finally:
        shutil.rmtree(job.task["workdir"], ignore_errors=True)


def which(job: str) -> str:
    """A job's number or name, as SkyPilot's commands take it."""
    return job if job.isdecimal() else f"--name={job}"


def jobs(*words: str, env: Mapping[str, str] | None = None) -> None:
    if status := _run("jobs", *words, env=env).returncode:
        raise RunError(f"`sky jobs {words[0]}` exited with {status}")


def _run(*words: str, env: Mapping[str, str] | None = None, quiet: bool = False) -> "subprocess.CompletedProcess[str]":
    if not (sky := shutil.which("sky") or shutil.which("sky", path=sysconfig.get_path("scripts"))):
        raise UserError("atoll cloud needs SkyPilot's `sky`. Install it from atoll's folder: pip install '.[cloud]'")
    environment = {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", **os.environ, **(env or {})}
    return subprocess.run([sky, *words], env=environment, capture_output=quiet, text=True)
