"""OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator
from typing import ClassVar

from atoll.core.records import Message
from atoll.gateway.recorder import FullReply
from atoll.gateway.template import to_json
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
    tool_call,
    with_prefix,
)


class Chat(Wire):
    id_prefix = "chatcmpl-"
    supported_fields: ClassVar[set[str]] = {
        *("messages", "max_tokens", "max_completion_tokens", "stop"),
        *("tools", "tool_choice", "parallel_tool_calls", "response_format"),
    }
    neutral_values: ClassVar[Json] = {
        "n": 1,
        "modalities": ["text"],
        "logprobs": False,
        "top_logprobs": 0,
        "functions": [],
    }

    def parse(self, body: Json) -> ChatRequest:
        stream_options = get_field(body, "stream_options", dict, {})
        self._include_usage = get_field(stream_options, "include_usage", bool, False)
        builder = RequestBuilder(parallel=get_field(body, "parallel_tool_calls", bool, True))
        for spec in get_objects(body, "tools", []):
            allow_only(spec, "type", "function")
            builder.add_tool(get_field(spec, "function", dict))
        builder.read_openai_tool_choice(body, lambda tool: get_field(_details(tool), "name", str), _details)
        builder.read_json_format(body, "response_format", _details)
        messages = [_parse_message(message) for message in get_objects(body, "messages")]
        max_tokens = get_max_tokens(body, "max_tokens", "max_completion_tokens")
        return builder.build(messages, max_tokens, get_stops(body, "stop"))

    def response(self, reply: FullReply) -> Json:
        message: Json = {"role": "assistant", "content": reply.content}
        if reply.tool_calls and not reply.content:
            message["content"] = None
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": to_json(call.arguments)},
                }
                for call in reply.tool_calls
            ]
        finish = "tool_calls" if reply.tool_calls else reply.finish
        return {
            "id": self.id,
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": reply.prompt_tokens,
                "completion_tokens": reply.completion_tokens,
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def events(self, reply: FullReply) -> Iterator[str]:
        chunk: Json = self.response(reply) | {"object": "chat.completion.chunk"}
        usage = chunk.pop("usage")
        (choice,) = chunk.pop("choices")
        calls = choice["message"].pop("tool_calls", [])
        call_deltas = [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls)]
        for delta in [choice["message"], *call_deltas]:
            yield event({**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
        yield event({**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
        if self._include_usage:
            yield event({**chunk, "choices": [], "usage": usage})
        yield "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        return ": waiting\n\n"


def _details(given: Json) -> Json:
    """This API keeps an object's details under the name of its type: `{"type": "function", "function": {…}}`."""
    return get_field(given, get_field(given, "type", str), dict)


def _parse_message(given: Json) -> Message:
    allow_only(given, "function_call")
    allow_only(given, "audio")
    role = get_role(given, "tool")
    if role == "assistant":
        return {
            "role": role,
            "content": get_text(given, "content") + get_field(given, "refusal", str, ""),
            "reasoning_content": get_field(given, "reasoning_content", str, "")
            or get_field(given, "reasoning", str, ""),
            "tool_calls": [_parse_call(call) for call in get_objects(given, "tool_calls", [])],
        }
    content = get_content(given, "content")
    if role == "tool":
        return {"role": role, "content": content, "tool_call_id": get_field(given, "tool_call_id", str, "")}
    if name := get_field(given, "name", str, ""):  # templates have no place for a speaker's name
        content = with_prefix(f"{name}: ", content)
    return {"role": role, "content": content}


def _parse_call(call: Json) -> Json:
    allow_only(call, "type", "function")
    function = get_field(call, "function", dict)
    arguments = get_field(function, "arguments", (str, dict), "")
    return tool_call(get_field(call, "id", str, ""), get_field(function, "name", str), arguments)
