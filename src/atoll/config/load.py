"""Load a recipe: read its TOML file, apply the overrides, build the settings, and check the rules between them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from atoll import recipes
from atoll.config.overrides import apply_override
from atoll.config.recipe import Recipe
from atoll.config.rules import check_recipe
from atoll.config.tables import build, suggestion
from atoll.config.toml_file import MAX_DEPTH, TOO_DEEP, read_toml
from atoll.core import credentials
from atoll.core.errors import UserError
from atoll.core.nesting import is_deeper_than
from atoll.core.settings import Override


def load(name: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load a TOML file, or the packaged recipe of that name. Raises `UserError`.

    `overrides` maps dotted keys to values, as in `{"algorithm.lr": 1e-5}`. A value of None removes its key.
    """
    path = Path(name)
    if path.is_file():
        base = path.absolute().parent  # the recipe's relative paths start here
    elif str(name) in recipes.names():
        path = recipes.path(str(name))
        base = Path.cwd()
    else:
        raise UserError(
            f"{name} is neither a recipe file nor a packaged recipe{suggestion(str(name), recipes.names())}"
        )

    values = read_toml(path)
    for key, value in (overrides or {}).items():
        if key.count(".") >= MAX_DEPTH or is_deeper_than(value, MAX_DEPTH):
            raise UserError(f"{key:.80} {TOO_DEEP}")
        apply_override(values, key, value)
    if is_deeper_than(values, MAX_DEPTH):
        raise UserError(f"{name} {TOO_DEEP}")
    values.setdefault("out", Override(f"runs/{path.stem}"))

    try:
        recipe: Recipe = build(Recipe, credentials.restore(values), "", base)
        check_recipe(recipe)
    except (UserError, ValueError) as error:
        raise UserError(f"{name}: {error}") from None
    recipe.register_credentials()
    return recipe
