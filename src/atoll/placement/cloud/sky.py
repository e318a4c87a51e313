"""Start and manage jobs through SkyPilot's `sky` command, which may be installed in another Python environment."""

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
    """Start a managed job. Without `yes`, SkyPilot shows the price and asks."""
    name = job.task["name"]
    with _launch_arguments(job) as arguments:
        if is_running(name):
            raise UserError(f"{name} is running already, and a run has one writer. To stop it: atoll cloud down {name}")
        arguments.append(f"--name={name}")
        if yes:
            arguments.append("--yes")
        jobs("launch", *arguments, env=job.secrets)


def serve(job: Job, port: int, yes: bool) -> str:
    """Run the job on a machine of its own, which stops when idle and keeps its disk. Return the port's URL."""
    name = job.task["name"]
    with _launch_arguments(job) as arguments:
        arguments += [f"--cluster={name}", "--idle-minutes-to-autostop=10"]
        if yes:
            arguments.append("--yes")
        status = _run("launch", *arguments, env=job.secrets).returncode
        if status:
            raise RunError(f"`sky launch` exited with {status}")
    found = _run("status", name, f"--endpoint={port}", quiet=True)
    if found.returncode or not found.stdout.strip():
        raise RunError(f"SkyPilot gave no address for {name}, which `sky down {name}` removes: {found.stderr.strip()}")
    address = found.stdout.split()[-1]
    return address if "://" in address else f"http://{address}"


def is_running(name: str) -> bool:
    # This fails where no job has ever run, and then there is none to find.
    listed = _run("jobs", "queue", "--skip-finished", "--all", "--output", "json", quiet=True)
    return f'"job_name": "{name}"' in listed.stdout


@contextmanager
def _launch_arguments(job: Job) -> Iterator[list[str]]:
    """Write the job's task file, and yield the arguments that launch it. Its local files are removed afterwards."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"{job.task['name']}.yaml")
            file.write_text(job.yaml())
            # Only names go on the command line. SkyPilot takes the values from its environment.
            yield [str(file), "--detach-run", *(f"--secret={secret}" for secret in job.secrets)]
    finally:
        shutil.rmtree(job.task["workdir"], ignore_errors=True)


def job_argument(job: str) -> str:
    """Return a job's number or name as SkyPilot's commands take it."""
    return job if job.isdecimal() else f"--name={job}"


def jobs(*arguments: str, env: Mapping[str, str] | None = None) -> None:
    """Run `sky jobs` with these arguments."""
    status = _run("jobs", *arguments, env=env).returncode
    if status:
        raise RunError(f"`sky jobs {arguments[0]}` exited with {status}")


def _run(
    *arguments: str, env: Mapping[str, str] | None = None, quiet: bool = False
) -> "subprocess.CompletedProcess[str]":
    sky = shutil.which("sky") or shutil.which("sky", path=sysconfig.get_path("scripts"))
    if not sky:
        raise UserError("atoll cloud needs SkyPilot's `sky`. Install it from atoll's folder: pip install '.[cloud]'")
    environment = {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", **os.environ, **(env or {})}
    return subprocess.run([sky, *arguments], env=environment, capture_output=quiet, text=True)
