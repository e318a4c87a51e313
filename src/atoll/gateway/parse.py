"""Read reasoning and tool calls out of sampled text. The formats of all model families are accepted at once:

JSON   <tool_call>{"name": "bash", "arguments": {"command": "ls"}}</tool_call>
Qwen   <tool_call><function=bash><parameter=command>ls</parameter></function></tool_call>
GLM    <tool_call>bash<arg_key>command</arg_key><arg_value>ls</arg_value></tool_call>
Llama  {"name": "bash", "parameters": {"command": "ls"}}, which is a *bare* call, since it has no tag
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from atoll.core.records import Tool

_STRING = r'"(?:[^"\\]|\\.)*+"'
# The groups are the tag's name, the body, and the closing tag if there is one. JSON strings in the body are skipped
# whole, since one may hold a closing tag.
_TAGGED_CALL = re.compile(
    rf"<(tool_call|function_call)>((?:\s*\{{(?:{_STRING}|[^\"<])*+)?.*?)(?:(</\1>)|(?=<\1>\s*\{{)|\Z)", re.S
)
_BARE_CALL_START = re.compile(r"""<function=|\{\s*["'](?:name|type)["']""")
_QWEN_CALL = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.S)
_QWEN_ARGUMENT = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.S)
_GLM_CALL = re.compile(r"([\w.-]+)\s*(<arg_key>.*)?", re.S)
_GLM_ARGUMENT = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.S)
# This matches a string or a word, with its colon if it is a key. It also matches a string that never ends.
_SCALAR = re.compile(rf"""({_STRING}|'(?:[^'\\]|\\.)*+'|[\w.+-]++)(\s*+:)?|["'].*""", re.S)
_LITERAL = re.compile(r"""["'].*|-?\d+(\.\d+)?([eE][+-]?\d+)?|true|false|null|True|False|None""", re.S)
_ESCAPE = re.compile(r"""(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\'|["\\\x00-\x1f]""")
_CONTAINER = re.compile(r"\{(?:kv,?)*\}|\[(?:v,)*v?\]")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    error: str | None = None  # why the call cannot be read


def split_reasoning(text: str, opened: bool) -> tuple[str, str]:
    """Return the reasoning and the rest of the text. `opened` says that the prompt ended inside `<think>`."""
    if not opened and not text.lstrip().startswith("<think>"):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), rest.lstrip()


def split_calls(text: str, tools: Sequence[Tool], *, cut: bool = False, bare: bool = False) -> tuple[str, list[Call]]:
    """Return the content and the tool calls of a reply.

    `cut` says that a token limit ended the text, and `bare` that this model may write a call with no tag.
    """
    if bare:
        body = text.strip().removeprefix("<|python_tag|>").lstrip()
        has_python_tag = body != text.strip()
        # JSON that has none of these words is an answer, and not a call.
        call_words = ["parameters", "arguments", *(tool["function"]["name"] for tool in tools)]
        if has_python_tag or (_BARE_CALL_START.match(body) and any(word in body for word in call_words)):
            return "", [_parse_call(body, tools, cut)]
    calls = [_parse_call(match[2].strip(), tools, cut and not match[3]) for match in _TAGGED_CALL.finditer(text)]
    content = _TAGGED_CALL.sub("", text).strip() if calls else text
    return content, calls


def load_json(text: str | bytes) -> Any:
    """Parse strict JSON that is nested at most 200 deep. Raises `ValueError`."""
    return from_json(text, allow_inf_nan=False, cache_strings=False)


def _parse_call(body: str, tools: Sequence[Tool], cut: bool) -> Call:
    """Parse the text inside a call's tags. A call that cannot be read keeps its name, if that much was readable."""
    name = ""
    try:
        if cut:
            raise ValueError("it was cut off by the token limit")
        qwen = _QWEN_CALL.fullmatch(body)
        glm = _GLM_CALL.fullmatch(body)
        if qwen:
            name = qwen[1].strip()
            inner = qwen[2].strip()
            if inner.startswith("{"):
                arguments = _parse_object(inner)
            else:
                arguments = _tagged_arguments(_QWEN_ARGUMENT, inner, name, tools)
        elif glm and not _LITERAL.fullmatch(body):
            name = glm[1]
            arguments = _tagged_arguments(_GLM_ARGUMENT, glm[2] or "", name, tools)
        elif body.startswith("<function="):
            raise ValueError("</function> is missing")
        else:
            call = _json_call(body)
            name = call["name"]
            arguments = _json_arguments(call)
        json.dumps(arguments, allow_nan=False)  # this refuses a number such as 1e999, which was read as infinity
    except ValueError as error:
        return Call(name or "unknown", {}, f"the tool call cannot be read: {error}")
    return Call(name, arguments)


