"""`atoll cloud`."""

import sys

from cyclopts import App

app = App(name="cloud", help="Run a recipe on a cloud, through SkyPilot.")


@app.command
def launch(recipe: str, /, *overrides: str, name: str | None = None, dry_run: bool = False, yes: bool = False) -> None:
    """Train on rented machines, which are given back when the run ends. Launched again, it resumes.

    Args:
        recipe: A TOML file, or the name of a packaged recipe. Its `out` must be a URL.
        overrides: key=value with a dotted key, such as cloud.gpus=H100:8.
        name: The job's name. By default, one made from `out`.
        dry_run: Print SkyPilot's task, and launch nothing.
        yes: Do not show the price and ask first.
    """
    from atoll.config.load import load, parse_overrides
    from atoll.placement.cloud import islands, sky
    from atoll.placement.cloud.jobs import make_job

    values, syncer = parse_overrides(overrides), None
    loaded = load(recipe, values)
    if loaded.islands and loaded.islands.index is None:
        # Made once before the syncer has an address, so that a mistake is found while nothing is rented.
        jobs = islands.island_jobs(recipe, values, name, f"http://SYNCER:{islands.PORT}")
        syncer = None if loaded.islands.syncer else islands.syncer_job(loaded, name)
    else:
        jobs = [make_job(recipe, values, name)]
    if dry_run:
        return print("---\n".join(job.yaml() for job in filter(None, [syncer, *jobs])), end="")
    print(f"Passed on as secrets: {', '.join(jobs[0].secrets) or 'nothing'}", file=sys.stderr)
    if syncer:
        jobs = islands.island_jobs(recipe, values, name, url := sky.serve(syncer, islands.PORT, yes))
        print(f"The syncer is at {url}. When the run is over for good: sky down {syncer.task['name']}")
    for job in jobs:
        if len(jobs) == 1 or not sky.is_running(job.task["name"]):  # only the islands that are missing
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
        job: Its number, or the name of one that is running. By default, the latest.
        no_follow: Print what there is, and exit.
    """
    from atoll.placement.cloud import sky

    sky.jobs("logs", *([sky.which(job)] if job else []), "--no-follow" if no_follow else "--follow")


@app.command
def down(job: str, /) -> None:
    """Stop a job and give its machines back. What it has uploaded stays, so a new launch resumes.

    Args:
        job: Its number or name.
    """
    from atoll.placement.cloud import sky

    sky.jobs("cancel", sky.which(job), "--yes")
