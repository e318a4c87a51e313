"""Turn a recipe's values from Python into those that a TOML file could hold. Each object becomes a reference."""

import datetime
import inspect
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from atoll.config.recipe import Recipe
from atoll.config.toml_file import MAX_DEPTH, TOO_DEEP
from atoll.core import plugins
from atoll.core.errors import UserError
from atoll.core.objects import Objects
from atoll.core.settings import Trait
from atoll.tasks.read import MAX_TASKS

_TASKS_KEY = re.compile(r"envs\.\d+\.(tasks|eval_tasks)")
_ENVIRONMENT_KEY = re.compile(r"envs\.\d+\.kind")
_PLAIN = (str, int, float, type(None), datetime.date, datetime.time)


def replace_objects(value: Any, key: str, given: Objects, depth: int = 0) -> Any:
    """Return a copy of the value of a dotted key, with a reference for each object, which is added to `given`.

    A key whose value is None is left out of its table.
    """
    if depth > MAX_DEPTH:
        raise UserError(f"{key:.80} {TOO_DEEP}")
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _TASKS_KEY.fullmatch(key):
        return given.add_rows(_rows(value, key), key)
    if key == "agent" and callable(value):
        return _agent_table(value, given)
    if callable(value) or (_ENVIRONMENT_KEY.fullmatch(key) and not isinstance(value, Mapping | list)):
        return given.add_code(value)

    def replaced(name: object, item: Any) -> Any:
        return replace_objects(item, f"{key}.{name}".lstrip("."), given, depth + 1)

    if isinstance(value, Mapping):
        keeps_none = "options" in key.split(".")  # those are the arguments of the user's own code
        return {name: replaced(name, item) for name, item in value.items() if item is not None or keeps_none}
    if isinstance(value, list | tuple):
        return [replaced(index, item) for index, item in enumerate(value)]
    if type(value).__module__ == "numpy":
        return value.tolist()
    raise UserError(_cannot_hold(key, f"a {type(value).__name__}"))


def _rows(tasks: Any, key: str) -> Any:
    """Return rows that can be read more than once, or a function that yields them."""
    if isinstance(tasks, Mapping):
        keys = ", ".join(map(str, tasks))
        raise UserError(f"{key} is a dict of {keys:.200}: give a list of rows, or one split of a data set")
    if type(tasks).__module__.startswith("pandas") and hasattr(tasks, "columns"):
        return tasks.to_dict("records")
    if isinstance(tasks, Iterator):
        return list(itertools.islice(tasks, MAX_TASKS + 1))
    if isinstance(tasks, set | frozenset) or not (callable(tasks) or _is_iterable(tasks)):
        raise UserError(f"{key} must be a list of rows, a data set or a file, and not a {type(tasks).__name__}")
    return tasks


def _is_iterable(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")  # PyTorch's data sets have only the second


def _agent_table(agent: Any, given: Objects) -> dict[str, str]:
    """Return the `[agent]` that an object stands for. A function of the assignment alone calls the gateway."""
    if inspect.isclass(agent) or not plugins.signature_error(agent, "policy", "session"):
        return {"kind": given.add_code(agent)}
    return {"kind": "function", "function": given.add_code(agent)}


def check_objects(recipe: Recipe, given: Objects) -> None:
    """Give the recipe its objects. Raises `UserError` for one in a key that takes none, or one that cannot be sent."""
    if not given.descriptions:
        return
    key_of = {text: key for key, text in _texts(recipe.resolved(), "") if text in given.descriptions}
    given.keep_only(key_of)
    references = recipe.values_with(Trait.CODE) + recipe.values_with(Trait.DATA)
    for reference, key in key_of.items():
        if reference not in references:
            raise UserError(_cannot_hold(key, reference))
    if recipe.cluster:
        given.pack(with_rows=False)
    if recipe.islands and recipe.islands.index is None:
        given.pack(with_rows=True)
    recipe.hold(given)


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yield each text in a recipe's values, after its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, f"{key}.{name}".lstrip("."))


def _cannot_hold(key: str, what: str) -> str:
    message = f"{key} cannot hold {what}: it takes only text, numbers, lists and tables"
    return f"{message}. Construct your class yourself, and give the instance as `kind`" if "options" in key else message
