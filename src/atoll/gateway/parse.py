"""Read reasoning and tool calls out of sampled text, in the formats of all families at once."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from atoll.core.records import Tool

_STRING = r'"(?:[^"\\]|\\.)*+"'
# JSON strings are stepped over, since one may hold a closing tag.
_TAGGED = re.compile(
    rf"<(tool_call|function_call)>((?:\s*\{{(?:{_STRING}|[^\"<])*+)?.*?)(?:(</\1>)|(?=<\1>\s*\{{)|\Z)", re.S
)
_BARE = re.compile(r"""<function=|\{\s*["'](?:name|type)["']""")
_QWEN = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.S)
_QWEN_ARGUMENT = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.S)
_GLM = re.compile(r"([\w.-]+)\s*(<arg_key>.*)?", re.S)
_GLM_ARGUMENT = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.S)
# A string or a word, perhaps as a key; or else a string that never ends.
_SCALAR = re.compile(rf"""({_STRING}|'(?:[^'\\]|\\.)*+'|[\w.+-]++)(\s*+:)?|["'].*""", re.S)
_LITERAL = re.compile(r"""["'].*|-?\d+(\.\d+)?([eE][+-]?\d+)?|true|false|null|True|False|None""", re.S)
_ESCAPE = re.compile(r"""(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\'|["\\\x00-\x1f]""")
_CONTAINER = re.compile(r"\{(?:kv,?)*\}|\[(?:v,)*v?\]")
_PYTHON = {"True": True, "False": False, "None": None}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    error: str | None = None


def split_reasoning(text: str, opened: bool) -> tuple[str, str]:
    """The reasoning and the rest. `opened` says that the prompt ended inside `<think>`."""
    if not opened and not text.lstrip().startswith("<think>"):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), rest.lstrip()


def split_calls(text: str, tools: Sequence[Tool], *, cut: bool = False, bare: bool = False) -> tuple[str, list[Call]]:
    """The content and the calls. `cut`: a token limit ended the text. `bare`: a call may come with no tag (Llama)."""
    if bare:
        body = text.strip().removeprefix("<|python_tag|>").lstrip()
        words = ["parameters", "arguments", *(tool["function"]["name"] for tool in tools)]  # or it is a JSON answer
        if body != text.strip() or (_BARE.match(body) and any(word in body for word in words)):
            return "", [_call(body, tools, cut)]
    calls = [_call(match[2].strip(), tools, cut and not match[3]) for match in _TAGGED.finditer(text)]
    return (_TAGGED.sub("", text).strip() if calls else text), calls


def load_json(text: str | bytes) -> Any:
    """Strict JSON, nested at most 200 deep. Raises `ValueError`."""
    return from_json(text, allow_inf_nan=False, cache_strings=False)


def _call(body: str, tools: Sequence[Tool], cut: bool) -> Call:
    name: Any = ""
    arguments: Any
    try:
        if cut:
            raise ValueError("it was cut off by the token limit")
        if match := _QWEN.fullmatch(body):
            name, inner = match[1].strip(), match[2].strip()
            arguments = _object(inner) if inner.startswith("{") else _pairs(_QWEN_ARGUMENT, inner, name, tools)
        elif (match := _GLM.fullmatch(body)) and not _LITERAL.fullmatch(body):
            name = match[1]
            arguments = _pairs(_GLM_ARGUMENT, match[2] or "", name, tools)
        elif body.startswith("<function="):
            raise ValueError("</function> is missing")
        else:
            call = _object(re.sub(r"\A```(?:json)?|```\Z", "", body).strip())
            call = call["function"] if isinstance(call.get("function"), dict) else call
            name = call.get("name")
            if not isinstance(name, str) or not name:
                raise ValueError('it has no "name"')
            given = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
            arguments = _object(given.strip()) if isinstance(given, str) else given
            if not isinstance(arguments, dict):
                raise ValueError('"arguments" is not a JSON object')
        json.dumps(arguments, allow_nan=False)  # 1e999
    except ValueError as error:
        return Call(name if isinstance(name, str) and name else "unknown", {}, f"the tool call cannot be read: {error}")
    return Call(name, arguments)


def _object(text: str) -> dict[str, Any]:
    try:
        value = load_json(text)
    except ValueError as error:
        if not _clear(text):
            raise ValueError(f"it is not valid JSON ({error})") from None
        value = load_json(_repair(text))
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def _clear(text: str) -> bool:
    """Whether every key has one whole value, so that a repair mends punctuation and guesses nothing.

    The text is reduced to k for a key and v for a value, from the inside out. Only the outermost brace may be
    doubled, or missing after a whole object: anything less may have been cut off.
    """
    shape = _SCALAR.sub(lambda match: "k" if match[2] else "v" if _LITERAL.fullmatch(match[1] or "") else "?", text)
    shape = "".join(shape.split())
    for _ in range(32):
        shape = _CONTAINER.sub("v", shape)
    return shape in ("v", "v}") or (text.endswith("}") and _CONTAINER.fullmatch(shape + "}") is not None)


def _repair(text: str) -> str:
    """json-repair trims and unescapes what it takes for damage, so it gets a numbered stand-in for each value."""
    from json_repair import repair_json

    values: list[str] = []

    def hide(match: re.Match[str]) -> str:
        word, quote = match[1], match[1][0]

        def escape(found: re.Match[str]) -> str:  # a backslash that escapes nothing is a backslash
            return "'" if found[0] == "\\'" and quote == "'" else found[1] or json.dumps(found[0])[1:-1]

        if quote in "\"'":
            values.append(f'"{_ESCAPE.sub(escape, word[1:-1])}"')
        else:
            values.append(json.dumps(word) if match[2] else json.dumps(_PYTHON[word]) if word in _PYTHON else word)
        return f'"s{len(values) - 1}"{match[2] or ""}'

    repaired = str(repair_json(_SCALAR.sub(hide, text)))
    repaired, count = re.subn(r'"s(\d+)"', lambda match: values[int(match[1])], repaired)
    if count != len(values):
        raise ValueError("it is not valid JSON")
    return repaired


def _pairs(pattern: re.Pattern[str], text: str, name: str, tools: Sequence[Tool]) -> dict[str, Any]:
    """Arguments written as tags. They carry no types, so the tool's schema says which are strings."""
    tool: Tool = next((tool["function"] for tool in tools if tool["function"]["name"] == name), {})
    schemas = (tool.get("parameters") or {}).get("properties")
    arguments, position = {}, 0
    while position < len(text):
        if not (match := pattern.match(text, position)) or re.search("^<parameter=|<arg_key>", match[2], re.M):
            raise ValueError("an argument's tags are missing or not closed")
        key, position = match[1].strip(), match.end()
        arguments[key] = typed(match[2], schemas.get(key) if isinstance(schemas, dict) else None)
    return arguments


def typed(text: str, schema: Any) -> Any:
    """The value of an argument that was written between tags."""
    schema = schema if isinstance(schema, dict) else {}
    choices = [schema, *schema["anyOf"]] if isinstance(schema.get("anyOf"), list) else [schema]
    types = str([choice.get("type") for choice in choices if isinstance(choice, dict)])
    if "string" in types and not ("null" in types and text in ("null", "None")):
        return text
    try:
        return _PYTHON[text.strip()] if text.strip() in _PYTHON else load_json(text)
    except ValueError:
        return text
