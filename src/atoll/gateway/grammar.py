"""Write the grammar of a reply: what a request demands, in the form in which the model's template writes it.

A required call, under a template that reasons, becomes:

    start: (GAP? <think> THOUGHT </think> GAP?)? call (GAP? call)* <|im_end|>
    call: <tool_call> "\\n" %json {"name": "bash", "arguments": {...}} "\\n" </tool_call>

llguidance splits text into terminals greedily and never goes back. So a terminal of free text never holds a tag, and a
tag that is not one token is joined to the terminal before it.
"""

import json
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from atoll.core.records import Tool
from atoll.core.sampling import Reasoning
from atoll.core.vocabulary import CACHED_GRAMMARS, vocabulary_of
from atoll.gateway import schemas
from atoll.gateway.parse import typed
from atoll.gateway.render import Renderer
from atoll.gateway.reply_format import ReplyFormat
from atoll.gateway.schemas import Schema
from atoll.gateway.template import BadRequest

MAX_CHARACTERS = 300_000  # of all the schemas of a request, as compact JSON
ANY = "/(?s:.*)/"
TERMINALS = {
    "GAP": r"/[ \n]{1,2}/",
    "THOUGHT": rf"{ANY} & ~/(?s:.*)<\/think>(?s:.*)/",
    "TEXT": rf"{ANY} & ~/(?s:.*)<(tool|function)_call>(?s:.*)/",
    # Where a call needs no tag, text must not start as one does.
    "PROSE": r"TEXT & ~/\s*(\{|<function=|<\|python_tag\|>)(?s:.*)/",
    "VALUE": rf"{ANY} & ~/(?s:.*)<\/?(parameter[=>]|arg_key>|arg_value>|tool_call>|function_call>)(?s:.*)/",
}
# A step's first requests come at once, and each would load the tokenizer and compile the same grammar.
_WRITING = threading.Lock()


def grammar_for(renderer: Renderer, tools: Sequence[Tool], demand: ReplyFormat, reasoning: Reasoning) -> str:
    """The grammar of a reply that meets `demand`. Raises `BadRequest`."""
    functions = [tool["function"] for tool in tools]
    offered = {each["name"]: each.get("parameters") or {} for each in functions}
    parameters = {name: each for name, each in offered.items() if demand.allowed is None or name in demand.allowed}
    if demand.must_call and not parameters:
        raise BadRequest("a tool call is required, but the request offers no tool that may be called")
    request = json.dumps([parameters, vars(demand)], separators=(",", ":"))
    if len(request) > MAX_CHARACTERS:
        raise BadRequest(f"the reply cannot be constrained: its schemas have over {MAX_CHARACTERS:,} characters in all")
    with _WRITING:
        return _grammar(renderer, request, reasoning)


@lru_cache(CACHED_GRAMMARS)
def _grammar(renderer: Renderer, request: str, reasoning: Reasoning) -> str:
    parameters, demand = json.loads(request)
    try:
        grammar = _Writer(renderer).write(parameters, ReplyFormat(**demand), reasoning)
        vocabulary_of(renderer.folder).matcher(grammar)
    except BadRequest:
        raise
    except ValueError as error:
        raise BadRequest(f"the reply cannot be constrained: {schemas.cause(error)}") from None
    return grammar


