"""Decide whether a run, or an evaluation, is the same as an earlier one.

The traits of each key, which `core/settings.py` defines, decide whether that key counts.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from atoll.config.kinds import VARIANTS
from atoll.config.recipe import Recipe
from atoll.core import credentials, objects, plugins
from atoll.core.errors import UserError
from atoll.core.fingerprint import fingerprint
from atoll.core.settings import CONTENT, REFERENCE, Settings, Trait, local_path
from atoll.store.files import file_hash
from atoll.store.folder import RunFolder

PACKAGE = Path(__file__).parents[1]
GRADING_CODE = ("envs", "recipes/shop")  # another version of these packages may grade otherwise


def digest(value: Any) -> str:
    """Return a short hash of a value's JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def training_identity(recipe: Recipe, task_hashes: list[str]) -> dict[str, Any]:
    """Return the recipe as it is stored, with each environment's training tasks as the hash of their content."""
    values = recipe.stored()
    for env, table, task_hash in zip(recipe.envs, values["envs"], task_hashes, strict=True):
        table["tasks"] = task_hash
        if not env.hold_out:
            table.pop("hold_out", None)
        for key in env.keys_in_content:  # these count as left at their defaults
            table.pop(key, None)
            default = type(env).model_fields[key].default
            if default is not None:
                table[key] = default
    _replace_code(Recipe, values, os.path.basename)  # so that a project may move
    _replace_data(values, unless=Trait.FREE)
    return dict(credentials.map_text(values, objects.by_content))


def fixed_keys(identity: dict[str, Any]) -> dict[str, Any]:
    """Return by dotted key the values of a training identity that a resume may not change."""
    fixed = dict(_fixed(Recipe, identity, ""))
    if fixed.get("algorithm.curriculum") or fixed.get("algorithm.replay"):  # these act on what counts as a success
        fixed |= {f"envs.{index}.threshold": env.get("threshold") for index, env in enumerate(identity["envs"])}
    return fixed


