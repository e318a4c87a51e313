"""JSON schemas as parts of a grammar. Each function raises `ValueError` for a schema that it cannot follow."""

import json
from typing import Any

Schema = dict[str, Any]

MAX_CHARACTERS = 100_000  # of one schema, as compact JSON
MAX_DEPTH = 64  # of the objects and arrays in that JSON
# One optional space after a comma or a colon is the only whitespace, so a model cannot pad a reply for ever.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "deprecated", "discriminator", "$schema", "$id", "$comment"}


def rule(schema: Schema) -> str:
    """The Lark rule for JSON that fits the schema."""
    return f"%json {json.dumps(schema | {'x-guidance': _OPTIONS}, separators=(',', ':'))}"


def checked(schema: Schema) -> Schema:
    """The schema, if it is within the limits and llguidance can compile it."""
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        inside = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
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
    """The first line of llguidance's message. The others quote the grammar."""
    line = str(error).strip().partition("\n")[0]
    return line.rpartition("failed to compile JSON schema: ")[2][:300]


def names_only(schema: Schema) -> Schema:
    """A schema that keeps only the names of the arguments, for a tool whose own schema cannot be followed."""
    named = schema.get("properties")
    names = [name for name in named if name.isidentifier()] if isinstance(named, dict) else []
    required = schema.get("required")
    needed = [name for name in names if isinstance(required, list) and name in required]
    return {"type": "object", "properties": {name: {} for name in names}, "required": needed}


def nested(schema: Schema) -> Schema:
    """The schema as a part of another. With an id of its own, its references still point into it."""
    # The oldest drafts do not know `$id`.
    return {"$id": "urn:atoll:arguments"} | {key: value for key, value in schema.items() if key != "$schema"}


def part(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own."""
    if '"$ref": "#"' in json.dumps(root):
        raise ValueError("this model writes each argument in its own tags, so none can refer to the whole schema")
    return checked(schema | {key: root[key] for key in _DEFINITIONS if key in root})


def keywords(schema: Schema) -> set[str]:
    """The keywords of a schema that limit its values."""
    return schema.keys() - _NOTES - {*_DEFINITIONS}


def arguments(schema: Schema) -> list[tuple[str, Any, bool]]:
    """Each argument's name, its schema and whether it is required, for a model that writes them one by one."""
    if keywords(schema) == {"type", "$ref"}:
        schema = _definition(schema["$ref"], schema) or schema
    if others := keywords(schema) - {"type", "properties", "required", "additionalProperties"}:
        raise ValueError(f"this model writes each argument in its own tags, where {min(others)!r} cannot be enforced")
    named, required = schema.get("properties", {}), schema.get("required", ())
    unnamed = {key: schema.get("additionalProperties", {}) for key in required if key not in named}
    return [(key, each, key in required) for key, each in (named | unnamed).items() if each is not False]


def choices(schema: Any, root: Schema) -> list[Schema]:
    """The schema as alternatives, each of one type. Each reference to a definition of the root is followed once."""
    found: list[Schema] = []
    waiting, followed = [schema], set()
    while waiting:
        each = waiting.pop()
        if not isinstance(each, dict):
            found += [{}] if each else []
        elif keywords(each) == {"anyOf"}:
            waiting += each["anyOf"]
        elif keywords(each) == {"$ref"} and (definition := _definition(each["$ref"], root)):
            waiting += [] if each["$ref"] in followed else [definition]
            followed.add(each["$ref"])
        elif isinstance(each.get("type"), list) and not each.keys() & {"enum", "const"}:
            found += [each | {"type": kind} for kind in each["type"]]
        else:
            found.append(each)
    return found


def _definition(reference: str, root: Schema) -> Schema | None:
    group, _, name = reference.removeprefix("#/").partition("/")
    definitions = root.get(group) if group in _DEFINITIONS else None
    found = definitions.get(name) if isinstance(definitions, dict) else None
    return found if isinstance(found, dict) else None


def string_patterns(schema: Schema) -> list[str]:
    """The Lark regexes that a string without quotes must all match."""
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
    for each in patterns:
        _compile(each)
    return patterns