class _Writer:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._tags = renderer, vocabulary_of(renderer.folder).tags
        self._terminals = dict(TERMINALS)
        self._bare = renderer.template.bare_calls
        self._example = example = _example_call(renderer)
        tag = "function_call" if "<function_call>" in example else "tool_call"
        self._open, self._close = f"<{tag}>", f"</{tag}>"
        self._newline = "\n" if f"\n{self._close}" in example else ""

    def write(self, parameters: dict[str, Schema], demand: ReplyFormat, reasoning: Reasoning) -> str:
        """`parameters` has the schema of each tool that may be called."""
        rules = {}
        replies = []
        if parameters:
            bodies = (self._tool(name, schema, name in demand.strict) for name, schema in parameters.items())
            rules["call"] = _either(bodies)
            replies.append(self._calls(demand))
        if not demand.must_call and demand.schema is not None:
            try:
                replies.append(schemas.rule(schemas.checked(demand.schema)))
            except ValueError as error:
                raise BadRequest(f"the schema of the reply cannot be used: {error}") from None
        elif not demand.must_call:
            replies.append("PROSE" if self._bare else "TEXT")
        rules["reply"] = _either(replies)

        thought = self._then("THOUGHT", "</think>")
        if demand.must_call or demand.schema is not None:
            thought += " GAP?"
        starts = {"open": thought, "optional": f"(GAP? {self._text('<think>')} {thought})?", "none": ""}
        end = _either(f"<[{id}]>" for id in self._renderer.stop_ids)
        definitions = {"start": f"{starts[reasoning]} reply {end}"} | rules | self._terminals
        return "%llguidance {}\n" + "".join(f"{name}: {body}\n" for name, body in definitions.items())

    def _calls(self, demand: ReplyFormat) -> str:
        """The rule for a reply that calls tools. Words may come first only if the reply could be words alone."""
        if self._bare:
            return f"{self._text('<|python_tag|>')}? call" if "<|python_tag|>" in self._tags else "call"
        opening = self._text(self._open)
        if demand.must_call or demand.schema is not None:
            first = f"GAP? {opening} call" if f"\n{self._open}" in self._example else f"{opening} call"
        else:
            first = f"{self._then('TEXT', self._open)} call"
        return f"{first} (GAP? {opening} call)*" if demand.parallel else first

    def _tool(self, name: str, schema: Schema, strict: bool) -> str:
        """The rule for a call after its opening tag. Only a strict tool is refused for its schema."""
        try:
            return self._call(name, schemas.checked({**schema, "type": "object"}))
        except ValueError as error:
            if strict:
                raise BadRequest(f"the schema of the strict tool {name!r} cannot be used: {error}") from None
            return self._call(name, schemas.names_only(schema))

    def _call(self, name: str, schema: Schema) -> str:
        newline = self._newline
        if "<parameter=" in self._example:
            arguments = self._arguments(schema, "\n<parameter={}>\n", "\n</parameter>")
            head, tail = self._text(f"\n<function={name}>"), self._text(f"\n</function>\n{self._close}")
            return f"{head} {arguments} {tail}"
        if "<arg_key>" in self._example:
            arguments = self._arguments(schema, f"{newline}<arg_key>{{}}</arg_key>{newline}<arg_value>", "</arg_value>")
            return f"{self._text(name)} {arguments} {self._text(newline + self._close)}"
        key = "parameters" if '"parameters"' in self._example else "arguments"
        fields = {"name": {"const": name}, key: schemas.nested(schema)}
        call = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
        if self._bare:
            return schemas.rule(call)
        return f"{self._text(newline)} {schemas.rule(call)} {self._text(newline + self._close)}"

    def _arguments(self, schema: Schema, before: str, after: str) -> str:
        """The rule for arguments that each have their own tags. `before` has a place for the argument's name."""
        parts = []
        for key, each, required in schemas.arguments(schema):
            if not re.fullmatch(r"[^<>\s]([^<>\n]*[^<>\s])?", key):
                raise ValueError(f"this model writes an argument's name in a tag, which cannot hold {key!r}")
            # The parser reads a value by what the schema itself says of it, and follows no reference.
            read = partial(typed, schema=schema.get("properties", {}).get(key))
            value = self._value(schemas.choices(each, schema), schema, read, after)
            argument = f"{self._text(before.format(key))} {value}"
            parts.append(argument if required else f"({argument})?")
        return " ".join(parts)

    def _value(self, choices: list[Schema], root: Schema, read: Callable[[str], Any], after: str) -> str:
        """The rule for a value between tags. A string stands there without quotes, and all else as JSON."""
        is_text = read("0") == "0"  # then the parser takes anything but a null for a string
        rules = []
        for choice in choices:
            if "enum" in choice or "const" in choice:
                values = choice["enum"] if "enum" in choice else [choice["const"]]
                for value in values:
                    spellings = [value, json.dumps(value)] if isinstance(value, str) else [json.dumps(value)]
                    readable = [text for text in spellings if read(text) == value]
                    rules += [self._text(text + after) for text in readable[:1]]
            elif choice.get("type") == "null" and read("null") is None:
                rules.append(self._text("null" + after))
            elif not schemas.keywords(choice) or (is_text and choice.get("type") == "string"):
                rules.append(self._then(" & ".join(["VALUE", *schemas.string_patterns(choice)]), after))
            elif not is_text:
                rules.append(f"{schemas.rule(schemas.part(choice, root))} {self._text(after)}")
        if not rules:
            raise ValueError("it has an argument with no value that this model's tags can hold")
        return _either(rules)

    def _pieces(self, text: str) -> list[str]:
        """Plain texts, which may be empty, with a tag that is one token between each two."""
        tags = [tag for tag in re.findall(r"<[^<>]+>", text) if tag in self._tags]
        return re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]

    def _text(self, text: str) -> str:
        """The rule for exactly this text."""
        pieces = filter(None, self._pieces(text))
        return " ".join(f"<[{self._tags[piece]}]>" if piece in self._tags else _quoted(piece) for piece in pieces)

    def _then(self, free: str, text: str) -> str:
        """The rule for free text, given as a terminal, and then exactly `text`."""
        plain = self._pieces(text)[0]
        name = f"FREE{len(self._terminals)}"
        self._terminals[name] = f"({free}) {_quoted(plain)}" if plain else free
        return f"{name} {self._text(text.removeprefix(plain))}"


@lru_cache(4)
def _example_call(renderer: Renderer) -> str:
    """What the template writes for a reply that makes one call."""
    call = {"id": "call_0", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    text = renderer.template.render([{"role": "user", "content": "probe-user"}, reply], prompt=False)
    return text.rpartition("probe-user")[2]


def _either(rules: Iterable[str]) -> str:
    return f"({' | '.join(rules)})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
