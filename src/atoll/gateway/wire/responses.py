"""OpenAI's Responses, without stored state: each request carries its whole history."""

import time
from collections.abc import Iterator
from itertools import count
from typing import ClassVar

from atoll.core.records import Message
from atoll.gateway.link import Refusal
from atoll.gateway.recorder import FullReply
from atoll.gateway.template import BadRequest, to_json
from atoll.gateway.wire import base
from atoll.gateway.wire.base import Ask, Json, Wire, call, event, limit, objects, only, role, take, text
from atoll.gateway.wire.demands import Demands


class Responses(Wire):
    prefix = "resp_"
    fields: ClassVar[set[str]] = {
        *("instructions", "input", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "text"),
        *("previous_response_id", "conversation", "prompt"),
        *("include", "max_tool_calls", "image"),  # these concern hosted tools and a provider's own encoding of images
    }
    idle: ClassVar[Json] = {"background": False, "truncation": "disabled", "top_logprobs": 0, "context_management": []}

    def read(self, body: Json) -> Ask:
        for key in ("previous_response_id", "conversation", "prompt"):
            if body.get(key):
                raise BadRequest(f"{key!r} is not supported: nothing is stored, so send the whole history as 'input'")
        if "message.output_text.logprobs" in take(body, "include", list, []):
            raise BadRequest(
                "'include' cannot hold \"message.output_text.logprobs\": no log-probabilities are returned"
            )
        self._numbers, self._begun, self._created = count(), False, int(time.time())
        self._namespaced: dict[str, Json] = {}  # the model sees `namespace.name`
        demands = Demands(parallel=take(body, "parallel_tool_calls", bool, True))
        for spec in objects(body, "tools", []):
            only(spec, "type", "function", "namespace")
            if spec.get("type") != "namespace":
                demands.offer(spec)
                continue
            for inner in objects(spec, "tools"):
                only(inner, "type", "function")
                named = {"namespace": take(spec, "name", str), "name": take(inner, "name", str)}
                description = "\n".join(filter(None, (take(each, "description", str, "") for each in (spec, inner))))
                demands.offer(inner | {"name": _name(named), "description": description})
                self._namespaced[_name(named)] = named
        demands.choose_as_openai(body, dict, _name)
        demands.shape(take(body, "text", dict, {}), "format")
        instructions = take(body, "instructions", str, "")
        messages = [{"role": "system", "content": instructions}] if instructions else []
        if isinstance(take(body, "input", (str, list)), str):
            messages.append({"role": "user", "content": body["input"]})
        else:
            messages += _messages(objects(body, "input"))
        return demands.ask(messages, limit(body, "max_output_tokens"))

    def whole(self, reply: FullReply) -> Json:
        cut = reply.finish == "length" and not reply.tool_calls
        status, serial = "incomplete" if cut else "completed", self.id.removeprefix(self.prefix)
        output: list[Json] = []
        if reply.reasoning:
            content = [{"type": "reasoning_text", "text": reply.reasoning}]
            output.append({"type": "reasoning", "id": f"rs_{serial}", "summary": [], "content": content})
        if reply.content or not reply.tool_calls:
            part = {"type": "output_text", "text": reply.content, "annotations": [], "logprobs": []}
            item = {"type": "message", "id": f"msg_{serial}", "role": "assistant", "status": status}
            output.append({**item, "content": [part]})
        for number, made in enumerate(reply.tool_calls):
            item = {"type": "function_call", "id": f"fc_{serial}{number}", "call_id": made.id, "status": "completed"}
            name = self._namespaced.get(made.name, {"name": made.name})
            output.append({**item, **name, "arguments": to_json(made.arguments)})
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        details = {"reason": "max_output_tokens"} if cut else None
        return self._response(status) | {"output": output, "usage": usage, "incomplete_details": details}

    def events(self, reply: FullReply) -> Iterator[str]:
        response = self.whole(reply)
        yield self.waiting()
        for index, item in enumerate(response["output"]):
            empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
            yield self._event("output_item.added", output_index=index, item=item | empty | {"status": "in_progress"})
            at = {"output_index": index, "item_id": item["id"]}
            if item["type"] == "function_call":
                yield self._event("function_call_arguments.delta", **at, delta=item["arguments"])
                yield self._event("function_call_arguments.done", **at, arguments=item["arguments"], name=item["name"])
            else:
                (part,), at = item["content"], at | {"content_index": 0}
                yield self._event("content_part.added", **at, part=part | {"text": ""})
                yield self._event(f"{part['type']}.delta", **at, delta=part["text"], logprobs=[])
                yield self._event(f"{part['type']}.done", **at, text=part["text"], logprobs=[])
                yield self._event("content_part.done", **at, part=part)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def waiting(self) -> str:
        """An event and not a comment, since Codex times the gap between events."""
        response, begun, self._begun = self._response("in_progress"), self._begun, True
        created = "" if begun else self._event("created", response=response)
        return created + self._event("in_progress", response=response)

    def failed(self, refusal: Refusal) -> str:
        """The SDKs raise on the first of these two events, and Codex reads the second."""
        error = self.error(refusal)["error"] | {"code": refusal.code or "server_error"}
        brief, begun = {"code": error["code"], "message": error["message"]}, self.waiting()
        raised = event(
            {"type": "error", "sequence_number": next(self._numbers), **brief, "param": None, "error": error}
        )
        if error["code"] != "context_length_exceeded":  # the one code outside the SDK's list, and Codex needs it
            brief["code"] = "server_error" if refusal.status >= 500 else "invalid_prompt"
        return begun + raised + self._event("failed", response=self._response("failed") | {"error": brief})

    def _event(self, kind: str, **fields: object) -> str:
        return event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    def _response(self, status: str) -> Json:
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


def _name(item: Json) -> str:
    """The name by which the model knows the tool that a call or a choice is of."""
    return ".".join(filter(None, (take(item, "namespace", str, ""), take(item, "name", str))))


def _messages(items: list[Json]) -> list[Message]:
    """One reply is several items, in the order reasoning, message, calls. They are joined again here."""
    messages: list[Message] = []
    order, last = ("reasoning", "message", "function_call"), None
    for item in items:
        kind = take(item, "type", str, "message")
        if kind in ("function_call", "function_call_output"):
            base.direct(item)
        if kind == "function_call_output":
            result = {"tool_call_id": take(item, "call_id", str, ""), "content": base.content(item, "output")}
            messages.append({"role": "tool", **result})
        elif kind not in order:
            raise BadRequest(f"input of type {kind!r} is not supported")
        elif kind == "message" and role(item) != "assistant":
            messages.append({"role": role(item), "content": base.content(item, "content")})
        else:
            if last is None or (kind != "function_call" and order.index(kind) <= order.index(last)):
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            if kind == "reasoning":
                messages[-1]["reasoning_content"] = text(item, "content") or text(item, "summary")
            elif kind == "message":
                messages[-1]["content"] = text(item, "content")
            else:
                made = call(take(item, "call_id", str), _name(item), take(item, "arguments", str))
                messages[-1]["tool_calls"].append(made)
        last = kind if messages[-1]["role"] == "assistant" else None
    return messages