def _json_call(body: str) -> dict[str, Any]:
    """Parse a call that is written as JSON. It may be in a code fence, or under the key "function"."""
    call = _parse_object(re.sub(r"\A```(?:json)?|```\Z", "", body).strip())
    if isinstance(call.get("function"), dict):
        call = call["function"]
    if not isinstance(call.get("name"), str) or not call["name"]:
        raise ValueError('it has no "name"')
    return call


def _json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    if call.keys() == {"name"}:
        return {}
    arguments = call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):
        return _parse_object(arguments.strip())
    if not isinstance(arguments, dict):
        raise ValueError('"arguments" is not a JSON object')
    return arguments


def _parse_object(text: str) -> dict[str, Any]:
    try:
        value = load_json(text)
    except ValueError as error:
        if not _is_safe_to_repair(text):
            raise ValueError(f"it is not valid JSON ({error})") from None
        value = load_json(_repair(text))
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def _is_safe_to_repair(text: str) -> bool:
    """Return whether every key has one whole value, so that a repair only fixes punctuation and guesses nothing.

    The text is reduced from the inside out, to k for a key and v for a value: {"a": [1, 2]} becomes {k[v,v]}, then
    {kv}, then v. Only the outermost brace may be doubled, or missing after a whole object. Anything less may have been
    cut off.
    """

    def letter(scalar: re.Match[str]) -> str:
        if scalar[2]:
            return "k"
        return "v" if _LITERAL.fullmatch(scalar[1] or "") else "?"

    shape = "".join(_SCALAR.sub(letter, text).split())
    for _ in range(32):
        shape = _CONTAINER.sub("v", shape)
    return shape in ("v", "v}") or (text.endswith("}") and _CONTAINER.fullmatch(shape + "}") is not None)


def _repair(text: str) -> str:
    """Fix the punctuation with json-repair.

    It trims and unescapes whatever it takes for damage, so it sees only a numbered placeholder for each key and value.
    """
    from json_repair import repair_json

    values: list[str] = []

    def to_placeholder(scalar: re.Match[str]) -> str:
        word, colon = scalar[1], scalar[2] or ""
        values.append(_scalar_to_json(word, is_key=bool(colon)))
        return f'"s{len(values) - 1}"{colon}'

    repaired = str(repair_json(_SCALAR.sub(to_placeholder, text)))
    repaired, count = re.subn(r'"s(\d+)"', lambda match: values[int(match[1])], repaired)
    if count != len(values):
        raise ValueError("it is not valid JSON")
    return repaired


def _scalar_to_json(word: str, is_key: bool) -> str:
    """Rewrite a string in either kind of quotes, an unquoted key or a Python constant as JSON."""
    quote = word[0]

    def escape(match: re.Match[str]) -> str:
        if match[0] == "\\'" and quote == "'":
            return "'"
        # A valid escape is kept. A backslash that escapes nothing stands for itself.
        return match[1] or json.dumps(match[0])[1:-1]

    if quote in "\"'":
        return f'"{_ESCAPE.sub(escape, word[1:-1])}"'
    if is_key:
        return json.dumps(word)
    return json.dumps(_PYTHON_CONSTANTS[word]) if word in _PYTHON_CONSTANTS else word


def _tagged_arguments(pattern: re.Pattern[str], text: str, name: str, tools: Sequence[Tool]) -> dict[str, Any]:
    """Parse arguments that each have their own tags. Tags give no types, so the tool's schema says what is a string."""
    function: Tool = next((tool["function"] for tool in tools if tool["function"]["name"] == name), {})
    schemas = (function.get("parameters") or {}).get("properties")
    arguments = {}
    position = 0
    while position < len(text):
        match = pattern.match(text, position)
        if not match or re.search("^<parameter=|<arg_key>", match[2], re.M):
            raise ValueError("an argument's tags are missing or not closed")
        key = match[1].strip()
        arguments[key] = argument_value(match[2], schemas.get(key) if isinstance(schemas, dict) else None)
        position = match.end()
    return arguments


def argument_value(text: str, schema: Any) -> Any:
    """Convert the text between an argument's tags to a value: a string if the schema allows one, and otherwise JSON."""
    schema = schema if isinstance(schema, dict) else {}
    choices = [schema, *schema["anyOf"]] if isinstance(schema.get("anyOf"), list) else [schema]
    types = str([choice.get("type") for choice in choices if isinstance(choice, dict)])
    if "string" in types and not ("null" in types and text in ("null", "None")):
        return text
    try:
        return _PYTHON_CONSTANTS[text.strip()] if text.strip() in _PYTHON_CONSTANTS else load_json(text)
    except ValueError:
        return text
