"""Anthropic's Messages API."""

from collections.abc import Iterator
from typing import ClassVar

from atoll.core.records import Message
from atoll.gateway.link import Refusal
from atoll.gateway.recorder import FullReply
from atoll.gateway.template import BadRequest, to_json
from atoll.gateway.wire.base import ChatRequest, Wire, event
from atoll.gateway.wire.builder import RequestBuilder
from atoll.gateway.wire.fields import (
    Json,
    allow_only,
    get_content,
    get_field,
    get_max_tokens,
    get_objects,
    get_role,
    get_stops,
    get_text,
    join_content,
    join_text,
    require_direct_call,
    tool_call,
    with_prefix,
)

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
# Clients send back only reasoning that is signed. Replies are recognised by their text, so any signature will do.
_SIGNATURE = "atoll"


class Messages(Wire):
    id_prefix = "msg_"
    supported_fields: ClassVar[set[str]] = {
        *("system", "messages", "max_tokens", "stop_sequences"),
        *("tools", "tool_choice", "output_config", "output_format"),
    }
    neutral_values: ClassVar[Json] = {"mcp_servers": []}

    def parse(self, body: Json) -> ChatRequest:
        choice = get_field(body, "tool_choice", dict, {})
        mode = choice.get("type")
        allow_only({"tool_choice": mode}, "tool_choice", "auto", "none", "any", "tool")
        builder = RequestBuilder(parallel=not get_field(choice, "disable_parallel_tool_use", bool, False))
        for spec in get_objects(body, "tools", []):
            builder.add_tool(_parse_tool(spec))
        if mode == "tool":
            builder.set_tool_choice("required", [get_field(choice, "name", str)])
        else:
            builder.set_tool_choice("required" if mode == "any" else mode)

        builder.read_json_format(body, "output_format")
        output_config = get_field(body, "output_config", dict, {})
        for key in sorted(output_config.keys() - {"format", "effort"}):
            allow_only(output_config, key)
        builder.read_json_format(output_config, "format")

        system = get_text(body, "system")
        messages = [{"role": "system", "content": system}] if system else []
        for given in get_objects(body, "messages"):
            messages += _parse_message(given)
        # A request that only counts tokens has no max_tokens, and may end with any message.
        if "max_tokens" in body and messages and messages[-1]["role"] == "assistant":
            raise BadRequest("a prefilled reply is not supported: the last message must be the user's")
        return builder.build(messages, get_max_tokens(body, "max_tokens"), get_stops(body, "stop_sequences"))

    def response(self, reply: FullReply) -> Json:
        content: list[Json] = []
        if reply.reasoning:
            content.append({"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE})
        if reply.content or not reply.tool_calls:
            content.append({"type": "text", "text": reply.content})
        for call in reply.tool_calls:
            content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": _stop_reason(reply),
            "stop_sequence": None if reply.tool_calls else reply.stop,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
        }

    def events(self, reply: FullReply) -> Iterator[str]:
        message = self.response(reply)
        ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        start = {"content": [], "usage": message["usage"] | {"output_tokens": 0}, **dict.fromkeys(ending)}
        yield event({"type": "message_start", "message": message | start})
        for index, block in enumerate(message["content"]):
            if block["type"] == "tool_use":
                empty: Json = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": to_json(block["input"])}]
            else:
                empty = {key: "" for key in block if key != "type"}
                deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
            yield event({"type": "content_block_start", "index": index, "content_block": block | empty})
            for delta in deltas:
                yield event({"type": "content_block_delta", "index": index, "delta": delta})
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": ending, "usage": message["usage"]})
        yield event({"type": "message_stop"})

    def keep_alive(self) -> str:
        return event({"type": "ping"})

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        message = refusal.message
        if refusal.code == "context_length_exceeded":
            message = f"prompt is too long: {message}"
        return {"type": "error", "error": {"type": kind, "message": message}}


def _stop_reason(reply: FullReply) -> str:
    if reply.tool_calls:
        return "tool_use"
    if reply.stop:
        return "stop_sequence"
    return "max_tokens" if reply.finish == "length" else "end_turn"


def _parse_tool(spec: Json) -> Json:
    """Rewrite a tool in OpenAI's form. Its examples go into its description."""
    allow_only(spec, "type", "custom")
    examples = [f"Example: {to_json(example)}" for example in get_objects(spec, "input_examples", [])]
    description = "\n".join([get_field(spec, "description", str, ""), *examples])
    return spec | {"description": description, "parameters": get_field(spec, "input_schema", dict, None)}


def _parse_tool_result(block: Json) -> Message:
    allow_only(block, "status", "completed", "failed")
    content = get_content(block, "content")
    if get_field(block, "is_error", bool, False) or block.get("status") == "failed":
        content = with_prefix("error: ", content)
    return {"role": "tool", "tool_call_id": get_field(block, "tool_use_id", str), "content": content}


def _parse_message(given: Json) -> list[Message]:
    """A user's message may hold tool results. Each becomes a message of its own, as templates expect."""
    role = get_role(given)
    content = get_field(given, "content", (str, list))
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results = []
    calls = []
    reasoning = []
    parts = []
    for block in get_objects(given, "content"):
        require_direct_call(block)
        match role, block.get("type"):
            case "user", "tool_result":
                results.append(_parse_tool_result(block))
            case "assistant", "tool_use":
                call_id = get_field(block, "id", str)
                calls.append(tool_call(call_id, get_field(block, "name", str), get_field(block, "input", dict)))
            case "assistant", "thinking":
                reasoning.append(get_field(block, "thinking", str))
            case _:
                parts.append(block)
    if results and not parts:
        return results
    content = join_text(parts) if role == "assistant" else join_content(parts)
    return [
        *results,
        {"role": role, "content": content, "reasoning_content": "\n".join(reasoning), "tool_calls": calls},
    ]
