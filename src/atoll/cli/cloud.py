"""`atoll cloud` runs a recipe on rented machines, through SkyPilot."""

import sys

from cyclopts import App

app = App(name="cloud", help="Run a recipe on a cloud, through SkyPilot.")


@app.command
def launch(recipe: str, /, *overrides: str, name: str | None = None, dry_run: bool = False, yes: bool = False) -> None:
    """Train on rented machines, which are released when the run ends. Launch again to resume.

    Args:
        recipe: A TOML file, or the name of a packaged recipe. Its `out` must be a URL.
        overrides: key=value with a dotted key, such as cloud.gpus=H100:8.
        name: The job's name. By default, it is made from `out`.
        dry_run: Print SkyPilot's task, and launch nothing.
        yes: Launch without showing the price and asking first.
    """
    from atoll.config.load import load
    from atoll.config.overrides import parse_overrides
    from atoll.placement.cloud import islands, sky
    from atoll.placement.cloud.jobs import make_job

    values = parse_overrides(overrides)
    loaded = load(recipe, values)
    syncer = None
    if loaded.islands and loaded.islands.index is None:
        # The jobs are first made with a dummy address, so that a mistake is found before anything is rented.
        jobs = islands.island_jobs(recipe, values, name, f"http://SYNCER:{islands.PORT}")
        if not loaded.islands.syncer:
            syncer = islands.syncer_job(loaded, name)
    else:
        jobs = [make_job(recipe, values, name)]
    if dry_run:
        print("---\n".join(job.yaml() for job in [syncer, *jobs] if job), end="")
        return
    print(f"Passed on as secrets: {', '.join(jobs[0].secrets) or 'nothing'}", file=sys.stderr)
    if syncer:
        url = sky.serve(syncer, islands.PORT, yes)
        jobs = islands.island_jobs(recipe, values, name, url)
        print(f"The syncer is at {url}. When the run is over for good: sky down {syncer.task['name']}")
    for job in jobs:
        if len(jobs) == 1 or not sky.is_running(job.task["name"]):  # an island that is running is left alone
            sky.launch(job, yes)
        print(f"Follow it with: atoll cloud logs {job.task['name']}")


@app.command
def status() -> None:
    """List the jobs, with their numbers, machines and recoveries."""
    from atoll.placement.cloud import sky

    sky.jobs("queue")


@app.command
def logs(job: str | None = None, /, *, no_follow: bool = False) -> None:
    """Follow a job's output.

    Args:
        job: The job's number, or the name of a running job. By default, the latest job.
        no_follow: Print the output so far, and exit.
    """
    from atoll.placement.cloud import sky

    selection = [sky.job_argument(job)] if job else []
    sky.jobs("logs", *selection, "--no-follow" if no_follow else "--follow")


@app.command
def down(job: str, /) -> None:
    """Stop a job and release its machines. What it has uploaded stays, so a new launch resumes.

    Args:
        job: The job's number or name.
    """
    from atoll.placement.cloud import sky

    sky.jobs("cancel", sky.job_argument(job), "--yes")
