"""What each API's spelling of a demand comes to."""

import json
from types import SimpleNamespace

import httpx
import pytest

from atoll.gateway.reply_format import ReplyFormat
from atoll.gateway.server import App
from atoll.gateway.wire.chat import Chat
from atoll.gateway.wire.messages import Messages
from atoll.gateway.wire.responses import Responses
from tests.support.chats import SCHEMA, recorded, renderer, user

TOOLS = [{"name": "a"}, {"name": "b"}]
BODIES = {
    Chat: {"messages": [user("hi")], "tools": [{"type": "function", "function": tool} for tool in TOOLS]},
    Responses: {"input": "hi", "tools": TOOLS},
    Messages: {"messages": [user("hi")], "tools": TOOLS},
}
CHAT_B, RESPONSES_B = {"type": "function", "function": {"name": "b"}}, {"type": "function", "name": "b"}
FORMAT = {"type": "json_schema", "name": "reply", "schema": SCHEMA}
ONLY_B, B_ONCE = ReplyFormat(True, ("b",)), ReplyFormat(True, ("b",), parallel=False)


@pytest.mark.parametrize(
    ("api", "fields", "expected"),
    [
        *((api, {}, ReplyFormat()) for api in BODIES),
        (Chat, {"tool_choice": "required"}, ReplyFormat(must_call=True)),
        (Responses, {"tool_choice": "required"}, ReplyFormat(must_call=True)),
        (Messages, {"tool_choice": {"type": "any"}}, ReplyFormat(must_call=True)),
        (Chat, {"tool_choice": CHAT_B}, B_ONCE),
        (Responses, {"tool_choice": RESPONSES_B}, B_ONCE),
        (Messages, {"tool_choice": {"type": "tool", "name": "b"}}, ONLY_B),
        (Messages, {"tool_choice": {"type": "tool", "name": "b", "disable_parallel_tool_use": True}}, B_ONCE),
        (
            Chat,
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CHAT_B]}}},
            ReplyFormat(allowed=("b",)),
        ),
        (Responses, {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [RESPONSES_B]}}, ONLY_B),
        (Chat, {"parallel_tool_calls": False}, ReplyFormat(parallel=False)),
        (Responses, {"parallel_tool_calls": False}, ReplyFormat(parallel=False)),
        (Chat, {"tools": [{"function": {"name": "a", "strict": True}}, CHAT_B]}, ReplyFormat(strict=("a",))),
        (Messages, {"tools": [{"name": "a", "strict": True}, {"name": "b"}]}, ReplyFormat(strict=("a",))),
        (
            Responses,
            {"tools": [{"type": "namespace", "name": "n", "tools": [{"name": "a", "strict": True}]}]},
            ReplyFormat(strict=("n.a",)),
        ),
        (Responses, {"tools": [{"name": "a", "strict": True}], "tool_choice": "none"}, ReplyFormat()),
        (Chat, {"response_format": {"type": "json_object"}}, ReplyFormat(schema={"type": "object"})),
        (Responses, {"text": {"format": {"type": "json_object"}}}, ReplyFormat(schema={"type": "object"})),
        (Chat, {"response_format": {"type": "json_schema", "json_schema": FORMAT}}, ReplyFormat(schema=SCHEMA)),
        (Responses, {"text": {"format": FORMAT}}, ReplyFormat(schema=SCHEMA)),
        (Messages, {"output_config": {"format": FORMAT}}, ReplyFormat(schema=SCHEMA)),
        (Messages, {"output_format": FORMAT}, ReplyFormat(schema=SCHEMA)),
    ],
)
def test_a_demand_is_read(api, fields, expected):
    assert api(BODIES[api] | fields).request.reply_format == expected


@pytest.mark.parametrize("instructions", ["", "Be brief."])
def test_the_model_is_shown_the_schema(instructions):
    body = {"input": "hi", "instructions": instructions, "text": {"format": FORMAT | {"description": "A plan."}}}
    system, question = Responses(body).request.messages
    assert system["role"] == "system" and question == user("hi")
    assert system["content"].startswith(instructions) and "A plan." in system["content"]
    assert json.loads(system["content"].splitlines()[-1]) == SCHEMA


def test_a_failed_result_says_so():
    results = [{"type": "tool_result", "tool_use_id": "a", "content": "gone", "is_error": bad} for bad in (True, False)]
    assert [each["content"] for each in Messages({"messages": [user(results)]}).request.messages] == [
        "error: gone",
        "gone",
    ]


@pytest.mark.parametrize(("thinks", "status"), [(False, 200), (True, 400)])
async def test_a_request_may_repeat_the_recipes_template_options(thinks, status):
    policy, _, _ = recorded(renderer("qwen3", enable_thinking=False), ["ok"])
    client = SimpleNamespace(may_fetch=False, open=lambda _: (policy._recorder, policy._turn_sampler.sample))
    body = {"messages": [user("hi")], "chat_template_kwargs": {"enable_thinking": thinks}}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(App(lambda _: client, 1))) as http:
        assert (await http.post("http://gateway/v1/chat/completions", json=body)).status_code == status
