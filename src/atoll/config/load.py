"""Read a recipe and its overrides, and say exactly what is wrong with it."""

import codecs
import copy
import difflib
import math
import os
import re
import tomllib
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from atoll import recipes
from atoll.config.kinds import VARIANTS
from atoll.config.recipe import Recipe
from atoll.config.rules import check_recipe
from atoll.core import credentials
from atoll.core.errors import UserError
from atoll.core.nesting import deeper
from atoll.core.settings import Override, Settings

MAX_BYTES = 2**20
MAX_DEPTH = 32
TOO_DEEP = f"is nested too deeply: the limit is {MAX_DEPTH} levels"
# tomllib takes time and memory by the square of a key's parts, so it must not see such a key.
_LONG_KEY = re.compile(
    r"""(?m)(?:^[ \t\[]*+|[{,][ \t]*+)(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){200}"""
)
LISTS = ("envs", "hints.models", "taste.models")  # of tables


def load(name: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Recipe:
    """`name` is a TOML file or a packaged recipe. An override of None removes its key."""
    path = Path(name)
    packaged = not path.is_file() and str(name) in recipes.names()
    if packaged:
        path = recipes.path(str(name))
    elif not path.is_file():
        raise UserError(f"{name} is neither a recipe file nor a packaged recipe{nearest(str(name), recipes.names())}")
    values = read_toml(path)
    for key, value in (overrides or {}).items():
        if key.count(".") >= MAX_DEPTH or deeper(value, MAX_DEPTH):
            raise UserError(f"{key:.80} {TOO_DEEP}")
        _override(values, key, value)
    if deeper(values, MAX_DEPTH):
        raise UserError(f"{name} {TOO_DEEP}")
    values.setdefault("out", Override(f"runs/{path.stem}"))
    base = Path.cwd() if packaged else path.absolute().parent
    try:
        recipe: Recipe = build(Recipe, credentials.restore(values), "", base)
        check_recipe(recipe)
    except (UserError, ValueError) as error:
        raise UserError(f"{name}: {error}") from None
    recipe.know_credentials()
    return recipe


class Typed(Override):
    """An override as it was typed: text if its key takes text, and otherwise the TOML value that it spells."""

    def value(self) -> Any:
        try:
            return _from_working_folder(_toml(f"value = {self}")["value"])
        except (ValueError, RecursionError):
            return Override(self)


def parse_overrides(words: typing.Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise UserError(f"{word!r} is not an override: write key=value, such as algorithm.lr=1e-5")
        if re.search("[\ud800-\udfff]", word):
            raise UserError(f"{word!r} is not UTF-8 text")
        value = Typed(text).value()
        overrides[key] = None if not text else value if isinstance(value, str | dict | list) else Typed(text)
    return overrides


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over the limit of 1 MB for a recipe")
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
        return _toml(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise UserError(f"{path} {TOO_DEEP}") from None


def _toml(text: str) -> dict[str, Any]:
    if _LONG_KEY.search(text):
        raise RecursionError
    return tomllib.loads(text)


def nearest(word: str, choices: typing.Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, 1)
    return f"; did you mean {close[0]}?" if close else f"; the choices are {', '.join(choices)}"


def _from_working_folder(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _from_working_folder(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_from_working_folder(item) for item in value]
    return Override(os.fspath(value)) if isinstance(value, str | os.PathLike) else copy.copy(value)


def _override(values: dict[str, Any], key: str, value: Any) -> None:
    table: Any = values
    parts = key.split(".")
    for depth, part in enumerate(parts):
        where, index = ".".join(parts[:depth]), typing.cast(Any, part)
        if isinstance(table, list):
            if not part.isdecimal() or len(part) > 9 or int(part) > len(table):
                raise UserError(f"{key}: {where} is a list of {len(table)}, so count from 0: {where}.0")
            index = int(part)
            table += [{}] * (index == len(table))
        elif not isinstance(table, dict):
            raise UserError(f"{key}: {where} is a value, not a table")
        elif part not in table:
            if value is None:
                raise UserError(f"{key} has no value, and the recipe has no such key to remove")
            table[part] = [] if ".".join(parts[: depth + 1]) in LISTS else {}
        if depth < len(parts) - 1:
            table = table[index]
        elif value is None:
            del table[index]
        else:
            table[index] = value if isinstance(value, Typed) else _from_working_folder(value)


def all_keys(kind: type[Settings] = Recipe, prefix: str = "", when: str = "") -> Iterator[tuple[str, str]]:
    """Every dotted key, with the choice that it depends on."""
    for key in kind.model_fields:
        yield prefix + key, when
        if not prefix and key in VARIANTS:
            selector, choices = VARIANTS[key].selector, VARIANTS[key].choices
            for name, choice in choices.items():
                yield from all_keys(choice, f"{key}.0." if key == "envs" else f"{key}.", f'{selector} = "{name}"')
        elif inner := kind.subtable(key):
            yield from all_keys(inner, f"{prefix}{key}." + "0." * (prefix + key in LISTS), when)


def _unknown(kind: type[Settings], prefix: str, key: str) -> UserError:
    known = list(all_keys())
    same = ("envs.0." if prefix.startswith("envs.") else prefix) + key
    if needs := [when for name, when in known if name == same]:
        return UserError(f"{prefix}{key} has no effect here: it needs {' or '.join(needs)}")
    if prefix and f"{prefix}{key}s" in LISTS:
        return UserError(f"unknown key {prefix}{key}; did you mean [[{prefix}{key}s]]?")
    if elsewhere := dict.fromkeys(name for name, _ in known if name.rsplit(".", 1)[-1] == key):
        return UserError(f"{prefix}{key} is misplaced; did you mean {' or '.join(elsewhere)}?")
    here = {name: prefix + name for name in kind.model_fields}
    for names in (here, {name.rsplit(".", 1)[-1]: name for name, _ in known}):
        if close := difflib.get_close_matches(key.lower(), names, 1):
            return UserError(f"unknown key {prefix}{key}; did you mean {names[close[0]]}?")
    return UserError(f"unknown key {prefix}{key}; the keys there are {', '.join(here)}")


def build(kind: Any, values: Any, prefix: str, base: Path) -> Any:
    """Check one table, inner ones first, so that each error names its whole key."""
    where = prefix.rstrip(".")
    if not isinstance(values, dict):
        example = f", such as {prefix}{next(iter(kind.model_fields))}" if kind.model_fields else ""
        raise UserError(f"{where} must be a table of keys{example}")
    if (table := where.split(".")[0]) in VARIANTS and kind is Recipe.subtable(table):
        selector, choices = VARIANTS[table].selector, VARIANTS[table].choices
        if not (kind := VARIANTS[table].choose(values)):
            told = f"cannot be {values[selector]!r}" if selector in values else "is missing"
            raise UserError(f"{prefix}{selector} {told}{nearest(str(values.get(selector, '')), choices)}")
    built: dict[str, Any] = {}
    for key, value in values.items():
        if key not in kind.model_fields:
            raise _unknown(kind, prefix, key)
        inner, annotation = kind.subtable(key), kind.model_fields[key].annotation
        if inner and prefix + key in LISTS:
            if not isinstance(value, list):
                whole = prefix + key
                raise UserError(
                    f"{whole} is a list: write [[{whole}]] in a file, or {whole}.0.key=value in an override"
                )
            built[key] = [build(inner, item, f"{prefix}{key}.{index}.", base) for index, item in enumerate(value)]
        elif inner:
            built[key] = build(inner, value, f"{prefix}{key}.", base)
        else:
            built[key] = value if isinstance(value, Typed) and _takes_text(annotation) else _untyped(value)
            if isinstance(value, dict | list) and not _finite(built[key]):
                raise UserError(f"{prefix}{key} holds nan or inf, which a run cannot record")
    try:
        return kind.model_validate(built, context={"base": base})
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(filter(None, [where, *map(str, first["loc"][:1])]))
        if first["type"] == "missing" and len(first["loc"]) == 1:
            raise UserError(f"{key} is missing") from None
        message = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        given = f" = {first['input']!r}"[:80] if first["loc"] else ""
        raise UserError(f"{key}{given}: {message}" if key else message) from None


def _finite(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def _takes_text(annotation: Any) -> bool:
    if typing.get_origin(annotation) in (dict, list):
        return False
    return annotation is str or any(map(_takes_text, typing.get_args(annotation)))


def _untyped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _untyped(item) for key, item in value.items()}
    return value.value() if isinstance(value, Typed) else value
