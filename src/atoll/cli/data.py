"""`atoll data` has the commands that work on task sets."""

import asyncio
import json
import os
import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from atoll.cli.prepare import prepare
from atoll.cli.shared import read_run
from atoll.core import credentials
from atoll.core.errors import UserError
from atoll.core.records import Task

if TYPE_CHECKING:
    from atoll.envs.base import Context
    from atoll.envs.harbor import HarborSettings

app = App(name="data", help="Work on task sets.")
app.command(prepare)


@app.command
def check(
    path: str,
    /,
    *,
    engine: str | None = None,
    provider: str | None = None,
    concurrency: int = 1,
    name: list[str] | None = None,
    exclude: list[str] | None = None,
    tag: list[str] | None = None,
    difficulty: list[str] | None = None,
    secret: list[str] | None = None,
    reward_key: str | None = None,
    cheats: Annotated[bool, Parameter(negative="--no-cheats")] = True,
    read_only: bool = False,
) -> None:
    """Check that each Harbor task rewards its reference solution, and no idle agent or cheat. Exits 1 if not.

    Args:
        path: A task folder, or a folder with tasks under it.
        engine: A container engine's address, or "podman" or "dockerd" for a private daemon. By default, a running one.
        provider: One of Harbor's sandbox providers, in place of an engine.
        concurrency: The number of tasks to check at once.
        name: Check only tasks whose name matches this pattern. This option and the next four may be repeated.
        exclude: Skip tasks whose name matches this pattern.
        tag: Check only tasks with this tag.
        difficulty: Check only tasks of this difficulty.
        secret: The name of an environment variable that a task may read as ${NAME}.
        reward_key: The key of reward.json that is the reward.
        cheats: Also try the cheats, which take most of the time.
        read_only: Only read the tasks, and list those that training would leave out. Needs no engine.
    """
    from pydantic import ValidationError

    from atoll.core.settings import is_url
    from atoll.envs.base import Context
    from atoll.envs.harbor import HarborSettings

    if concurrency < 1:
        raise UserError("--concurrency must be at least 1")
    source = path if is_url(path) else os.path.abspath(path)
    task_filter = {"names": name, "exclude": exclude, "tags": tag, "difficulty": difficulty}
    keys = {"engine": engine, "provider": provider, "secrets": secret, "reward_key": reward_key}
    try:
        settings = HarborSettings.model_validate(keys | {"eval_tasks": source, "eval_filter": task_filter})
    except ValidationError as error:
        raise UserError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    tasks = settings.read(source, "eval")
    if read_only:
        problems = [settings.problem(task, "train") for task in tasks]
        for problem in filter(None, problems):
            _print_line(f"FAIL  {problem}")
        passed = problems.count(None)
        outcome = "can be trained on"
    else:
        context = Context(min(concurrency, len(tasks)), key=secrets.token_bytes(32))
        if failed := [f"{result.name}: {result.detail}" for result in settings.doctor(context, tasks) if not result.ok]:
            raise UserError("\n".join(failed))
        passed = asyncio.run(_check_all(settings, context, tasks, cheats))
        outcome = "are sound"
    print(f"{passed:,} of {len(tasks):,} tasks {outcome}")
    if passed < len(tasks):
        raise SystemExit(1)


@app.command
def export(run: str, /, *, solved: bool = False, env: str | None = None) -> None:
    """Print the tasks that a `taskgen` run accepted, as JSON Lines, without duplicates.

    Args:
        run: A run folder, or its URL.
        solved: Keep only tasks that some attempt solved, with or without a hint.
        env: The environment's name, if several environments generated tasks.
    """
    from atoll.envs.taskgen.export import funnel, task_set
    from atoll.envs.taskgen.gate import STAGES

    roots = (episode for episode in read_run(run).episodes() if not episode.depth)
    episodes = [episode for episode in roots if episode.info.get("gate") in (*STAGES, "passed")]
    names = sorted({episode.env for episode in episodes})
    if not names:
        raise UserError(f'{run} has no graded episode of an environment with kind = "taskgen"')
    if env not in names and (env or len(names) > 1):
        raise UserError(f"--env must name the environment whose tasks you want: {', '.join(names)}")
    episodes = [episode for episode in episodes if episode.env == (env or names[0])]
    rows = task_set(episodes, solved)
    summary = (
        "Of {episodes} episodes, {format} proposed a task in the format, {static} passed the static checks, "
        "{dry_run} passed the dry run, and {solved} of those were solved at least once"
    ).format(**funnel(episodes))
    if not rows:
        raise UserError(f"there is no task to export. {summary}")
    for row in rows:
        print(json.dumps(row))
    print(f'{summary}.\nExported {len(rows)} distinct tasks. Train on them with kind = "generated".', file=sys.stderr)


@app.command
def pull(url: str, /, *, out: Path, split: str = "train", key_variable: str | None = None) -> None:
    """Save the task list of an OpenEnv server as a task set.

    Args:
        url: The server's address.
        out: The JSON Lines file to write. It must not exist yet.
        split: The server's split to save.
        key_variable: The name of the environment variable that holds the server's key.
    """
    from pydantic import ValidationError

    from atoll.envs.servers.pull import pull as pull_lines
    from atoll.envs.servers.settings import OpenEnvSettings
    from atoll.store.files import write_file
    from atoll.store.folder import refuse_a_runs_place

    if out.exists() or out.suffix != ".jsonl":
        raise UserError(f"--out must name a new file that ends in .jsonl, not {out}")
    refuse_a_runs_place(out)
    try:
        settings = OpenEnvSettings(url=url, key_variable=key_variable)
    except ValidationError as error:
        fault = error.errors()[0]
        keys = [str(key) for key in fault["loc"]]
        raise UserError(": ".join([*keys, fault["msg"].removeprefix("Value error, ")])) from None
    lines = asyncio.run(pull_lines(settings, split))
    if not lines:
        raise UserError(f"the server has no tasks in the split {split!r}")
    write_file(out, b"".join(lines))
    print(f"saved {len(settings.read(str(out), 'train')):,} tasks in {out}")


async def _check_all(settings: "HarborSettings", context: "Context", tasks: list[Task], cheats: bool) -> int:
    """Print a line for each task, and return how many are sound."""
    from atoll.envs.harbor.check import check_task

    semaphore = asyncio.Semaphore(context.concurrency)

    async def check_one(task: Task) -> bool:
        async with semaphore:
            faults, remarks = await check_task(environment, task, cheats)
        line = f"{'FAIL' if faults else 'ok':6}{task.id}"
        details = "\n".join(detail.strip() for detail in (*faults, *remarks))
        _print_line(f"{line}: {details}" if details else line)
        return not faults

    async with settings.start(context) as environment, asyncio.TaskGroup() as group:
        results = [group.create_task(check_one(task)) for task in tasks]
    return sum(result.result() for result in results)


def _print_line(line: str) -> None:
    """Print a task's output without credentials, and without control characters that could steer the terminal."""
    parts = ["".join(c if c.isprintable() else " " for c in part) for part in credentials.redact(line).split("\n")]
    print("\n      ".join(parts), flush=True)
