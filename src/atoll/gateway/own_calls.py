"""Read tool calls that are written in a model's own `CallFormat`."""

import json
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from atoll.core.records import Tool
from atoll.gateway.formats import CallFormat
from atoll.gateway.parse import (
    CUT_OFF,
    QUOTED,
    Call,
    argument_value,
    load_json,
    parameters_of,
    parse_object,
    scalar_to_json,
    unreadable,
)

_NAME_CHARACTER = r"""[^\s<>\[\](){}",]"""
_GEMMA_QUOTE = '<|"|>'
# This matches a string or a word, with its `:` or `=` if it is a key, or else one character.
_TOKEN = re.compile(rf"""\s*+(?:(<\|"\|>.*?<\|"\|>|{QUOTED}|[\w.+$@/-]++)(\s*+[:=])?|(.))""", re.S)


def split_own_calls(text: str, syntax: CallFormat, tools: Sequence[Tool], cut: bool) -> tuple[str, list[Call]]:
    """Return the content and the calls of a reply. `cut` says that a token limit ended the text."""
    first, following, closing = _patterns(syntax)
    content = ""
    calls: list[Call] = []
    position = 0
    name = ""
    try:
        while head := first.search(text, position):
            content += text[position : head.start()]
            while head:
                name = head["name"]
                arguments, position = _read_call(text, head.end(), syntax, parameters_of(name, tools))
                calls.append(Call(name, arguments, end=position))
                head = following.match(text, position)
            position = _skip(closing, text, position, syntax.closing)
        name = ""
        content += text[position:]
        if syntax.marker in content:
            content = content.partition(syntax.marker)[0]
            raise ValueError(f"it does not start as {(syntax.opening + syntax.head).strip()} does")
    except ValueError as error:
        calls.append(unreadable(name, CUT_OFF if cut else error))
    return (content.strip() if calls else text), calls


def _read_call(text: str, start: int, syntax: CallFormat, parameters: Any) -> tuple[dict[str, Any], int]:
    """Return the arguments that begin at `start`, and where the call ends."""
    if syntax.arguments == "tags":
        arguments, end = _read_tags(text, start, syntax, parameters)
    elif syntax.arguments == "literals":
        arguments, end = _read_literals(text, start)
    else:
        arguments, end = _read_json(text, start, syntax)
    json.dumps(arguments, allow_nan=False)  # this refuses a number such as 1e999, which was read as infinity
    if syntax.tail:
        end = _skip(re.compile(rf"\s*+{_pattern(syntax.tail)}"), text, end, syntax.tail)
    return arguments, end


def _read_json(text: str, start: int, syntax: CallFormat) -> tuple[dict[str, Any], int]:
    # The object reaches to the first tail or next call that is not inside a string.
    ending = _pattern(syntax.tail or syntax.marker)
    body = re.compile(rf'(?:"(?:[^"\\]|\\.)*+"|(?!{ending})[^"])*+', re.S).match(text, start)
    assert body
    written = body[0].strip()
    try:
        _, length = json.JSONDecoder().raw_decode(written)
    except (ValueError, RecursionError):
        return parse_object(written), body.end()
    return parse_object(written[:length]), text.index(written, start) + length


def _read_literals(text: str, start: int) -> tuple[dict[str, Any], int]:
    """Read `key=value` or `key:value` pairs up to the bracket that closes them, by rewriting them as JSON."""
    pieces = []
    depth = 0
    position = start
    while token := _TOKEN.match(text, position):
        word, is_key, character = token[1], bool(token[2]), token[3]
        if word:
            if word.startswith(_GEMMA_QUOTE):
                pieces.append(json.dumps(word[len(_GEMMA_QUOTE) : -len(_GEMMA_QUOTE)]))
            else:
                pieces.append(scalar_to_json(word, is_key))
            pieces.append(":" if is_key else " ")
        elif character in ")}" and depth == 0:
            return load_json("{" + "".join(pieces).removesuffix(",") + "}"), token.start(3)
        elif character in "[]{},":
            depth += (character in "[{") - (character in "]}")
            pieces.append(character)
        else:
            break
        position = token.end()
    raise ValueError("an argument is not a literal, or is not closed")


def _read_tags(text: str, start: int, syntax: CallFormat, parameters: Any) -> tuple[dict[str, Any], int]:
    assert syntax.around_string
    string_tag = re.compile(rf"\s*+{_pattern(syntax.around_string[0])}")
    json_tag = re.compile(rf"\s*+{_pattern(syntax.around_json[0])}")
    closing = syntax.around_json[1]
    arguments = {}
    position = start
    while tag := string_tag.match(text, position) or json_tag.match(text, position):
        end = text.find(closing, tag.end())
        value = text[tag.end() : end]
        if end < 0 or syntax.around_json[0].partition("KEY")[0] in value:
            raise ValueError("an argument's tags are missing or not closed")
        if syntax.around_string == syntax.around_json:  # the tags give no type
            arguments[tag["key"]] = argument_value(value, tag["key"], parameters)
        else:
            arguments[tag["key"]] = value if tag.re is string_tag else load_json(value)
        position = end + len(closing)
    return arguments, position


def _skip(pattern: re.Pattern[str], text: str, position: int, expected: str) -> int:
    match = pattern.match(text, position)
    if not match:
        raise ValueError(f"{expected.strip()} is missing")
    return match.end()


@cache
def _patterns(syntax: CallFormat) -> tuple[re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
    """Return the regexes for the start of the first call, the start of a later one, and what follows the last."""
    head = syntax.head_pattern or _pattern(syntax.head)
    if syntax.head.startswith("NAME"):  # a search would otherwise try a long word from each of its letters
        head = f"(?<!{_NAME_CHARACTER}){head}"
    first = rf"{_pattern(syntax.opening)}\s*+{head}" if syntax.opening else head
    following = rf"\s*+{_pattern(syntax.separator)}\s*+{head}"
    # A reply that may make only one call is ended right after it.
    closing = rf"\s*+(?:{_pattern(syntax.closing)}|\Z)"
    return re.compile(first), re.compile(following), re.compile(closing)


@cache
def _pattern(text: str) -> str:
    """Return the regex for one of a format's texts. It takes any white space where the text has some inside."""
    pattern = r"\s*+".join(map(re.escape, text.split()))
    pattern = pattern.replace("NAME", f"(?P<name>{_NAME_CHARACTER}++)", 1).replace("NAME", "(?P=name)")
    return pattern.replace("KEY", '(?P<key>[^"]*+)')
