"""OpenAI's Chat Completions."""

import time
from collections.abc import Iterator
from typing import ClassVar

from atoll.core.records import Message
from atoll.gateway.recorder import FullReply
from atoll.gateway.template import to_json
from atoll.gateway.wire import base
from atoll.gateway.wire.base import Ask, Json, Wire, call, event, limit, objects, only, role, stops, take, text
from atoll.gateway.wire.demands import Demands


class Chat(Wire):
    prefix = "chatcmpl-"
    fields: ClassVar[set[str]] = {
        *("messages", "max_tokens", "max_completion_tokens", "stop"),
        *("tools", "tool_choice", "parallel_tool_calls", "response_format"),
    }
    idle: ClassVar[Json] = {"n": 1, "modalities": ["text"], "logprobs": False, "top_logprobs": 0, "functions": []}

    def read(self, body: Json) -> Ask:
        self._usage = take(take(body, "stream_options", dict, {}), "include_usage", bool, False)
        demands = Demands(parallel=take(body, "parallel_tool_calls", bool, True))
        for spec in objects(body, "tools", []):
            only(spec, "type", "function")
            demands.offer(take(spec, "function", dict))
        demands.choose_as_openai(body, _inner, lambda named: take(_inner(named), "name", str))
        demands.shape(body, "response_format", _inner)
        messages = [_message(message) for message in objects(body, "messages")]
        return demands.ask(messages, limit(body, "max_tokens", "max_completion_tokens"), stops(body, "stop"))

    def whole(self, reply: FullReply) -> Json:
        message: Json = {"role": "assistant", "content": reply.content or (None if reply.tool_calls else "")}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": to_json(c.arguments)}}
                for c in reply.tool_calls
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
        chunk: Json = self.whole(reply) | {"object": "chat.completion.chunk"}
        usage, (choice,) = chunk.pop("usage"), chunk.pop("choices")
        calls = choice["message"].pop("tool_calls", [])
        for delta in [choice["message"], *({"tool_calls": [{"index": n, **c}]} for n, c in enumerate(calls))]:
            yield event({**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
        yield event({**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
        if self._usage:
            yield event({**chunk, "choices": [], "usage": usage})
        yield "data: [DONE]\n\n"

    def waiting(self) -> str:
        return ": waiting\n\n"


def _inner(given: Json) -> Json:
    """This API keeps an object's details under the name of its type: `{"type": "function", "function": {…}}`."""
    return take(given, take(given, "type", str), dict)


def _message(given: Json) -> Message:
    only(given, "function_call")
    only(given, "audio")
    read = text if given.get("role") == "assistant" else base.content
    message: Message = {"role": role(given, "tool"), "content": read(given, "content")}
    if message["role"] == "tool":
        message["tool_call_id"] = take(given, "tool_call_id", str, "")
    elif message["role"] == "assistant":
        message["content"] += take(given, "refusal", str, "")
        message["reasoning_content"] = take(given, "reasoning_content", str, "") or take(given, "reasoning", str, "")
        message["tool_calls"] = []
        for made in objects(given, "tool_calls", []):
            only(made, "type", "function")
            function = take(made, "function", dict)
            arguments = take(function, "arguments", (str, dict), "")
            message["tool_calls"].append(call(take(made, "id", str, ""), take(function, "name", str), arguments))
    elif name := take(given, "name", str, ""):  # templates have no place for it
        message["content"] = base.prefixed(f"{name}: ", message["content"])
    return message
