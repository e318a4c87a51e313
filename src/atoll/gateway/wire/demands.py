"""The tools that a request offers, and what it demands of its reply. The three APIs differ here only in spelling."""

from collections.abc import Callable
from dataclasses import replace

from atoll.core.records import Message, Tool
from atoll.gateway.reply_format import ReplyFormat
from atoll.gateway.template import BadRequest, to_json
from atoll.gateway.wire.base import Ask, Json, objects, only, take

SCHEMA_PROMPT = "Give your answer as JSON that fits this schema:"


class Demands:
    """Collects a request's tools, then its choice among them and its JSON format, and makes the `Ask`."""

    def __init__(self, parallel: bool) -> None:
        self._tools: list[Tool] = []
        self._strict: list[str] = []
        self._format = ReplyFormat(parallel=parallel)
        self._note = ""  # what the model is told of the schema

    def offer(self, spec: Json) -> None:
        only(spec, "allowed_callers", ["direct"])
        only(spec, "defer_loading", False)
        only(spec, "async", False)
        name, description = take(spec, "name", str), take(spec, "description", str, "")
        parameters = take(spec, "parameters", dict, {"type": "object", "properties": {}})
        function = {"name": name, "description": description, "parameters": parameters}
        self._tools.append({"type": "function", "function": function})
        if take(spec, "strict", bool, False):
            self._strict.append(name)

    def choose(self, mode: str | None, names: list[str] | None = None) -> None:
        """`mode` is auto, none or required. With `names`, only those tools may be called."""
        only({"tool_choice": mode}, "tool_choice", "auto", "none", "required")
        offered = {tool["function"]["name"] for tool in self._tools}
        if unknown := set(names or ()) - offered:
            raise BadRequest(f"'tool_choice' names {min(unknown)!r:.80}, which is not among the 'tools'")
        if mode == "required" and (not offered or names == []):
            raise BadRequest("'tool_choice' requires a call, but there is no tool to call")
        if mode == "none" or names == []:
            self._tools = []
        self._format = replace(self._format, must_call=mode == "required", allowed=tuple(names) if names else None)

    def choose_as_openai(self, body: Json, inner: Callable[[Json], Json], name: Callable[[Json], str]) -> None:
        """Read `tool_choice`. `inner` finds the details of an object, and `name` the tool that an object names."""
        choice = take(body, "tool_choice", (str, dict), "auto")
        if isinstance(choice, str):
            self.choose(choice)
        elif choice.get("type") == "function":
            self.choose("required", [name(choice)])
            self._format = replace(self._format, parallel=False)  # OpenAI calls a named function exactly once
        elif choice.get("type") == "allowed_tools":
            allowed = objects(inner(choice), "tools")
            for each in allowed:
                only(each, "type", "function")
            self.choose(take(inner(choice), "mode", str), [name(each) for each in allowed])
        else:
            raise BadRequest(f"a 'tool_choice' of type {choice.get('type')!r:.80} is not supported")

    def shape(self, where: Json, key: str, inner: Callable[[Json], Json] = dict) -> None:
        """Read the format at `where[key]`: text, any JSON object, or JSON that fits a schema."""
        given = take(where, key, dict, {"type": "text"})
        kind = take(given, "type", str)
        only({key: kind}, key, "text", "json_object", "json_schema")
        if kind == "json_object":
            self._format = replace(self._format, schema={"type": "object"})
        elif kind == "json_schema":
            schema = take(inner(given), "schema", dict, {"type": "object"})
            self._format = replace(self._format, schema=schema)
            # Frameworks leave it to the API to show the schema, and its descriptions are often the only instructions.
            lines = take(inner(given), "description", str, ""), SCHEMA_PROMPT, to_json(schema)
            self._note = "\n".join(filter(None, lines))

    def ask(self, messages: list[Message], max_tokens: int | None, stop: list[str] | None = None) -> Ask:
        if self._note and messages:
            first, *rest = messages
            if first["role"] == "system" and isinstance(first["content"], str):
                messages = [first | {"content": f"{first['content']}\n\n{self._note}"}, *rest]
            else:
                messages = [{"role": "system", "content": self._note}, *messages]
        if self._tools:
            reply_format = replace(self._format, strict=tuple(self._strict))
        else:
            reply_format = ReplyFormat(schema=self._format.schema)
        return Ask(messages, self._tools, max_tokens, stop or [], reply_format)