def refuse_changes(folder: RunFolder, identity: dict[str, Any], made_for: dict[str, Any]) -> None:
    """Raise `UserError` if the folder has trained with another recipe, other tasks or another model."""
    start = folder.last("start")
    if not start or not folder.has_trained:
        return
    stored, _ = credentials.hide(start["identity"])
    old, new = fixed_keys(stored), fixed_keys(identity)
    changes = [_describe(key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]
    if not changes:
        changed = [key for key in made_for if made_for[key] != start["made_for"][key]]
        changes = [f"its {key.replace('_', ' ')} has changed" for key in changed]
    if changes:
        raise UserError(
            f"{folder.name} was made by another recipe ({'; '.join(changes[:5])}). "
            "Undo that to resume, or choose another `out`. "
            f"To go on from its weights as a new run, also set model.name={folder.name}"
        )


def _describe(key: str, old: Any, new: Any) -> str:
    if key.endswith(".tasks"):
        return f"{key} has other tasks or examples"
    if objects.is_by_content(old) and objects.is_by_content(new):
        return f"{key} has other code, or a value that its code uses has changed"
    if CONTENT in str(old) or CONTENT in str(new):
        return f"{key} has other content"
    return f"{key} was {old!r}, now {new!r}"


def check_data_files(recipe: Recipe) -> None:
    """Raise `UserError` if a file or folder is missing whose content a resume would compare."""
    for name, table, key in _data_keys(recipe.stored(), unless=Trait.FREE):
        for place in table[key] if isinstance(table[key], list) else [table[key]]:
            path = local_path(place)
            if path and not path.exists():
                raise UserError(f"{name}: there is no file or folder {path}")


def evaluation_settings(recipe: Recipe) -> list[Any]:
    """Return all that the recipe and the code contribute to an evaluation. The user's code counts by its content."""
    stored = recipe.stored()
    values = {key: value for key, value in stored.items() if key in ("seed", "chat", "vision", "agent", "envs")}
    for settings, table in _tables(Recipe, values):
        for key in settings.keys_with(Trait.UNSCORED):
            table.pop(key, None)
    _replace_code(Recipe, values, _code_content)
    _replace_data(values, unless=Trait.UNSCORED)
    values["eval"] = recipe.eval.model_dump(exclude={"every", "sampler"})
    files = [Path(script) for table in recipe.tables() if table.program for script in table.program.scripts]
    files += [file for package in GRADING_CODE for file in sorted((PACKAGE / package).rglob("*.py"))]
    return [credentials.map_text(values, objects.by_content), [file_hash(file) for file in files]]


def _code_content(reference: str) -> list[Any]:
    """Return the name of the code that a reference names, the hash of its file, and the hash of what is loaded."""
    if objects.is_object(reference):
        return [reference]  # its hash was taken when the recipe was loaded
    file = plugins.source(reference)
    on_disk = file_hash(file) if file and file.is_file() else None
    return [reference.rsplit(":")[-1], on_disk, fingerprint(plugins.load(reference))]


def _replace_code(settings: type[Settings], values: dict[str, Any], replacement: Callable[[str], Any]) -> None:
    """Replace in `values` each reference to the user's code, such as `grader.py:score`."""
    for inner, table in list(_tables(settings, values)):
        for key in inner.keys_with(Trait.CODE):
            if isinstance(table.get(key), str) and REFERENCE.fullmatch(table[key]):
                table[key] = replacement(table[key])


def _replace_data(values: dict[str, Any], unless: Trait) -> None:
    """Replace in `values` each data file's path by the hash of its content."""
    for _, table, key in _data_keys(values, unless):
        value = table[key]
        table[key] = [_data_content(place) for place in value] if isinstance(value, list) else _data_content(value)


def _data_keys(values: dict[str, Any], unless: Trait) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield the dotted name, the table and the key of each data file of the agent, the method and the environments."""
    for part in VARIANTS:
        for name, outer, outer_values in _inner_tables(Recipe, part, values.get(part)):
            for settings, table in _tables(outer, outer_values):
                for key in settings.keys_with(Trait.DATA):
                    if key in table and settings.traits(key).isdisjoint({unless, Trait.INPUT, Trait.NOT_COPIED}):
                        yield f"{name}.{key}", table, key


def _data_content(place: str) -> str:
    path = local_path(place)
    if not path:
        return place
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    function = place.removeprefix(str(path))  # the `:name` of `file.py:name`
    return CONTENT + digest([function, [(str(file.relative_to(path)), file_hash(file)) for file in files]])


def _tables(settings: type[Settings], values: dict[str, Any]) -> Iterator[tuple[type[Settings], dict[str, Any]]]:
    """Yield these stored values and each table inside them, with the class that describes it."""
    yield settings, values
    for key in list(values):
        for _, inner, table in _inner_tables(settings, key, values.get(key)):
            yield from _tables(inner, table)


def _inner_tables(settings: type[Settings], key: str, value: Any) -> list[tuple[str, type[Settings], dict[str, Any]]]:
    """Return the dotted name, the class and the values of each table that `value` holds."""
    declared = settings.subtable(key) if key in settings.model_fields else None
    if not declared:
        return []
    named = {f"{key}.{index}": item for index, item in enumerate(value)} if isinstance(value, list) else {key: value}
    variants = VARIANTS.get(key) if settings is Recipe else None
    tables = []
    for name, table in named.items():
        if not isinstance(table, dict):  # `grader` has tables only if it is a list
            continue
        chosen = variants.choose(table) if variants else None
        tables.append((name, chosen or declared, table))
    return tables


def _fixed(settings: type[Settings], values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if key in settings.model_fields and Trait.FREE in settings.traits(key):
            continue
        tables = _inner_tables(settings, key, value)
        for name, inner, table in tables:
            yield from _fixed(inner, table, f"{prefix}{name}.")
        if not tables:
            yield from _flattened(prefix + key, value)


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flattened(f"{key}.{name}", item)
    else:
        yield key, value
