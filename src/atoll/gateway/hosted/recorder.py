"""Turn an agent's messages into a Chat Completions request, and recognise the replies that it sends back."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from atoll.core.errors import LimitReached
from atoll.core.images import Image, images_of, parts_of, text_of
from atoll.core.records import Message, Tool, TurnKind
from atoll.gateway.hosted.model import CHARACTERS_PER_TOKEN
from atoll.gateway.hosted.turns import HostedTurn, wire_call
from atoll.gateway.recorder import FullReply, SampleTurn, error_messages, extend_digest
from atoll.gateway.reply_format import ReplyFormat
from atoll.gateway.turn_sampler import PendingTurn


class _Returned(NamedTuple):
    """A reply that the agent was given."""

    turn: int  # its place in the episode
    sent: list[Message]  # what replaces it when it is echoed: any retries that were hidden, and then the reply


class _History(NamedTuple):
    sent: list[Message]  # in the API's form
    echoed: list[int]  # the turns whose replies it has
    new: list[Message]  # the agent's messages since the last of those
    digest: str


class HostedRecorder:
    """Makes the model calls of one episode, as `Recorder` does."""

    template_options = None  # the template is the server's, and only `hosted.options` reach it

    def __init__(self) -> None:
        self._replies: dict[str, _Returned] = {}  # by the digest of a history that ends with the reply
        self._characters_per_token: float = CHARACTERS_PER_TOKEN

    def count(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> int:
        """Estimate the prompt's tokens, from the server's count for the episode's latest request."""
        return round(_characters(messages, tools) / self._characters_per_token)

    async def chat(
        self,
        sample: SampleTurn,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        kind: TurnKind,
        max_tokens: int | None,
        stop: Sequence[str] = (),
        retries: int = 0,
        reply_format: ReplyFormat | None = None,
    ) -> FullReply:
        """Get the next reply. With `retries`, a tool call that cannot be run is answered here with the error."""
        reply_format = reply_format or ReplyFormat()
        history = self._read(messages)
        fields = _format_fields(tools, reply_format)
        pending = PendingTurn(
            parent=None,
            shared=0,
            new_ids=[],
            kind=kind,
            max_tokens=max_tokens,
            stop=list(stop),
            digest=history.digest + json.dumps(fields),
            echoed=history.echoed,
            retries=None,
            reasoning="none",
            messages=history.new,
            tools=list(tools),
            must_call=reply_format.must_call,
            one_call=not reply_format.parallel,
        )
        hidden: list[Message] = []  # the broken calls so far, each with its errors
        for _ in range(retries + 1):
            try:
                turn = await sample(replace(pending, body={"messages": history.sent + hidden, **fields}))
            except LimitReached:
                if not hidden:
                    raise
                break
            assert isinstance(turn, HostedTurn)
            parsed = turn.reply
            errors = error_messages(parsed.calls, tools) if retries else []
            if not errors:
                sent = [*hidden, turn.message]
                break
            parsed = parsed._replace(calls=[])  # the caller gets this if no retry follows
            sent = [*hidden, {"role": "assistant", "content": parsed.content}]
            hidden += [turn.message, *errors]
            pending = replace(pending, retries=turn.index, messages=errors, tools=None)

        assert isinstance(turn, HostedTurn)
        self._replies[extend_digest(history.digest, parsed.to_message())] = _Returned(turn.index, sent)
        if turn.usage["prompt_tokens"]:
            self._characters_per_token = _characters(messages, tools) / turn.usage["prompt_tokens"]
        return FullReply(
            message=parsed.to_message(),
            content=parsed.content,
            reasoning=parsed.reasoning,
            tool_calls=parsed.calls,
            finish="length" if turn.cut else "stop",
            prompt_tokens=turn.usage["prompt_tokens"] or self.count(messages, tools),
            completion_tokens=turn.usage["completion_tokens"],
            stop=turn.stop,
        )

    def _read(self, messages: Sequence[Message]) -> _History:
        sent: list[Message] = []
        echoed: list[int] = []
        new: list[Message] = []
        digest = ""
        for message in messages:
            digest = extend_digest(digest, message)
            returned = self._replies.get(digest)
            if not returned:
                new.append({key: value for key, value in message.items() if value or key == "content"})
                continue
            *hidden, reply = returned.sent
            if "tool_calls" in reply:  # the results have the agent's ids, which it may have changed
                pairs = zip(reply["tool_calls"], message["tool_calls"], strict=True)
                reply = reply | {"tool_calls": [call | {"id": echo.get("id") or call["id"]} for call, echo in pairs]}
            sent += [*_to_wire(new), *hidden, reply]
            echoed.append(returned.turn)
            new = []
        return _History(sent + _to_wire(new), echoed, new, digest)


def _to_wire(messages: list[Message]) -> list[Message]:
    sent: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if not are_results:
            sent += [_wire_message(message) for message in run]
            continue
        images = []
        for result in run:
            content = result.get("content")
            sent.append({"role": "tool", "tool_call_id": result.get("tool_call_id", ""), "content": text_of(content)})
            images += images_of(content)
        if images:  # the API takes only text as a tool's result
            sent.append({"role": "user", "content": [_block(image) for image in images]})
    return sent


def _wire_message(message: Message) -> Message:
    content = message.get("content")
    blocks = [_block(part) for part in parts_of(content)] if images_of(content) else None
    sent: Message = {"role": message["role"], "content": blocks or text_of(content)}
    if message.get("tool_calls"):
        sent["tool_calls"] = [
            wire_call(call.get("id") or "", call["function"]["name"], call["function"]["arguments"])
            for call in message["tool_calls"]
        ]
    return sent


def _block(part: str | Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.uri}}


def _format_fields(tools: Sequence[Tool], reply_format: ReplyFormat) -> dict[str, Any]:
    """Return the request's fields for the tools, and for any constraint on the reply."""
    fields: dict[str, Any] = {}
    for tool in tools:
        function = tool["function"]
        if reply_format.allowed is None or function["name"] in reply_format.allowed:
            strict = {"strict": True} if function["name"] in reply_format.strict else {}
            fields.setdefault("tools", []).append({"type": "function", "function": function | strict})
    if reply_format.must_call:
        fields["tool_choice"] = "required"
    if reply_format.schema == {"type": "object"}:
        fields["response_format"] = {"type": "json_object"}
    elif reply_format.schema is not None:
        json_schema = {"name": "reply", "schema": reply_format.schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    return fields


def _characters(messages: Sequence[Message], tools: Sequence[Tool]) -> int:
    return len(repr([list(messages), list(tools)]))
