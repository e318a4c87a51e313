"""Turn JSON schemas into parts of a grammar. Each function raises `ValueError` for a schema that it cannot enforce."""

import json
from typing import Any, NamedTuple

Schema = dict[str, Any]

MAX_CHARACTERS = 100_000  # the length of one schema, as compact JSON
MAX_DEPTH = 64  # the nesting of objects and arrays in that JSON
# One optional space after a comma or a colon is the only whitespace, so a model cannot pad a reply for ever.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "discriminator",
    "$schema",
    "$id",
    "$comment",
}


class Argument(NamedTuple):
    name: str
    schema: Any
    required: bool


def rule(schema: Schema) -> str:
    """Return the Lark rule for JSON that fits the schema."""
    return f"%json {json.dumps(schema | {'x-guidance': _OPTIONS}, separators=(',', ':'))}"


def checked(schema: Schema) -> Schema:
    """Return the schema itself, after checking that it is within the limits and that llguidance can compile it."""
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        inside = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        level = [item for item in inside if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"its JSON is nested more than {MAX_DEPTH} deep")
    if len(json.dumps(schema, separators=(",", ":"))) > MAX_CHARACTERS:
        raise ValueError(f"it has more than {MAX_CHARACTERS:,} characters")
    _compile(rule(schema))
    return schema


def _compile(body: str) -> None:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {body}")
    if failed:
        raise ValueError(cause(messages[0]))


def cause(error: object) -> str:
    """Return the first line of llguidance's error message. The other lines only quote the grammar."""
    line = str(error).strip().partition("\n")[0]
    return line.rpartition("failed to compile JSON schema: ")[2][:300]


def names_only(schema: Schema) -> Schema:
    """Reduce a tool's schema to the names of its arguments. This is the fallback if the whole cannot be enforced."""
    named = schema.get("properties")
    names = [name for name in named if name.isidentifier()] if isinstance(named, dict) else []
    required = schema.get("required")
    needed = [name for name in names if isinstance(required, list) and name in required]
    return {"type": "object", "properties": {name: {} for name in names}, "required": needed}


def nested(schema: Schema) -> Schema:
    """Prepare a schema to be put inside another. It gets its own id, so that its references still point into it."""
    # `$schema` is dropped, since it may name one of the oldest drafts, which do not know `$id`.
    return {"$id": "urn:atoll:arguments"} | {key: value for key, value in schema.items() if key != "$schema"}


def part(schema: Schema, root: Schema) -> Schema:
    """Make a part of `root` into a schema of its own, by copying the root's definitions into it."""
    if '"$ref": "#"' in json.dumps(root):
        raise ValueError("this model writes each argument in its own tags, so none can refer to the whole schema")
    return checked(schema | {key: root[key] for key in _DEFINITIONS if key in root})


def keywords(schema: Schema) -> set[str]:
    """Return the keywords of a schema that limit its values."""
    return schema.keys() - _ANNOTATIONS - {*_DEFINITIONS}


def arguments(schema: Schema) -> list[Argument]:
    """List a tool's arguments, for a model that writes each in its own tags."""
    if keywords(schema) == {"type", "$ref"}:
        schema = _definition(schema["$ref"], schema) or schema
    if others := keywords(schema) - {"type", "properties", "required", "additionalProperties"}:
        raise ValueError(f"this model writes each argument in its own tags, where {min(others)!r} cannot be enforced")
    declared = schema.get("properties", {})
    required = schema.get("required", ())
    undeclared = {name: schema.get("additionalProperties", {}) for name in required if name not in declared}
    return [
        Argument(name, argument_schema, name in required)
        for name, argument_schema in (declared | undeclared).items()
        if argument_schema is not False
    ]


def choices(schema: Any, root: Schema) -> list[Schema]:
    """Split a schema into alternatives that each have one type. Each reference into `root` is followed only once."""
    alternatives: list[Schema] = []
    stack = [schema]
    followed = set()
    while stack:
        node = stack.pop()
        if not isinstance(node, dict):
            if node:  # the schema `true` allows any value, and `false` none
                alternatives.append({})
            continue
        definition = _definition(node["$ref"], root) if keywords(node) == {"$ref"} else None
        if keywords(node) == {"anyOf"}:
            stack += node["anyOf"]
        elif definition:
            if node["$ref"] not in followed:
                followed.add(node["$ref"])
                stack.append(definition)
        elif isinstance(node.get("type"), list) and not node.keys() & {"enum", "const"}:
            alternatives += [node | {"type": kind} for kind in node["type"]]
        else:
            alternatives.append(node)
    return alternatives


def _definition(reference: str, root: Schema) -> Schema | None:
    group, _, name = reference.removeprefix("#/").partition("/")
    definitions = root.get(group) if group in _DEFINITIONS else None
    found = definitions.get(name) if isinstance(definitions, dict) else None
    return found if isinstance(found, dict) else None


def string_patterns(schema: Schema) -> list[str]:
    """Return the Lark regexes that a string, written without quotes, must all match."""
    from llguidance import regex_to_lark

    patterns = []
    if schema.keys() & {"minLength", "maxLength"}:
        patterns.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if pattern := schema.get("pattern"):
        # A schema's pattern may match anywhere in the string, and Lark's has to match all of it.
        start = "" if pattern.startswith("^") else "(?s:.*)"
        anchored = pattern.endswith("$") and not pattern.endswith("\\$")
        inner = pattern.removeprefix("^").removesuffix("$" if anchored else "")
        patterns.append(f"/{start}({regex_to_lark(inner, 'dw')}){'' if anchored else '(?s:.*)'}/")
    for regex in patterns:
        _compile(regex)
    return patterns
