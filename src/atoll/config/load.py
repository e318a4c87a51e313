"""Load a recipe: read its TOML file or its dict, apply the overrides, build the settings, and check the rules."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from atoll import recipes
from atoll.config.overrides import apply_override
from atoll.config.python_values import check_objects, replace_objects
from atoll.config.recipe import Recipe
from atoll.config.rules import check_recipe
from atoll.config.tables import build, suggestion
from atoll.config.toml_file import MAX_DEPTH, TOO_DEEP, read_toml
from atoll.core import credentials, objects
from atoll.core.errors import UserError
from atoll.core.nesting import is_deeper_than
from atoll.core.settings import Override

# A TOML file, the name of a packaged recipe, or a dict with the same tables.
RecipeSource = str | os.PathLike[str] | Mapping[str, Any]


def load(source: RecipeSource, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load a recipe. Raises `UserError`.

    `overrides` maps dotted keys to values, as in `{"algorithm.lr": 1e-5}`. A value of None removes its key.
    Both it and a dict may hold rows, functions and other objects in place of the names of files.
    """
    given = objects.Objects.inherited()
    overrides = overrides or {}
    optional: list[str] = []
    if isinstance(source, Mapping):
        name, stem, base = "the recipe", "python", Path.cwd()
        values = replace_objects(source, "", given)
    else:
        path, base = _find(source)
        name, stem = str(source), path.stem
        values = read_toml(path)
        if path == recipes.path(name):
            optional = [key for key in recipes.OPTIONAL_KEYS.get(name, ()) if not _is_overridden(key, overrides)]

    for key, value in overrides.items():
        if key.count(".") >= MAX_DEPTH:
            raise UserError(f"{key:.80} {TOO_DEEP}")
        apply_override(values, key, replace_objects(value, key, given))
    if is_deeper_than(values, MAX_DEPTH):
        raise UserError(f"{name} {TOO_DEEP}")
    values.setdefault("out", Override(f"runs/{stem}"))

    try:
        recipe = _build_with_what_fits(credentials.restore(values), base, optional)
        check_objects(recipe, given)
    except (UserError, ValueError) as error:
        raise UserError(f"{name}: {objects.with_names(str(error))}") from None
    recipe.register_credentials()
    return recipe


def _is_overridden(key: str, overrides: Mapping[str, Any]) -> bool:
    """Return whether an override sets the key, a table that holds it, or a part of its value."""
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in overrides)


def _build_with_what_fits(values: dict[str, Any], base: Path, optional: list[str]) -> Recipe:
    """Build the recipe. If an error names one of the `optional` keys, leave that key out and try again."""
    droppable = {key.rsplit(".")[-1]: key for key in optional}
    while True:
        try:
            recipe: Recipe = build(Recipe, copy.deepcopy(values) if droppable else values, "", base)
            check_recipe(recipe)
            return recipe
        except (UserError, ValueError) as error:
            named = [word for word in re.findall(r"\w+", str(error)) if word in droppable]
            if not named:
                raise
            apply_override(values, droppable.pop(named[0]), None)


def _find(name: str | os.PathLike[str]) -> tuple[Path, Path]:
    """Return the recipe's file, and the folder at which its relative paths start."""
    if not isinstance(name, str | os.PathLike):
        raise UserError(f"a recipe is a dict, a TOML file or a packaged name, and not a {type(name).__name__}")
    path = Path(name)
    if path.is_file():
        return path, path.absolute().parent
    if str(name) in recipes.names():
        return recipes.path(str(name)), Path.cwd()
    raise UserError(f"{name} is neither a recipe file nor a packaged recipe{suggestion(str(name), recipes.names())}")
