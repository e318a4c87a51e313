"""Find the user's files that another machine needs, and rewrite their paths for that machine."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.core.records import Task
from atoll.core.settings import REFERENCE, Trait, local_path
from atoll.store.events import EVENT_LOG
from atoll.store.names import find_weights

T = TypeVar("T")
MAX_FILES = 100_000  # the most that may be copied to each node of a cluster


def worker_files(recipe: Recipe, tasks: Iterable[tuple[int, Task]] = ()) -> set[Path]:
    """Return what a node of a cluster needs. Task files are left out, since a worker gets one task at a time.

    Each of `tasks` comes with the index of its environment.
    """
    places = recipe.values_with(Trait.PATH, unless=(Trait.INPUT, Trait.NOT_COPIED))
    for index, task in tasks:
        column = recipe.envs[index].path_column
        if column and column in task.data:  # a task that cannot be read has none
            places.append(task.data[column])
    paths: set[Path] = set()
    for table in recipe.tables():
        if table.program and table.program.whole_folder:
            places.append(table.program.folder)
        elif table.program:
            places += table.program.scripts
            paths.update(_python_files(Path(table.program.folder)))
    for place in dict.fromkeys(places):
        for path in _files_of(place):
            paths.add(path)
            if len(paths) > MAX_FILES:
                raise UserError(f"with {place}, over {MAX_FILES:,} files would be copied to each node")
    return {path for path in paths if path.exists()}


def input_files(recipe: Recipe) -> set[Path]:
    """Return what only the run's main process reads, such as task files and a local model."""
    models = [recipe.model.name, recipe.distillation.teacher if recipe.distillation else None]
    paths: set[Path] = set()
    for place in recipe.values_with(Trait.INPUT):
        weights = find_weights(place) if place in models and local_path(place) else None
        if weights:
            # A checkpoint or an adapter needs its base model, which the run knows by its path on this machine.
            if not weights.export or not Path(weights.export, "config.json").exists():
                raise UserError(f"{place} is not a whole model, so it cannot be copied: write one with `atoll save`")
            paths.update([Path(place), weights.run.path / EVENT_LOG])  # the log says which tasks it has seen
        paths.update(_files_of(weights.export if weights and weights.export else place))
    return paths


def _files_of(place: str) -> Iterator[Path]:
    """Yield a file, a folder with all that is in it, or for `file.py:name`, the Python files beside that file."""
    root = local_path(place)
    if not root:
        return
    if not root.exists():
        raise UserError(f"{root}: no such file or folder")
    yield root
    if root != Path(place):  # `file.py:name`
        yield from _python_files(root.parent)
    else:
        yield from root.rglob("*")


def _python_files(folder: Path) -> Iterator[Path]:
    """Yield a folder, its Python files, and those of the packages in it."""
    yield folder
    yield from folder.glob("*.py")
    for package in folder.glob("*/__init__.py"):
        yield from _python_files(package.parent)


def moved(value: T, paths: set[Path], root: Path) -> T:
    """Return settings or a path, with each mention of one of `paths` put under `root`."""

    def move(item: Any) -> Any:
        if isinstance(item, BaseModel):
            values = {key: move(old) for key, old in item}
            return item.model_copy(update={key: new for key, new in values.items() if new != getattr(item, key)})
        if isinstance(item, list):
            return [move(element) for element in item]
        if isinstance(item, str) and item.startswith("/"):
            code = REFERENCE.fullmatch(item)
            if Path(code["where"] if code else item) in paths:
                return f"{root}{item}"
        return item

    return value if root == Path("/") else move(value)


def moved_task(recipe: Recipe, env: int, task: Task, paths: set[Path], root: Path) -> Task:
    """Return the task with the path of its own folder, if it has one, put under `root`."""
    column = recipe.envs[env].path_column
    if not column or column not in task.data:
        return task
    return replace(task, data={**task.data, column: moved(task.data[column], paths, root)})
