"""Build a `ChatRequest` from a request's tools, tool choice and JSON format, in which the APIs differ only in names."""

from collections.abc import Callable
from dataclasses import replace

from atoll.core.records import Message, Tool
from atoll.gateway.reply_format import ReplyFormat
from atoll.gateway.template import BadRequest, to_json
from atoll.gateway.wire.base import ChatRequest
from atoll.gateway.wire.fields import Json, allow_only, get_field, get_objects

SCHEMA_PROMPT = "Give your answer as JSON that fits this schema:"


class RequestBuilder:
    """Add all the tools first, then set the tool choice and the JSON format, and then call `build`."""

    def __init__(self, parallel: bool) -> None:
        self._tools: list[Tool] = []
        self._strict_tools: list[str] = []
        self._format = ReplyFormat(parallel=parallel)
        self._schema_prompt = ""

    def add_tool(self, spec: Json) -> None:
        allow_only(spec, "allowed_callers", ["direct"])
        allow_only(spec, "defer_loading", False)
        allow_only(spec, "async", False)
        function = {
            "name": get_field(spec, "name", str),
            "description": get_field(spec, "description", str, ""),
            "parameters": get_field(spec, "parameters", dict, {"type": "object", "properties": {}}),
        }
        self._tools.append({"type": "function", "function": function})
        if get_field(spec, "strict", bool, False):
            self._strict_tools.append(function["name"])

    def set_tool_choice(self, mode: str | None, names: list[str] | None = None) -> None:
        """`mode` is auto, none or required. With `names`, only those tools may be called."""
        allow_only({"tool_choice": mode}, "tool_choice", "auto", "none", "required")
        offered = {tool["function"]["name"] for tool in self._tools}
        if unknown := set(names or ()) - offered:
            raise BadRequest(f"'tool_choice' names {min(unknown)!r:.80}, which is not among the 'tools'")
        if mode == "required" and (not offered or names == []):
            raise BadRequest("'tool_choice' requires a call, but there is no tool to call")
        if mode == "none" or names == []:
            self._tools = []
        self._format = replace(self._format, must_call=mode == "required", allowed=tuple(names) if names else None)

    def read_openai_tool_choice(
        self, body: Json, tool_name: Callable[[Json], str], details: Callable[[Json], Json] = dict
    ) -> None:
        """Read `tool_choice` for either of OpenAI's APIs.

        `tool_name` reads the name from a reference to a tool. `details` finds an object's fields, if they are nested.
        """
        choice = get_field(body, "tool_choice", (str, dict), "auto")
        if isinstance(choice, str):
            self.set_tool_choice(choice)
        elif choice.get("type") == "function":
            self.set_tool_choice("required", [tool_name(choice)])
            self._format = replace(self._format, parallel=False)  # OpenAI calls a named function exactly once
        elif choice.get("type") == "allowed_tools":
            allowed = get_objects(details(choice), "tools")
            for tool in allowed:
                allow_only(tool, "type", "function")
            self.set_tool_choice(get_field(details(choice), "mode", str), [tool_name(tool) for tool in allowed])
        else:
            raise BadRequest(f"a 'tool_choice' of type {choice.get('type')!r:.80} is not supported")

    def read_json_format(self, source: Json, key: str, details: Callable[[Json], Json] = dict) -> None:
        """Read the format at `source[key]`, which is text, any JSON object, or JSON that fits a schema."""
        spec = get_field(source, key, dict, {"type": "text"})
        kind = get_field(spec, "type", str)
        allow_only({key: kind}, key, "text", "json_object", "json_schema")
        if kind == "json_object":
            self._format = replace(self._format, schema={"type": "object"})
        elif kind == "json_schema":
            schema = get_field(details(spec), "schema", dict, {"type": "object"})
            self._format = replace(self._format, schema=schema)
            # Frameworks leave it to the API to show the schema, and its descriptions are often the only instructions.
            lines = get_field(details(spec), "description", str, ""), SCHEMA_PROMPT, to_json(schema)
            self._schema_prompt = "\n".join(line for line in lines if line)

    def build(self, messages: list[Message], max_tokens: int | None, stop: list[str] | None = None) -> ChatRequest:
        if self._schema_prompt and messages:
            first, *rest = messages
            if first["role"] == "system" and isinstance(first["content"], str):
                messages = [first | {"content": f"{first['content']}\n\n{self._schema_prompt}"}, *rest]
            else:
                messages = [{"role": "system", "content": self._schema_prompt}, *messages]
        if self._tools:
            reply_format = replace(self._format, strict=tuple(self._strict_tools))
        else:
            reply_format = ReplyFormat(schema=self._format.schema)
        return ChatRequest(messages, self._tools, max_tokens, stop or [], reply_format)
