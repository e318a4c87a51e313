import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.errors import EpisodeFailure
from atoll.core.sandbox import Needs
from atoll.gateway.template import BadRequest
from atoll.gateway.wire.chat import Chat
from atoll.gateway.wire.messages import Messages
from atoll.gateway.wire.responses import Responses
from atoll.sandbox.limits import Limits
from atoll.sandbox.local import Sandboxes
from tests.support.chats import BASH, recorded, user

on_the_worker = pytest.mark.asyncio(loop_scope="session")
HI = {"messages": [user("hi")]}


class Hang:
    """A script that never answers, and says when it was asked and when it was aborted."""

    def __init__(self):
        self.asked, self.aborted = asyncio.Event(), asyncio.Event()

    async def __call__(self, _):
        self.asked.set()
        try:
            await asyncio.Future()
        finally:
            self.aborted.set()


@on_the_worker
async def test_the_episodes_tools_sandbox_and_answer(served):
    async with Sandboxes("virtual", Limits(), Needs()) as pool, pool.open() as sandbox, served(["a"], sandbox) as s:
        assert (await s.http.get("episode/tools")).json() == {"tools": [BASH]}
        called = await s.http.post("episode/call", json={"name": "bash", "arguments": '{"command": "ls"}'})
        assert called.json() == {"text": "bash ran ls", "done": False}
        # What the model wrote is run and graded, and is never a bad request that fails the agent.
        assert (await s.http.post("episode/run", json={"command": "echo a\0b"})).json()["output"] == "ab\n"
        (await s.http.put("episode/file", params={"path": "a/b c"}, content=b"\xff\x00")).raise_for_status()
        assert (await s.http.get("episode/file", params={"path": "a/b c"})).content == b"\xff\x00"
        ran = (await s.http.post("episode/run", json={"command": "ls a; exit 3"})).json()
        assert ran == {"exit_code": 3, "output": "b c\n", "timed_out": False, "truncated": False}
        assert (await s.http.get("episode/file", params={"path": "missing"})).status_code == 404
        assert (await s.http.post("episode/run", json={"command": "ls", "timeout": -1})).status_code == 400
        await s.http.post("episode/submit", json={"answer": "42"})
        await s.http.post("chat/completions", json=HI)
    assert (s.policy.answer, s.policy.failure) == ("42", None)


@on_the_worker
async def test_a_sandbox_fault_fails_the_episode_even_if_the_agent_goes_on(served):
    class Broken:
        async def run(self, command, timeout):
            raise EpisodeFailure("sandbox", "it is gone")

    async with served([], Broken()) as s:
        assert (await s.http.post("episode/run", json={"command": "ls"})).status_code == 500
    assert str(s.policy.failure) == "sandbox: it is gone"
    async with served([]) as s:
        assert (await s.http.post("episode/run", json={"command": "ls"})).status_code == 404
    assert s.policy.failure is None


@on_the_worker
async def test_bad_requests_are_refused_and_sample_nothing(served):
    async def chunks():
        for _ in range(17):
            yield b" " * 2**16

    async with served([]) as s:
        for content, status, words in [
            (b"{", 400, "not valid JSON"),
            (b"[]", 400, "JSON object"),
            (b'{"messages": ' + b"[" * 100_000, 400, "recursion limit"),
            (b'{"messages": [{"role": "user", "content": 3}]}', 400, "'content' must be a string or a list"),
            (b" " * (2**20 + 1), 413, "gateway.max_request_mb"),
            (chunks(), 413, "gateway.max_request_mb"),
        ]:
            response = await s.http.post("chat/completions", content=content)
            assert response.status_code == status and words in response.json()["error"]["message"]
        assert (await s.http.post("embeddings", json={})).status_code == 404
        assert (await s.http.post("chat/completions", json=HI, headers={"x-atoll-kind": "x"})).status_code == 400
        assert (await s.http.get("models", headers={"authorization": "Bearer wrong"})).status_code == 401
    assert not s.sampler.requests and s.policy.failure is None


