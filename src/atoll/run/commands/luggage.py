"""Which of the user's files another node needs, and the recipe as it reads there."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from atoll.core.errors import UserError
from atoll.core.records import Task
from atoll.core.settings import REFERENCE
from atoll.envs.servers.settings import ServerSettings
from atoll.envs.taskgen.settings import WorkspaceSettings
from atoll.run.config.recipe import Recipe

T = TypeVar("T")
MAX_FILES = 100_000


def luggage(recipe: Recipe, tasks: list[Task]) -> set[Path]:
    """Code that the recipe names, with the Python files beside it; the agent's and servers' programs; task folders;
    the template; and `cluster.files`. Never a task file: a worker gets one task at a time."""
    agent = recipe.agent.model_dump()
    whole = [*((recipe.cluster and recipe.cluster.files) or ()), recipe.chat.template]
    whole += [task.data.get("path") for task in tasks]  # one that cannot be read has none
    subjects = [env.database or env.folder for env in recipe.envs if isinstance(env, WorkspaceSettings)]
    subjects += [getattr(env, key, None) for env in recipe.envs for key in ("catalogue", "site")]
    whole += [path for path in subjects if path and os.path.isabs(path) and os.path.exists(path)]  # not a name or URL
    beside = [
        Path(match["where"]).parent
        for table in (recipe.agent, recipe.algorithm, *recipe.envs)
        for value in table.model_dump(exclude={"tasks", "eval_tasks"}).values()
        if isinstance(value, str) and (match := REFERENCE.fullmatch(value)) and os.path.isfile(match["where"])
    ]
    if agent.get("in_sandbox"):
        whole.append(agent.get("folder"))
    elif folder := agent.get("folder"):
        beside.append(Path(folder))
        whole += [file for word in agent["command"] if os.path.isfile(file := os.path.abspath(Path(folder, word)))]
    for env in recipe.envs:
        if isinstance(env, ServerSettings) and env.folder:
            beside.append(Path(env.folder))
            whole += env.scripts
    paths = {path for folder in beside for path in python_files(folder)}
    for root in map(Path, filter(None, dict.fromkeys(whole))):
        if not root.exists():
            raise UserError(f"cluster.files: there is no {root}")
        for path in (root, *root.rglob("*")):
            paths.add(path)
            if len(paths) > MAX_FILES:
                raise UserError(f"with {root}, over {MAX_FILES:,} files would be copied to each node")
    return {path for path in paths if path.exists()}


def python_files(folder: Path) -> Iterator[Path]:
    yield from (folder, *folder.glob("*.py"))
    for package in folder.glob("*/__init__.py"):
        yield from python_files(package.parent)


def moved(value: T, paths: set[Path], root: Path) -> T:
    """`value`, with each mention of one of `paths` put under `root`."""

    def move(item: Any) -> Any:
        if isinstance(item, BaseModel):
            return item.model_copy(update={key: new for key, old in item if (new := move(old)) != old})
        if isinstance(item, Task):
            return replace(item, data={key: move(each) if key == "path" else each for key, each in item.data.items()})
        if isinstance(item, list):
            return [*map(move, item)]
        if isinstance(item, str) and item.startswith("/"):
            match = REFERENCE.fullmatch(item)
            return f"{root}{item}" if Path(match["where"] if match else item) in paths else item
        return item

    return value if root == Path("/") else move(value)
