"""Replies, whole and streamed, validate strictly against the SDKs' own types."""

import json

import pytest
from anthropic import types as anthropic
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from atoll.gateway.link import Refusal
from atoll.gateway.wire.responses import Responses
from tests.support.chats import BASH, FAMILIES, SCHEMA, user

pytestmark = pytest.mark.asyncio(loop_scope="session")
QWEN = FAMILIES["qwen3"]
NAMESPACE = {"type": "namespace", "name": "n", "description": "More.", "tools": [{"type": "function", "name": "a"}]}
APIS = {
    "chat/completions": (
        {"messages": [user("hi")], "tools": [BASH], "stop": "Result", "stream_options": {"include_usage": True}},
        ChatCompletion,
        ChatCompletionChunk,
    ),
    "responses": (
        {
            "input": "hi",
            "tools": [{"type": "function", **BASH["function"]}, {"name": "bare"}, NAMESPACE],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "bash"}]},
        },
        Response,
        ResponseStreamEvent,
    ),
    "messages": (
        {"messages": [user("hi")], "tools": [{"name": "bash", "input_schema": SCHEMA}], "stop_sequences": ["Result"]},
        anthropic.Message,
        anthropic.RawMessageStreamEvent,
    ),
}
REPLIES = {
    "text": "Done.",
    "calls": QWEN.says(f"Looking.\n{QWEN.call % 'ls'}\n{QWEN.call % 'pwd'}"),
    "cut": "word " * 400,
    "stopped": "Act. Result: none",
}


def validate(kind, text):
    """`text` is a JSON body, or a stream of them."""
    bodies = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: {")] or [text]
    for body in map(json.loads, bodies):
        TypeAdapter(kind).validate_python(body, strict=True)


@pytest.mark.parametrize("route", APIS)
@pytest.mark.parametrize("reply", REPLIES)
async def test_a_reply_fits_the_sdks_type(served, route, reply):
    body, whole, event = APIS[route]
    async with served(lambda _: REPLIES[reply]) as s:
        validate(whole, (await s.http.post(route, json=body)).text)
        validate(event, (await s.http.post(route, json=body | {"stream": True})).text)


@pytest.mark.parametrize("refusal", [Refusal(500, None, "a fault"), Refusal(400, "turn_limit_reached", "no more")])
async def test_an_error_in_a_stream_fits_the_sdks_type(refusal):
    validate(ResponseStreamEvent, Responses({"input": "hi"}).error_events(refusal))


async def test_the_other_routes_fit_the_sdks_types(served):
    async with served([]) as s:
        for kind in (Model, anthropic.ModelInfo):
            kind.model_validate_json((await s.http.get("models/policy")).text, strict=True)
        counted = await s.http.post("messages/count_tokens", json=APIS["messages"][0])
        validate(anthropic.MessageTokensCount, counted.text)
        validate(anthropic.ErrorResponse, (await s.http.post("messages", json={})).text)
