"""Read reasoning and tool calls out of sampled text. These formats of call are accepted from every model:

JSON   <tool_call>{"name": "bash", "arguments": {"command": "ls"}}</tool_call>
Qwen   <tool_call><function=bash><parameter=command>ls</parameter></function></tool_call>
GLM    <tool_call>bash<arg_key>command</arg_key><arg_value>ls</arg_value></tool_call>
Llama  {"name": "bash", "parameters": {"command": "ls"}}, which is a *bare* call, since it has no tag

The formats that only one family uses are read by `own_calls.py`.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from atoll.core.records import Tool
from atoll.gateway.argument_types import is_string
from atoll.gateway.formats import THINK, ReasoningFormat

CUT_OFF = "it was cut off by the token limit"
_STRING = r'"(?:[^"\\]|\\.)*+"'
QUOTED = rf"""{_STRING}|'(?:[^'\\]|\\.)*+'"""
# These match the start of a call's body, up to its last whole value. Values are skipped, since one may hold a tag.
_JSON_VALUES = rf"""\{{(?:{_STRING}|[^"<])*+"""
_QWEN_VALUES = r"<function=[^<>\n]*+>(?:\s*+<parameter=(?:(?!</parameter>|[\n>]<parameter=).)*+</parameter>)*+"
_GLM_VALUES = r"[\w.-]++(?:\s*+<arg_key>(?:(?!</arg_value>|<arg_key>).)*+</arg_value>)++"
# The groups are the tag's name, the body, and the closing tag if there is one.
_TAGGED_CALL = re.compile(
    rf"<(tool_call|function_call)>((?:\s*+(?:{_JSON_VALUES}|{_QWEN_VALUES}|{_GLM_VALUES}))?.*?)"
    r"(?:(</\1>)|(?=<\1>\s*\{)|\Z)",
    re.S,
)
_BARE_CALL_START = re.compile(r"""<function=|\{\s*["'](?:name|type)["']""")
_QWEN_CALL = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.S)
_QWEN_ARGUMENT = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.S)
_GLM_CALL = re.compile(r"([\w.-]+)\s*(<arg_key>.*)?", re.S)
_GLM_ARGUMENT = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.S)
# This matches a string or a word, with its colon if it is a key. It also matches a string that never ends.
_SCALAR = re.compile(rf"""({QUOTED}|[\w.+-]++)(\s*+:)?|["'].*""", re.S)
_LITERAL = re.compile(r"""["'].*|-?\d+(\.\d+)?([eE][+-]?\d+)?|true|false|null|True|False|None""", re.S)
_ESCAPE = re.compile(r"""(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\'|["\\\x00-\x1f]""")
_CONTAINER = re.compile(r"\{(?:kv,?)*\}|\[(?:v,)*v?\]")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    error: str | None = None  # why the call cannot be read
    end: int = field(default=0, compare=False)  # where it ends in the text that it was read from


def split_reasoning(text: str, opened: bool, marks: ReasoningFormat = THINK) -> tuple[str, str]:
    """Return the reasoning and the rest of the text. `opened` says that the prompt ended inside the reasoning."""
    opening = marks.opening.strip()
    if marks.has_channels:  # any of the reply's messages may be reasoning
        messages = [message.lstrip() for message in text.split(marks.closing)]
        thoughts = [message.removeprefix(opening).strip() for message in messages if message.startswith(opening)]
        others = [message for message in messages if not message.startswith(opening)]
        return "\n".join(thoughts), marks.closing.join(others)
    if not opened and not text.lstrip().startswith(opening):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix(opening).partition(marks.closing)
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
            return "", [_parse_call(body, tools, cut, len(text))]
    matches = _TAGGED_CALL.finditer(text)
    calls = [_parse_call(match[2].strip(), tools, cut and not match[3], match.end()) for match in matches]
    content = _TAGGED_CALL.sub("", text).strip() if calls else text
    return content, calls


def load_json(text: str | bytes) -> Any:
    """Parse strict JSON that is nested at most 200 deep. Raises `ValueError`."""
    return from_json(text, allow_inf_nan=False, cache_strings=False)


def unreadable(name: str, cause: object, end: int = 0) -> Call:
    return Call(name or "unknown", {}, f"the tool call cannot be read: {cause}", end)


def parameters_of(name: str, tools: Sequence[Tool]) -> Any:
    """Return the schema of a tool's arguments, or None if there is no such tool."""
    return next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)


def _parse_call(body: str, tools: Sequence[Tool], cut: bool, end: int) -> Call:
    """Parse the text inside a call's tags. A call that cannot be read keeps its name, if that much was readable."""
    name = ""
    try:
        if cut:
            raise ValueError(CUT_OFF)
        qwen = _QWEN_CALL.fullmatch(body)
        glm = _GLM_CALL.fullmatch(body)
        if qwen:
            name = qwen[1].strip()
            inner = qwen[2].strip()
            if inner.startswith("{"):
                arguments = parse_object(inner)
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
        return unreadable(name, error, end)
    return Call(name, arguments, end=end)


def _json_call(body: str) -> dict[str, Any]:
    """Parse a call that is written as JSON. It may be in a code fence, or under the key "function"."""
    call = parse_object(re.sub(r"\A```(?:json)?|```\Z", "", body).strip())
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
        return parse_object(arguments.strip())
    if not isinstance(arguments, dict):
        raise ValueError('"arguments" is not a JSON object')
    return arguments


def parse_object(text: str) -> dict[str, Any]:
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
        values.append(scalar_to_json(word, is_key=bool(colon)))
        return f'"s{len(values) - 1}"{colon}'

    repaired = str(repair_json(_SCALAR.sub(to_placeholder, text)))
    repaired, count = re.subn(r'"s(\d+)"', lambda match: values[int(match[1])], repaired)
    if count != len(values):
        raise ValueError("it is not valid JSON")
    return repaired


def scalar_to_json(word: str, is_key: bool) -> str:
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
    parameters = parameters_of(name, tools)
    arguments = {}
    position = 0
    while position < len(text):
        match = pattern.match(text, position)
        if not match or re.search("^<parameter=|<arg_key>", match[2], re.M):
            raise ValueError("an argument's tags are missing or not closed")
        key = match[1].strip()
        arguments[key] = argument_value(match[2], key, parameters)
        position = match.end()
    return arguments


def argument_value(text: str, key: str, parameters: Any) -> Any:
    """Convert the text between the tags of the argument `key` to a value. `parameters` is the tool's whole schema."""
    try:
        parsed = _PYTHON_CONSTANTS[text.strip()] if text.strip() in _PYTHON_CONSTANTS else load_json(text)
    except ValueError:
        return text
    return text if is_string(text, parsed, key, parameters) else parsed
