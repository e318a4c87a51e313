"""Decide from a tool's JSON schema whether an argument that was written without quotes is a string.

The text `3.10` may be the string "3.10" or the number 3.1. The reading that fits the schema better is taken.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any
from urllib.parse import unquote

from pydantic_core import SchemaError, SchemaValidator, core_schema

_MAX_DEPTH = 64
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class _Fit(IntEnum):
    WRONG_TYPE = 0
    WRONG_VALUE = 1
    UNSPECIFIED = 2
    RIGHT = 3


def is_string(text: str, parsed: Any, key: str, parameters: Any) -> bool:
    """Return whether the argument `key` is `text` itself, and not `parsed`, which is that text read as JSON."""
    as_text = _Judge(text, parameters).fit(parameters, key)
    as_json = _Judge(parsed, parameters).fit(parameters, key)
    if as_text != as_json:
        return as_text > as_json
    return as_text in (_Fit.RIGHT, _Fit.WRONG_VALUE) and parsed is not None


class _Judge:
    """Says how well one value fits the parts of one schema. Any part that is malformed is taken to say nothing."""

    def __init__(self, value: Any, root: Any) -> None:
        self._value = value
        self._root = root
        self._known: dict[tuple[int, str | None], _Fit] = {}

    def fit(self, schema: Any, key: str | None, depth: int = 0) -> _Fit:
        """With a `key`, the schema is that of the object which holds the value under this key."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return _Fit.WRONG_TYPE if schema is False else _Fit.UNSPECIFIED
        place = id(schema), key
        if place not in self._known:
            self._known[place] = _Fit.UNSPECIFIED  # this ends a circle of references
            fits = list(self._combined_fits(schema, key, depth + 1))
            if key is None:
                fits += self._value_fits(schema)
            else:
                fits += [self.fit(part, None, depth + 1) for part in _property_schemas(schema, key)]
            self._known[place] = min((fit for fit in fits if fit != _Fit.UNSPECIFIED), default=_Fit.UNSPECIFIED)
        return self._known[place]

    def _combined_fits(self, schema: dict[str, Any], key: str | None, depth: int) -> Iterator[_Fit]:
        """Yield a fit for each keyword that applies other schemas to the same value."""
        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(schema.get(keyword), str):
                yield self.fit(_resolve(schema[keyword], self._root), key, depth)
        for part in _list(schema.get("allOf")):
            yield self.fit(part, key, depth)
        branches = [schema[keyword] for keyword in ("then", "else") if keyword in schema]
        if key is None and "if" in schema:
            holds = self.fit(schema["if"], None, depth) >= _Fit.UNSPECIFIED
            branches = [schema.get("then" if holds else "else")]
        dependent = list(_dict(schema.get("dependentSchemas")).values())
        for choices in (_list(schema.get("anyOf")), _list(schema.get("oneOf")), branches, dependent):
            fits = [self.fit(choice, key, depth) for choice in choices]
            if key is not None:  # a choice that lacks this argument is not the one that was meant
                fits = [fit for fit in fits if fit != _Fit.UNSPECIFIED]
            yield max(fits, default=_Fit.UNSPECIFIED)
        if key is None and self.fit(schema.get("not"), None, depth) == _Fit.RIGHT:
            yield _Fit.WRONG_VALUE

    def _value_fits(self, schema: dict[str, Any]) -> Iterator[_Fit]:
        value = self._value
        kind = _type_name(value)
        if "type" in schema:
            types = _list(schema["type"]) or [schema["type"]]
            if schema.get("nullable"):  # OpenAPI's way to allow null
                types = [*types, "null"]
            is_whole = kind == "integer" or (kind == "number" and value.is_integer())
            matches = kind in types or (is_whole and ("integer" in types or "number" in types))
            yield _Fit.RIGHT if matches else _Fit.WRONG_TYPE
        if "enum" in schema or "const" in schema:
            options = [schema["const"]] if "const" in schema else _list(schema["enum"])
            if value in options:
                yield _Fit.RIGHT
            else:
                yield _Fit.WRONG_VALUE if kind in map(_type_name, options) else _Fit.WRONG_TYPE
        if kind == "string" and schema.keys() & {"pattern", "minLength", "maxLength"}:
            fits = _string_fits(value, schema.get("pattern"), schema.get("minLength"), schema.get("maxLength"))
            yield _Fit.RIGHT if fits else _Fit.WRONG_VALUE


def _property_schemas(schema: dict[str, Any], key: str) -> list[Any]:
    patterns = _dict(schema.get("patternProperties"))
    found = [part for pattern, part in patterns.items() if _string_fits(key, pattern)]
    if key in _dict(schema.get("properties")):
        found.append(schema["properties"][key])
    others = schema.get("additionalProperties", schema.get("unevaluatedProperties"))
    return found or [_dict(others)]


def _string_fits(text: str, pattern: Any, min_length: Any = None, max_length: Any = None) -> bool:
    """pydantic's regexes take linear time, so no pattern can hold up the gateway. One that it lacks counts as met."""
    try:
        limits = core_schema.str_schema(pattern=pattern, min_length=min_length, max_length=max_length)
        return SchemaValidator(limits).isinstance_python(text)
    except SchemaError:
        return True


def _resolve(reference: str, root: Any) -> Any:
    """Return the part of `root` that a reference names by a JSON pointer, an id or an anchor. Nothing is fetched."""
    address, _, fragment = unquote(reference).partition("#")
    node = _find(root, ("$id",), address) if address else root
    if fragment and not fragment.startswith("/"):
        return _find(node, ("$anchor", "$dynamicAnchor"), fragment)
    for step in fragment.split("/")[1:]:
        children = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else _dict(node)
        node = children.get(step.replace("~1", "/").replace("~0", "~"))
    return node


def _find(root: Any, keywords: tuple[str, ...], name: str) -> Any:
    stack = [root]
    while stack:
        node = stack.pop()
        if any(_dict(node).get(keyword) == name for keyword in keywords):
            return node
        stack += [*_dict(node).values(), *_list(node)]
    return None


def _type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
