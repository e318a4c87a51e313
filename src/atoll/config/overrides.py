"""Parse overrides such as `algorithm.lr=1e-5`, and apply them to a recipe's values."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from atoll.config.toml_file import parse_toml
from atoll.core.errors import UserError
from atoll.core.settings import Override

# The keys that hold a list of tables, which a file writes as `[[envs]]`.
TABLE_LISTS = ("envs", "hints.models", "taste.models")


class UnparsedOverride(Override):
    """An override's text, kept until its key's type is known: `steps=2024` is a number, and `out=2024` is a name."""

    def parse(self) -> Any:
        """Return the TOML value that the text spells. If it spells none, return the text."""
        try:
            return _marked_as_override(parse_toml(f"value = {self}")["value"])
        except (ValueError, RecursionError):
            return Override(self)


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """Parse the `key=value` words of a command line. `key=` gives None, which removes the key."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise UserError(f"{word!r} is not an override: write key=value, such as algorithm.lr=1e-5")
        if re.search("[\ud800-\udfff]", word):  # Python decodes a command line's invalid bytes as surrogates
            raise UserError(f"{word!r} is not UTF-8 text")
        if not text:
            overrides[key] = None
            continue
        unparsed = UnparsedOverride(text)
        value = unparsed.parse()
        overrides[key] = value if isinstance(value, str | dict | list) else unparsed
    return overrides


def apply_override(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key, and make the tables on the way to it. A value of None removes the key."""
    container: Any = values
    parts = key.split(".")
    for depth, part in enumerate(parts):
        container_key = ".".join(parts[:depth])
        index: str | int = part
        if isinstance(container, list):
            if not part.isdecimal() or len(part) > 9 or int(part) > len(container):
                raise UserError(
                    f"{key}: {container_key} is a list of {len(container)}, so count from 0: {container_key}.0"
                )
            index = int(part)
            if index == len(container):  # the next free index adds a table
                container.append({})
        elif not isinstance(container, dict):
            raise UserError(f"{key}: {container_key} is a value, not a table")
        elif part not in container:
            if value is None:
                raise UserError(f"{key} has no value, and the recipe has no such key to remove")
            container[part] = [] if ".".join(parts[: depth + 1]) in TABLE_LISTS else {}

        parent: Any = container
        container = parent[index]

    if value is None:
        del parent[index]
    elif isinstance(value, UnparsedOverride):
        parent[index] = value
    else:
        parent[index] = _marked_as_override(value)


def _marked_as_override(value: Any) -> Any:
    """Copy a value with each text as an `Override`, so that a path in it starts at the working folder."""
    if isinstance(value, Mapping):
        return {key: _marked_as_override(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_marked_as_override(item) for item in value]
    if isinstance(value, str | os.PathLike):
        return Override(os.fspath(value))
    return copy.copy(value)
