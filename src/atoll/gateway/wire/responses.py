"""OpenAI's Responses API, without stored state: each request has to hold its whole history."""

import time
from collections.abc import Iterator
from itertools import count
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
    get_text,
    require_direct_call,
    tool_call,
)

_REPLY_ITEMS = ("reasoning", "message", "function_call")  # the items of one reply come in this order


class Responses(Wire):
    id_prefix = "resp_"
    supported_fields: ClassVar[set[str]] = {
        *("instructions", "input", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "text"),
        *("previous_response_id", "conversation", "prompt"),
        *("include", "max_tool_calls", "image"),  # these concern hosted tools and a provider's own encoding of images
    }
    neutral_values: ClassVar[Json] = {
        "background": False,
        "truncation": "disabled",
        "top_logprobs": 0,
        "context_management": [],
    }

    def __init__(self, body: Json) -> None:
        self._sequence_numbers = count()
        self._stream_has_begun = False
        self._created = int(time.time())
        self._namespaced: dict[str, Json] = {}  # the two parts of each tool that the model knows as `namespace.name`
        super().__init__(body)

    def parse(self, body: Json) -> ChatRequest:
        for key in ("previous_response_id", "conversation", "prompt"):
            if body.get(key):
                raise BadRequest(f"{key!r} is not supported: nothing is stored, so send the whole history as 'input'")
        if "message.output_text.logprobs" in get_field(body, "include", list, []):
            raise BadRequest(
                "'include' cannot hold \"message.output_text.logprobs\": no log-probabilities are returned"
            )
        builder = RequestBuilder(parallel=get_field(body, "parallel_tool_calls", bool, True))
        for spec in get_objects(body, "tools", []):
            allow_only(spec, "type", "function", "namespace")
            if spec.get("type") == "namespace":
                self._add_namespace(builder, spec)
            else:
                builder.add_tool(spec)
        builder.read_openai_tool_choice(body, _tool_name)
        builder.read_json_format(get_field(body, "text", dict, {}), "format")

        instructions = get_field(body, "instructions", str, "")
        messages = [{"role": "system", "content": instructions}] if instructions else []
        if isinstance(get_field(body, "input", (str, list)), str):
            messages.append({"role": "user", "content": body["input"]})
        else:
            messages += _parse_items(get_objects(body, "input"))
        return builder.build(messages, get_max_tokens(body, "max_output_tokens"))

    def _add_namespace(self, builder: RequestBuilder, namespace: Json) -> None:
        for tool in get_objects(namespace, "tools"):
            allow_only(tool, "type", "function")
            name_parts = {"namespace": get_field(namespace, "name", str), "name": get_field(tool, "name", str)}
            descriptions = get_field(namespace, "description", str, ""), get_field(tool, "description", str, "")
            name = _tool_name(name_parts)
            builder.add_tool(tool | {"name": name, "description": "\n".join(text for text in descriptions if text)})
            self._namespaced[name] = name_parts

    def response(self, reply: FullReply) -> Json:
        cut = reply.finish == "length" and not reply.tool_calls
        status = "incomplete" if cut else "completed"
        serial = self.id.removeprefix(self.id_prefix)
        output: list[Json] = []
        if reply.reasoning:
            content = [{"type": "reasoning_text", "text": reply.reasoning}]
            output.append({"type": "reasoning", "id": f"rs_{serial}", "summary": [], "content": content})
        if reply.content or not reply.tool_calls:
            part = {"type": "output_text", "text": reply.content, "annotations": [], "logprobs": []}
            item = {"type": "message", "id": f"msg_{serial}", "role": "assistant", "status": status}
            output.append({**item, "content": [part]})
        for number, call in enumerate(reply.tool_calls):
            item = {"type": "function_call", "id": f"fc_{serial}{number}", "call_id": call.id, "status": "completed"}
            name = self._namespaced.get(call.name, {"name": call.name})
            output.append({**item, **name, "arguments": to_json(call.arguments)})
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        details = {"reason": "max_output_tokens"} if cut else None
        return self._envelope(status) | {"output": output, "usage": usage, "incomplete_details": details}

    def events(self, reply: FullReply) -> Iterator[str]:
        response = self.response(reply)
        yield self.keep_alive()
        for index, item in enumerate(response["output"]):
            empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
            yield self._event("output_item.added", output_index=index, item=item | empty | {"status": "in_progress"})
            place = {"output_index": index, "item_id": item["id"]}
            if item["type"] == "function_call":
                yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
                yield self._event(
                    "function_call_arguments.done", **place, arguments=item["arguments"], name=item["name"]
                )
            else:
                (part,) = item["content"]
                place |= {"content_index": 0}
                yield self._event("content_part.added", **place, part=part | {"text": ""})
                yield self._event(f"{part['type']}.delta", **place, delta=part["text"], logprobs=[])
                yield self._event(f"{part['type']}.done", **place, text=part["text"], logprobs=[])
                yield self._event("content_part.done", **place, part=part)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def keep_alive(self) -> str:
        """Return an event and not a comment, since Codex times the gap between events."""
        response = self._envelope("in_progress")
        created = "" if self._stream_has_begun else self._event("created", response=response)
        self._stream_has_begun = True
        return created + self._event("in_progress", response=response)

    def error_events(self, refusal: Refusal) -> str:
        """Report the error twice. The SDKs raise on the `error` event, and Codex reads `response.failed`."""
        error = self.error(refusal)["error"] | {"code": refusal.code or "server_error"}
        summary = {"code": error["code"], "message": error["message"]}
        opening = self.keep_alive()
        error_event = event(
            {"type": "error", "sequence_number": next(self._sequence_numbers), **summary, "param": None, "error": error}
        )
        # Only the codes in the SDK's list are used here, except for this one, which Codex needs.
        if error["code"] != "context_length_exceeded":
            summary["code"] = "server_error" if refusal.status >= 500 else "invalid_prompt"
        failed_event = self._event("failed", response=self._envelope("failed") | {"error": summary})
        return opening + error_event + failed_event

    def _event(self, kind: str, **fields: object) -> str:
        return event({"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields})

    def _envelope(self, status: str) -> Json:
        """Return a response object with no output yet."""
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self.model,
            "output": [],
            "error": None,
            "store": False,
            "parallel_tool_calls": self.body.get("parallel_tool_calls") is not False,
            "tool_choice": self.body.get("tool_choice") or "auto",
            "tools": [{"type": "function", **spec} for spec in self.body.get("tools") or ()],
        }


def _tool_name(item: Json) -> str:
    """Return the name by which the model knows the tool that a call or a tool choice refers to."""
    parts = get_field(item, "namespace", str, ""), get_field(item, "name", str)
    return ".".join(part for part in parts if part)


def _parse_items(items: list[Json]) -> list[Message]:
    """Turn input items into messages. This API splits one reply into several items, which are joined again here."""
    messages: list[Message] = []
    previous_reply_item = None  # the type of the previous item, if that was part of a reply
    for item in items:
        kind = get_field(item, "type", str, "message")
        if kind in ("function_call", "function_call_output"):
            require_direct_call(item)
        if kind == "function_call_output":
            call_id = get_field(item, "call_id", str, "")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": get_content(item, "output")})
        elif kind not in _REPLY_ITEMS:
            raise BadRequest(f"input of type {kind!r} is not supported")
        elif kind == "message" and get_role(item) != "assistant":
            messages.append({"role": get_role(item), "content": get_content(item, "content")})
        else:
            if not _continues_reply(previous_reply_item, kind):
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            _add_to_reply(messages[-1], kind, item)
        previous_reply_item = kind if messages[-1]["role"] == "assistant" else None
    return messages


def _continues_reply(previous: str | None, kind: str) -> bool:
    if previous is None:
        return False
    return kind == "function_call" or _REPLY_ITEMS.index(kind) > _REPLY_ITEMS.index(previous)


def _add_to_reply(reply: Message, kind: str, item: Json) -> None:
    if kind == "reasoning":
        reply["reasoning_content"] = get_text(item, "content") or get_text(item, "summary")
    elif kind == "message":
        reply["content"] = get_text(item, "content")
    else:
        call = tool_call(get_field(item, "call_id", str), _tool_name(item), get_field(item, "arguments", str))
        reply["tool_calls"].append(call)
