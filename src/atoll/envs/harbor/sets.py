"""Find the tasks in a folder, choose among them, and read each one so that a broken task does not stop the rest."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from atoll.core.errors import UserError
from atoll.core.records import Task
from atoll.core.settings import Settings

MAX_DEPTH = 8  # Folders are searched for tasks down to this depth.

# A list of words, or a single word in place of one.
Words = Annotated[list[str], Field(min_length=1), BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]


class TaskFilter(Settings):
    """A task is kept if it meets every key that is set."""

    names: Words | None = None
    """Patterns such as `git-*`. One must match the task's name, or its path within the set."""
    exclude: Words | None = None
    """Patterns like those of `names`. A task that matches one is left out."""
    tags: Words | None = None
    """The task must have one of these among its tags, keywords or category."""
    difficulty: Words | None = None
    """The task's difficulty must be one of these."""


@dataclass(frozen=True)
class _Labels:
    tags: frozenset[str]
    difficulty: frozenset[str]


def read_set(source: Path, chosen: TaskFilter | None, variables: Mapping[str, str]) -> list[Task]:
    """Read the tasks under `source`, each with its path there as its id.

    A task that cannot be read has only `problem` and `hash` in its data.
    """
    if not source.is_dir():
        raise UserError(f"{source}: no such folder; Harbor tasks are a task folder, or a folder of them")
    folders = {path.relative_to(source).as_posix() if path != source else path.name: path for path in _find(source)}
    if not folders:
        raise UserError(f"{source}: no task here; neither it nor a folder under it has a task.toml")
    if chosen:
        folders = _choose(source, folders, chosen)
    return _mark_whole_benchmark([_read(name, path, variables) for name, path in folders.items()])


def _find(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the task folders at or under `folder`. `above` keeps a link from leading round in a circle."""
    if (folder / "task.toml").exists():
        yield folder
    elif len(above) <= MAX_DEPTH and folder.resolve() not in above:
        inside = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
        tasks = [task for path in inside for task in _find(path, (*above, folder.resolve()))]
        yield from tasks
        if not tasks and (folder / "instruction.md").exists():
            yield folder  # A task that lacks its task.toml is reported, and not passed over.


def _choose(source: Path, folders: dict[str, Path], chosen: TaskFilter) -> dict[str, Path]:
    def matches(name: str, patterns: list[str]) -> bool:
        return any(fnmatchcase(spelling, pattern) for spelling in (name, folders[name].name) for pattern in patterns)

    for pattern in chosen.names or ():
        if not any(matches(name, [pattern]) for name in folders):
            raise UserError(f"{source}: no task's name matches {pattern!r}{_nearest(pattern, set(folders))}")
    kept = [
        name for name in folders if matches(name, chosen.names or ["*"]) and not matches(name, chosen.exclude or [])
    ]
    if chosen.tags or chosen.difficulty:
        labels = {name: _labels(path) for name, path in folders.items()}
        for key in ("tags", "difficulty"):
            wanted = {word.lower() for word in getattr(chosen, key) or ()}
            present = {word for found in labels.values() if found for word in getattr(found, key)}
            if unknown := wanted - present:
                word = min(unknown)
                raise UserError(f"{source}: no task has {word!r} for its {key}{_nearest(word, present)}")
            # A task whose labels cannot be read is kept, so that it is reported.
            kept = [name for name in kept if not wanted or not labels[name] or wanted & getattr(labels[name], key)]
    if not kept:
        raise UserError(f"{source}: the filter keeps none of its {len(folders):,} tasks")
    return {name: folders[name] for name in kept}


def _labels(path: Path) -> _Labels | None:
    from atoll.envs.harbor.task import read_toml

    try:
        data = read_toml(path)
    except (UserError, OSError):
        return None

    def words(table: str, key: str) -> frozenset[str]:
        value: Any = data[table].get(key, []) if isinstance(data.get(table), dict) else []
        items = value if isinstance(value, list) else [value]
        return frozenset(str(item).strip().lower() for item in items)

    tags = words("metadata", "tags") | words("metadata", "category") | words("task", "keywords")
    return _Labels(tags, words("metadata", "difficulty"))


def _nearest(word: str, known: set[str]) -> str:
    close = difflib.get_close_matches(word, sorted(known), n=3, cutoff=0)
    return f". The nearest: {', '.join(close)}" if close else ""


def _read(name: str, path: Path, variables: Mapping[str, str]) -> Task:
    from atoll.envs.harbor.canary import canary_of
    from atoll.envs.harbor.task import load_task
    from atoll.sandbox.images import content_hash

    try:
        folder = load_task(path, variables)
        data = {"path": str(folder.path), "hash": content_hash(folder.path), "canary": canary_of(folder)}
        return Task(name, folder.steps[0].instruction, data)
    except UserError as error:
        problem = str(error)
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}"
    return Task(name, f"The task {name} cannot be read.", {"problem": problem, "hash": f"unreadable {name}"})


def _mark_whole_benchmark(tasks: list[Task]) -> list[Task]:
    """Treat "copied" tasks as the benchmark's if most of the set is: it is then a release with some new tasks."""
    known = sum(task.data.get("canary") == "benchmark" for task in tasks)
    if known < 10 or 2 * known <= len(tasks):
        return tasks
    return [
        replace(task, data={**task.data, "canary": "benchmark"}) if task.data.get("canary") == "copied" else task
        for task in tasks
    ]
