"""Build settings from a recipe's tables, and say exactly which key is wrong."""

import difflib
import math
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from atoll.config.kinds import VARIANTS
from atoll.config.overrides import TABLE_LISTS, UnparsedOverride
from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.core.settings import Settings


def build(settings_class: Any, values: Any, prefix: str, base: Path) -> Any:
    """Build the settings of one table. Inner tables are built first, so that each error names its whole key.

    `prefix` is the table's key with a closing dot, such as "envs.0.". Relative paths start at `base`.
    """
    table_key = prefix.rstrip(".")
    if not isinstance(values, dict):
        fields = list(settings_class.model_fields)
        example = f", such as {prefix}{fields[0]}" if fields else ""
        raise UserError(f"{table_key} must be a table of keys{example}")
    top_key = table_key.split(".")[0]
    if top_key in VARIANTS and settings_class is Recipe.subtable(top_key):
        settings_class = _chosen_variant(top_key, values, prefix)

    built = {key: _build_value(settings_class, key, value, prefix, base) for key, value in values.items()}
    try:
        return settings_class.model_validate(built, context={"base": base})
    except ValidationError as error:
        raise UserError(_describe_invalid(error, table_key)) from None


def _chosen_variant(top_key: str, values: dict[str, Any], prefix: str) -> type[Settings]:
    """Return the class that a table selects, as `[algorithm]` does with its `name`."""
    variants = VARIANTS[top_key]
    if chosen := variants.choose(values):
        return chosen
    selector = variants.selector
    problem = f"cannot be {values[selector]!r}" if selector in values else "is missing"
    raise UserError(f"{prefix}{selector} {problem}{suggestion(str(values.get(selector, '')), variants.choices)}")


def _build_value(settings_class: type[Settings], key: str, value: Any, prefix: str, base: Path) -> Any:
    if key not in settings_class.model_fields:
        raise UserError(_describe_unknown(settings_class, prefix, key))
    full_key = prefix + key
    inner_class = settings_class.subtable(key)
    if inner_class and full_key in TABLE_LISTS:
        if not isinstance(value, list):
            raise UserError(
                f"{full_key} is a list: write [[{full_key}]] in a file, or {full_key}.0.key=value in an override"
            )
        return [build(inner_class, table, f"{full_key}.{index}.", base) for index, table in enumerate(value)]
    takes_text = _takes_text(settings_class.model_fields[key].annotation)
    if inner_class and not takes_text:
        return build(inner_class, value, f"{full_key}.", base)
    if inner_class and isinstance(value, dict | list):
        return _build_kinds(inner_class, value, full_key, base)

    if isinstance(value, UnparsedOverride) and takes_text:
        return value
    parsed = _with_overrides_parsed(value)
    if isinstance(value, dict | list) and not _is_finite(parsed):
        raise UserError(f"{full_key} holds nan or inf, which a run cannot record")
    return parsed


def _build_kinds(settings_class: type[Settings], value: dict[str, Any] | list[Any], key: str, base: Path) -> list[Any]:
    """Build the list of a key that takes one name or several tables, as `grader` does. A name is a table's `kind`."""
    items = value if isinstance(value, list) else [value]
    tables = [{"kind": item} if isinstance(item, str) else item for item in items]
    return [build(settings_class, table, f"{key}.{index}.", base) for index, table in enumerate(tables)]


def _takes_text(annotation: Any) -> bool:
    if typing.get_origin(annotation) in (dict, list):
        return False
    return annotation is str or any(map(_takes_text, typing.get_args(annotation)))


def _with_overrides_parsed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_overrides_parsed(item) for key, item in value.items()}
    return value.parse() if isinstance(value, UnparsedOverride) else value


def _is_finite(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_finite, value.values()))
    if isinstance(value, list):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)


def _describe_invalid(error: ValidationError, table_key: str) -> str:
    """Put pydantic's first complaint in the recipe's own terms."""
    first = error.errors()[0]
    location = first["loc"]  # empty if the complaint is about the whole table
    field = str(location[0]) if location else ""
    key = ".".join(part for part in (table_key, field) if part)
    if first["type"] == "missing" and len(location) == 1:
        return f"{key} is missing"
    message = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    shown_value = f" = {first['input']!r}"[:80] if location else ""
    return f"{key}{shown_value}: {message}" if key else message


def _describe_unknown(settings_class: type[Settings], prefix: str, key: str) -> str:
    """Say what the user most likely meant by a key that this table does not have."""
    known = list(all_keys())
    full_key = prefix + key
    listed_as = f"envs.0.{key}" if prefix.startswith("envs.") else full_key
    if conditions := [condition for name, condition in known if name == listed_as]:
        return f"{full_key} has no effect here: it needs {' or '.join(conditions)}"
    if prefix and f"{full_key}s" in TABLE_LISTS:
        return f"unknown key {full_key}; did you mean [[{full_key}s]]?"
    if elsewhere := dict.fromkeys(name for name, _ in known if name.rsplit(".", 1)[-1] == key):
        return f"{full_key} is misplaced; did you mean {' or '.join(elsewhere)}?"

    in_this_table = {name: prefix + name for name in settings_class.model_fields}
    in_any_table = {name.rsplit(".", 1)[-1]: name for name, _ in known}
    for full_keys in (in_this_table, in_any_table):
        if similar := difflib.get_close_matches(key.lower(), full_keys, 1):
            return f"unknown key {full_key}; did you mean {full_keys[similar[0]]}?"
    return f"unknown key {full_key}; the keys there are {', '.join(in_this_table)}"


def all_keys(
    settings_class: type[Settings] = Recipe, prefix: str = "", condition: str = ""
) -> Iterator[tuple[str, str]]:
    """Yield every dotted key with the choice that it needs, such as `("algorithm.critic.lr", 'name = "ppo"')`."""
    for key in settings_class.model_fields:
        full_key = prefix + key
        yield full_key, condition
        inner_prefix = f"{full_key}.0." if full_key in TABLE_LISTS else f"{full_key}."
        if full_key in VARIANTS:
            variants = VARIANTS[full_key]
            for name, variant in variants.choices.items():
                yield from all_keys(variant, inner_prefix, f'{variants.selector} = "{name}"')
        elif inner_class := settings_class.subtable(key):
            yield from all_keys(inner_class, inner_prefix, condition)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return the end of an error message, which names the nearest choice, or else all of them."""
    choices = list(choices)
    similar = difflib.get_close_matches(word.lower(), choices, 1)
    return f"; did you mean {similar[0]}?" if similar else f"; the choices are {', '.join(choices)}"
