"""Anthropic's Messages."""

from collections.abc import Iterator
from typing import ClassVar

from atoll.core.records import Message
from atoll.gateway.link import Refusal
from atoll.gateway.recorder import FullReply
from atoll.gateway.template import BadRequest, to_json
from atoll.gateway.wire import base
from atoll.gateway.wire.base import Ask, Json, Wire, event, objects, only, take, text
from atoll.gateway.wire.demands import Demands

_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
# Clients send back only reasoning that is signed. Replies are recognised by their text, so any signature will do.
_SIGNATURE = "atoll"


class Messages(Wire):
    prefix = "msg_"
    fields: ClassVar[set[str]] = {
        *("system", "messages", "max_tokens", "stop_sequences"),
        *("tools", "tool_choice", "output_config", "output_format"),
    }
    idle: ClassVar[Json] = {"mcp_servers": []}

    def read(self, body: Json) -> Ask:
        choice = take(body, "tool_choice", dict, {})
        only({"tool_choice": choice.get("type")}, "tool_choice", "auto", "none", "any", "tool")
        demands = Demands(parallel=not take(choice, "disable_parallel_tool_use", bool, False))
        for spec in objects(body, "tools", []):
            only(spec, "type", "custom")
            examples = [f"Example: {to_json(example)}" for example in objects(spec, "input_examples", [])]
            description = "\n".join([take(spec, "description", str, ""), *examples])
            demands.offer(spec | {"description": description, "parameters": take(spec, "input_schema", dict, None)})
        if choice.get("type") == "tool":
            demands.choose("required", [take(choice, "name", str)])
        else:
            demands.choose("required" if choice.get("type") == "any" else choice.get("type"))
        demands.shape(body, "output_format")
        config = take(body, "output_config", dict, {})
        for key in sorted(config.keys() - {"format", "effort"}):
            only(config, key)
        demands.shape(config, "format")
        messages = [{"role": "system", "content": system}] if (system := text(body, "system")) else []
        messages += [message for given in objects(body, "messages") for message in _messages(given)]
        if "max_tokens" in body and messages and messages[-1]["role"] == "assistant":  # a count has no max_tokens
            raise BadRequest("a prefilled reply is not supported: the last message must be the user's")
        return demands.ask(messages, base.limit(body, "max_tokens"), base.stops(body, "stop_sequences"))

    def whole(self, reply: FullReply) -> Json:
        content: list[Json] = []
        if reply.reasoning:
            content.append({"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE})
        if reply.content or not reply.tool_calls:
            content.append({"type": "text", "text": reply.content})
        content += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in reply.tool_calls]
        reason = "stop_sequence" if reply.stop else "max_tokens" if reply.finish == "length" else "end_turn"
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": "tool_use" if reply.tool_calls else reason,
            "stop_sequence": None if reply.tool_calls else reply.stop,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
        }

    def events(self, reply: FullReply) -> Iterator[str]:
        message = self.whole(reply)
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
            yield from (event({"type": "content_block_delta", "index": index, "delta": delta}) for delta in deltas)
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": ending, "usage": message["usage"]})
        yield event({"type": "message_stop"})

    def waiting(self) -> str:
        return event({"type": "ping"})

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind, message = _ERRORS.get(refusal.status, "invalid_request_error"), refusal.message
        if refusal.code == "context_length_exceeded":
            message = f"prompt is too long: {message}"
        return {"type": "error", "error": {"type": kind, "message": message}}


def _result(block: Json) -> Message:
    only(block, "status", "completed", "failed")
    content = base.content(block, "content")
    if take(block, "is_error", bool, False) or block.get("status") == "failed":
        content = base.prefixed("error: ", content)
    return {"role": "tool", "tool_call_id": take(block, "tool_use_id", str), "content": content}


def _messages(given: Json) -> list[Message]:
    """A user's message may hold tool results, each of which is a message of its own to a template."""
    role = base.role(given)
    if isinstance(content := take(given, "content", (str, list)), str):
        return [{"role": role, "content": content}]
    results, parts, thoughts, calls = [], [], [], []
    for block in objects(given, "content"):
        base.direct(block)
        match role, block.get("type"):
            case "user", "tool_result":
                results.append(_result(block))
            case "assistant", "tool_use":
                calls.append(base.call(take(block, "id", str), take(block, "name", str), take(block, "input", dict)))
            case "assistant", "thinking":
                thoughts.append(take(block, "thinking", str))
            case _:
                parts.append(block)
    said = "\n".join(map(base.part_text, parts)) if role == "assistant" else base.joined(parts)
    message = {"role": role, "content": said, "reasoning_content": "\n".join(thoughts), "tool_calls": calls}
    return [*results, message] if parts or not results else results
