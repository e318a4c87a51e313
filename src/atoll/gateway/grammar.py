"""Write the grammar that constrains a reply to a request's `ReplyFormat`, in the model's own tool-call syntax.

For example, a required call under a template with reasoning becomes:

    start: (GAP? <think> THOUGHT </think> GAP?)? call (GAP? call)* <|im_end|>
    call: <tool_call> "\\n" %json {"name": "bash", "arguments": {...}} "\\n" </tool_call>

llguidance splits text into terminals greedily and never goes back. So a terminal of free text never holds a tag, and a
tag that is not one token is joined to the terminal before it.
"""

import json
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from atoll.core.records import Tool
from atoll.core.sampling import Reasoning
from atoll.core.vocabulary import CACHED_GRAMMARS, vocabulary_of
from atoll.gateway import schemas
from atoll.gateway.formats import THINK, CallFormat
from atoll.gateway.parse import argument_value
from atoll.gateway.render import Renderer
from atoll.gateway.reply_format import ReplyFormat
from atoll.gateway.schemas import Schema
from atoll.gateway.template import BadRequest

MAX_CHARACTERS = 300_000  # the length of all the schemas of a request, as compact JSON
ANY = "/(?s:.*)/"
TERMINALS = {
    "GAP": r"/[ \n]{1,2}/",
    "THOUGHT": rf"{ANY} & ~/(?s:.*)<\/think>(?s:.*)/",
    "TEXT": rf"{ANY} & ~/(?s:.*)<(tool|function)_call>(?s:.*)/",
    # Where a call needs no tag, text must not start as one does.
    "PROSE": r"TEXT & ~/\s*(\{|<function=|<\|python_tag\|>)(?s:.*)/",
    "VALUE": rf"{ANY} & ~/(?s:.*)<\/?(parameter[=>]|arg_key>|arg_value>)(?s:.*)/",
}
_TAG = re.compile(r"<(?!/?｜DSML)[^<>]+>|\[[^\[\]<>]+\]|｜DSML｜")  # noqa: RUF001
# A step's first requests come at once, and each would load the tokenizer and compile the same grammar.
_COMPILE_LOCK = threading.Lock()


def grammar_for(renderer: Renderer, tools: Sequence[Tool], reply_format: ReplyFormat, reasoning: Reasoning) -> str:
    """Return the grammar of a reply that fits `reply_format`. Raises `BadRequest`."""
    functions = [tool["function"] for tool in tools]
    offered = {function["name"]: function.get("parameters") or {} for function in functions}
    allowed = reply_format.allowed
    parameters = {name: schema for name, schema in offered.items() if allowed is None or name in allowed}
    if reply_format.must_call and not parameters:
        raise BadRequest("a tool call is required, but the request offers no tool that may be called")
    request = json.dumps([parameters, vars(reply_format)], separators=(",", ":"))
    if len(request) > MAX_CHARACTERS:
        raise BadRequest(f"the reply cannot be constrained: its schemas have over {MAX_CHARACTERS:,} characters in all")
    with _COMPILE_LOCK:
        return _grammar(renderer, request, reasoning)


@lru_cache(CACHED_GRAMMARS)
def _grammar(renderer: Renderer, request: str, reasoning: Reasoning) -> str:
    """The request comes as JSON, so that it can be the cache's key."""
    parameters, format_fields = json.loads(request)
    try:
        grammar = _GrammarWriter(renderer).write(parameters, ReplyFormat(**format_fields), reasoning)
        vocabulary_of(renderer.folder).matcher(grammar)
    except BadRequest:
        raise
    except ValueError as error:
        raise BadRequest(f"the reply cannot be constrained: {schemas.cause(error)}") from None
    return grammar