@on_the_worker
async def test_a_header_marks_a_summary(served):
    async with served(["notes"]) as s:
        await s.http.post("chat/completions", json=HI, headers={"X-Atoll-Kind": "summary"})
    assert (s.episode.turns[0].kind, s.policy.answer) == ("summary", "")


@on_the_worker
async def test_a_lost_reply_is_not_trained(served):
    async with served(["lost", "kept"], max_turns=1) as s:
        for _ in range(2):
            (await s.http.post("chat/completions", json=HI)).raise_for_status()
    assert [(turn.text, turn.used) for turn in s.episode.turns] == [("lost", False), ("kept", True)]


@on_the_worker
@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_aborts_the_sampling(served, stream):
    async with served(hang := Hang()) as s:
        request = asyncio.create_task(s.http.post("chat/completions", json={**HI, "stream": stream}))
        await hang.asked.wait()
        request.cancel()
        await hang.aborted.wait()
    assert not s.episode.turns and s.policy.failure is None


@on_the_worker
async def test_the_end_of_an_episode_aborts_its_calls_and_keeps_its_turns(served):
    hang, requests = Hang(), []

    async def agent():
        async with served(["first", hang("")]) as s:
            await s.http.post("chat/completions", json=HI)
            reader, writer = await asyncio.open_connection(s.endpoint.host, s.endpoint.port)
            body = json.dumps({"messages": [user("more")]})
            head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {s.endpoint.key}"
            writer.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
            requests.append((s, reader, writer))
            await asyncio.Future()

    task = asyncio.create_task(agent())
    await hang.asked.wait()
    task.cancel()
    await asyncio.wait([task])
    ((s, reader, writer),) = requests
    assert hang.aborted.is_set() and [turn.text for turn in s.episode.turns] == ["first"]
    assert b"401" in await reader.readline()
    writer.close()


def bodies():
    """A valid request for each API, as (wire, body)."""
    call = {"name": "bash", "arguments": "{}"}
    chat = [user([{"type": "text", "text": "a"}]), {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]}]
    yield Chat, {"messages": [*chat, {"role": "tool", "content": "b"}], "tools": [BASH], "stop": ["x"], "max_tokens": 9}
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": "b"},
    ]
    tools = [{"type": "namespace", "name": "n", "tools": [{"type": "function", **BASH["function"]}]}]
    yield Responses, {"input": [user("a"), *items], "tools": tools, "text": {}, "instructions": "c"}
    blocks = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "1", "name": "bash", "input": {}}]
    messages = [
        user("a"),
        {"role": "assistant", "content": blocks},
        user([{"type": "tool_result", "tool_use_id": "1"}]),
    ]
    yield Messages, {"messages": messages, "tools": [{"name": "bash", "input_schema": {}}], "tool_choice": {}}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(("wire", "body"), list(bodies()), ids=["chat", "responses", "messages"])
async def test_any_wrong_value_anywhere_is_served_or_a_bad_request(wire, body):
    body, outcomes = json.loads(json.dumps(body)), set()
    reply = "<tool_call>bash<arg_key>command</arg_key><arg_value>1</arg_value></tool_call>"
    for parent, key in list(places(body)):
        right = parent[key]
        for parent[key] in (None, True, -1, "", "x", [], [1], [{}], {}, {"a": 1}, {"anyOf": 1}):
            try:
                request = wire(body)
                policy = recorded("qwen3", [reply])[0]
                outcomes.add(
                    bool(list(request.events(await policy.chat(request.request.messages, request.request.tools))))
                )
            except BadRequest:
                outcomes.add("refused")
        parent[key] = right
    assert outcomes == {True, "refused"}


@given(st.text())
def test_no_text_can_break_out_of_an_event(text):
    reply = asyncio.run(recorded("smollm2", [text + "\n\ndata: [DONE]\n\n"])[0].chat([user("hi")]))
    first = next(Chat(HI).events(reply))
    assert first.count("\n") == 2 and json.loads(first[6:])["choices"][0]["delta"]["content"] == reply.content
