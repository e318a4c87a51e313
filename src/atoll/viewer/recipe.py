"""List a run's recipe by dotted key, so that it can be read, and compared with another run's."""

import json
import os
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from atoll.core import credentials
from atoll.core.errors import UserError
from atoll.core.settings import CONTENT
from atoll.viewer.runs import Run

MAX_BYTES = 2**20  # of `recipe.toml`. With a larger one, the event log's copy of the recipe is shown alone


def recipe_keys(run: Run, whole_paths: bool = True) -> dict[str, str]:
    """Return each key's value as text. Tasks and data files have a hash of their content beside their name.

    The event log has the recipe, but only that hash of an environment's data. `recipe.toml` supplies the names.
    """
    logged = _dotted(run.start.get("identity", {}))
    written = {}
    with suppress(UserError, ValueError):
        data = run.read("recipe.toml", size=MAX_BYTES + 1)
        if len(data) <= MAX_BYTES:
            written = _dotted(tomllib.loads(data.decode()))

    shown = {}
    for key in logged | {key: None for key in written if key.startswith("envs.")}:
        value = logged.get(key)
        is_hash = isinstance(value, str) and (key.endswith(".tasks") or value.startswith(CONTENT))
        if is_hash:
            name = _text(written.get(key, ""), whole_paths=False)
            shown[key] = f"{name} (content {str(value).removeprefix(CONTENT)[:8]})".lstrip()
        elif value is None or _is_part_of_the_tasks(key, value, written):
            shown[key] = _text(written.get(key), whole_paths)
        else:
            shown[key] = _text(value, whole_paths)
    shown.pop("out", None)
    return shown


def _is_part_of_the_tasks(key: str, logged: Any, written: dict[str, Any]) -> bool:
    """A key that only shapes the tasks is logged at its default. Code is logged by its file's name, which is enough."""
    return key.startswith("envs.") and not str(written.get(key, logged)).endswith(str(logged))


def _dotted(values: dict[str, Any]) -> dict[str, Any]:
    safe, _ = credentials.hide(values)
    return dict(_flattened("", safe))


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    is_list_of_tables = isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
    if isinstance(value, dict) or is_list_of_tables:
        for name, item in enumerate(value) if is_list_of_tables else value.items():
            yield from _flattened(f"{key}.{name}" if key else str(name), item)
    else:
        yield key, value


def _text(value: Any, whole_paths: bool) -> str:
    if not whole_paths:
        value = credentials.map_text(value, lambda text: os.path.basename(text) if os.path.isabs(text) else text)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