class _GrammarWriter:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._tag_ids = vocabulary_of(renderer.folder).tags  # the tags that are a single token
        self._terminals = dict(TERMINALS)
        self._rules: dict[str, str] = {}
        self._marks = renderer.template.reasoning_format or THINK
        self._syntax = renderer.template.call_format
        if self._marks != THINK:
            self._terminals["THOUGHT"] = _without(self._marks.closing)
        if self._syntax:
            self._terminals["TEXT"] += f" & {_without(self._syntax.marker)}"
            self._terminals["VALUE"] = " & ".join(map(_without, _not_in_strings(self._syntax)))
        self._bare = renderer.template.bare_calls
        self._example = _example_call(renderer)  # it shows which syntax this model uses
        tag = "function_call" if "<function_call>" in self._example else "tool_call"
        self._open_tag = f"<{tag}>"
        self._close_tag = f"</{tag}>"
        self._newline = "\n" if f"\n{self._close_tag}" in self._example else ""

    def write(self, parameters: dict[str, Schema], reply_format: ReplyFormat, reasoning: Reasoning) -> str:
        """Return the whole grammar. `parameters` has the schema of each tool that may be called."""
        rules = self._rules
        replies = []
        if parameters:
            bodies = (self._tool_rule(name, schema, name in reply_format.strict) for name, schema in parameters.items())
            rules["call"] = _either(bodies)
            replies.append(self._calls_rule(reply_format))
        if not reply_format.must_call and reply_format.schema is not None:
            try:
                replies.append(self._answer_rule(schemas.rule(schemas.checked(reply_format.schema))))
            except ValueError as error:
                raise BadRequest(f"the schema of the reply cannot be used: {error}") from None
        elif not reply_format.must_call:
            replies.append(self._answer_rule("PROSE" if self._bare else "TEXT"))
        rules["reply"] = _either(replies)

        gap = "" if self._marks.has_channels else "GAP?"
        thought = self._free_text_then("THOUGHT", self._marks.closing)
        if reply_format.must_call or reply_format.schema is not None:
            thought += f" {gap}"
        starts = {"open": thought, "optional": f"({gap} {self._literal(self._marks.opening)} {thought})?", "none": ""}
        end = _either(f"<[{stop_id}]>" for stop_id in self._renderer.stop_ids)
        definitions = {"start": f"{starts[reasoning]} reply {end}"} | rules | self._terminals
        return "%llguidance {}\n" + "".join(f"{name}: {body}\n" for name, body in definitions.items())

    def _answer_rule(self, body: str) -> str:
        return f"{self._literal(self._marks.answer_opening)} {body} {self._literal(self._marks.answer_closing)}".strip()

    def _calls_rule(self, reply_format: ReplyFormat) -> str:
        """Return the rule for a reply that calls tools. Text may come first only if the reply could be text alone."""
        if self._syntax:
            return self._own_calls_rule(self._syntax, reply_format)
        if self._bare:
            return f"{self._literal('<|python_tag|>')}? call" if "<|python_tag|>" in self._tag_ids else "call"
        opening = self._literal(self._open_tag)
        if reply_format.must_call or reply_format.schema is not None:
            first = f"GAP? {opening} call" if f"\n{self._open_tag}" in self._example else f"{opening} call"
        else:
            first = f"{self._free_text_then('TEXT', self._open_tag)} call"
        return f"{first} (GAP? {opening} call)*" if reply_format.parallel else first

    def _own_calls_rule(self, syntax: CallFormat, reply_format: ReplyFormat) -> str:
        # Free text has to be joined to what ends it, so the start that all calls have in common is split off.
        start = syntax.head.partition("NAME")[0]
        first = self._literal(syntax.opening + start)
        if not (reply_format.must_call or reply_format.schema is not None or self._marks.has_channels):
            first = self._free_text_then("TEXT", syntax.opening + start)
        elif self._marks.answer_closing and not reply_format.must_call and reply_format.schema is None:
            first = f"({self._literal(self._marks.answer_opening)} TEXT {self._literal(self._marks.closing)})? {first}"
        more = f"({self._literal(syntax.separator + start)} call)*" if reply_format.parallel and syntax.parallel else ""
        return f"{first} call {more} {self._literal(syntax.closing)}"

    def _own_call_rule(self, syntax: CallFormat, name: str, schema: Schema) -> str:
        head = syntax.head[syntax.head.index("NAME") :].replace("NAME", name)
        if syntax.arguments == "json":
            arguments = schemas.rule(schema)
        elif syntax.around_json == syntax.around_string:
            arguments = self._arguments_rule(schema, syntax.around_json[0].replace("KEY", "{}"), syntax.around_json[1])
        else:
            arguments = self._typed_arguments_rule(syntax, schema)
        return f"{self._literal(head)} {arguments} {self._literal(syntax.tail)}"

    def _typed_arguments_rule(self, syntax: CallFormat, schema: Schema) -> str:
        """Return the rule for arguments whose marks say whether they are strings."""
        comma = self._literal(syntax.comma)
        # These are the rules for the remaining arguments, if none has been written yet and if one has.
        as_first = as_later = ""
        for key, argument_schema, required in reversed(schemas.arguments(schema)):
            if not re.fullmatch(r"[\w.$@/-]+", key):
                raise ValueError(f"this model writes an argument's name without quotes, so it cannot be {key!r}")
            choices = schemas.choices(argument_schema, schema)
            argument = self._named(self._typed_argument_rule(syntax, key, choices, schema))
            if required:
                as_first = f"{argument} {as_later}"
                as_later = self._named(f"{comma} {argument} {as_later}")
            else:
                as_first = self._named(f"{argument} {as_later} | {as_first}")
                as_later = self._named(f"({comma} {argument})? {as_later}")
        return as_first

    def _typed_argument_rule(self, syntax: CallFormat, key: str, choices: list[Schema], root: Schema) -> str:
        is_string = all(choice.get("type") == "string" for choice in choices)
        if is_string and syntax.around_string:
            before, after = syntax.around_string
            return f"{self._literal(before.replace('KEY', key))} {self._value_rule(choices, root, str, after)}"
        values = [schemas.rule(schemas.part({"anyOf": choices}, root))]
        if is_string:  # a model that writes Python may prefer single quotes, which do for a string with no escapes
            with suppress(ValueError):
                quoted = self._value_rule(choices, root, lambda text: re.sub(r"['\\]", "", text), "'")
                values.append(_quoted("'") + quoted)
        before, after = syntax.around_json
        return f"{self._literal(before.replace('KEY', key))} {_either(values)} {self._literal(after)}"

    def _named(self, body: str) -> str:
        """Define a rule, and return its name."""
        name = f"part{len(self._rules)}"
        self._rules[name] = body
        return name

    def _tool_rule(self, name: str, schema: Schema, strict: bool) -> str:
        """Return the rule for a call after its opening tag. Only a strict tool is refused because of its schema."""
        try:
            return self._call_rule(name, schemas.checked({**schema, "type": "object"}))
        except ValueError as error:
            if strict:
                raise BadRequest(f"the schema of the strict tool {name!r} cannot be used: {error}") from None
            return self._call_rule(name, schemas.names_only(schema))

    def _call_rule(self, name: str, schema: Schema) -> str:
        if self._syntax:
            return self._own_call_rule(self._syntax, name, schema)
        newline = self._newline
        if "<parameter=" in self._example:
            arguments = self._arguments_rule(schema, "\n<parameter={}>\n", "\n</parameter>")
            head = self._literal(f"\n<function={name}>")
            tail = self._literal(f"\n</function>\n{self._close_tag}")
            return f"{head} {arguments} {tail}"
        if "<arg_key>" in self._example:
            before = f"{newline}<arg_key>{{}}</arg_key>{newline}<arg_value>"
            arguments = self._arguments_rule(schema, before, "</arg_value>")
            return f"{self._literal(name)} {arguments} {self._literal(newline + self._close_tag)}"
        key = "parameters" if '"parameters"' in self._example else "arguments"
        fields = {"name": {"const": name}, key: schemas.nested(schema)}
        call = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        if self._bare:
            return schemas.rule(call)
        return f"{self._literal(newline)} {schemas.rule(call)} {self._literal(newline + self._close_tag)}"

    def _arguments_rule(self, schema: Schema, before: str, after: str) -> str:
        """Return the rule for arguments that each have their own tags. `before` has a `{}` for the argument's name."""
        parts = []
        for key, argument_schema, required in schemas.arguments(schema):
            if not re.fullmatch(r"[^<>\s]([^<>\n]*[^<>\s])?", key):
                raise ValueError(f"this model writes an argument's name in a tag, which cannot hold {key!r}")
            read = partial(argument_value, key=key, parameters=schema)
            value = self._value_rule(schemas.choices(argument_schema, schema), schema, read, after)
            argument = f"{self._literal(before.format(key))} {value}"
            parts.append(argument if required else f"({argument})?")
        return " ".join(parts)

    def _value_rule(self, choices: list[Schema], root: Schema, read: Callable[[str], Any], after: str) -> str:
        """Return the rule for a value between tags. A string has no quotes there, and any other value is JSON.

        `read` parses such a value, so that the rule allows only text that is read back as the value that was meant.
        """
        is_text = read("0") == "0"  # then the parser takes anything but a null for a string
        rules = []
        for choice in choices:
            if "enum" in choice or "const" in choice:
                values = choice["enum"] if "enum" in choice else [choice["const"]]
                for value in values:
                    spellings = [value, json.dumps(value)] if isinstance(value, str) else [json.dumps(value)]
                    readable = [text for text in spellings if read(text) == value]
                    if readable:
                        rules.append(self._literal(readable[0] + after))
            elif choice.get("type") == "null" and read("null") is None:
                rules.append(self._literal("null" + after))
            elif not schemas.keywords(choice) or (is_text and choice.get("type") == "string"):
                rules.append(self._free_text_then(" & ".join(["VALUE", *schemas.string_patterns(choice)]), after))
            elif not is_text:
                rules.append(f"{schemas.rule(schemas.part(choice, root))} {self._literal(after)}")
        if not rules:
            raise ValueError("it has an argument with no value that this model's tags can hold")
        return _either(rules)

    def _split_at_tags(self, text: str) -> list[str]:
        """Split the text at each tag that is a single token. Plain texts, which may be empty, alternate with tags."""
        tags = [tag for tag in _TAG.findall(text) if tag in self._tag_ids]
        return re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]

    def _literal(self, text: str) -> str:
        """Return the rule for exactly this text."""
        pieces = [piece for piece in self._split_at_tags(text) if piece]
        return " ".join(f"<[{self._tag_ids[piece]}]>" if piece in self._tag_ids else _quoted(piece) for piece in pieces)

    def _free_text_then(self, free: str, text: str) -> str:
        """Return the rule for free text, which matches the terminal `free`, and then exactly `text`."""
        plain = self._split_at_tags(text)[0]
        name = f"FREE{len(self._terminals)}"
        self._terminals[name] = f"({free}) {_quoted(plain)}" if plain else free
        return f"{name} {self._literal(text.removeprefix(plain))}"


@lru_cache(4)
def _example_call(renderer: Renderer) -> str:
    """Return what the template writes for a reply that makes one call."""
    call = {"id": "call_0", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    text = renderer.template.render([{"role": "user", "content": "probe-user"}, reply], prompt=False)
    return text.rpartition("probe-user")[2]


def _not_in_strings(syntax: CallFormat) -> list[str]:
    """Return the texts that a string cannot hold if it is written with no escapes."""
    if not syntax.around_string:
        return ["'", "\\"]
    before, after = syntax.around_string
    return [after, before.partition("KEY")[0]] if syntax.arguments == "tags" else [after]


def _without(text: str) -> str:
    """Return the terminal for any text that does not hold `text`."""
    return f"{ANY} & ~({ANY} {_quoted(text)} {ANY})"


def _either(rules: Iterable[str]) -> str:
    return f"({' | '.join(rules)})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
