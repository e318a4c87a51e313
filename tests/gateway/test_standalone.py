import asyncio
import gc
from contextlib import asynccontextmanager

import httpx
import pytest

from atoll.core.agent import Endpoint
from atoll.core.errors import UserError
from atoll.core.records import Turn
from atoll.gateway import server, standalone
from atoll.gateway.gateway import GatewaySettings, listen
from tests.gateway.test_wire import ERRORS, Chat, Messages, Responses
from tests.support.chats import budget, renderer, user
from tests.support.scripted import ScriptedSampler


@asynccontextmanager
async def alone(script, key=None, opening=()):
    chat, url = renderer("qwen3"), asyncio.Future()
    sampler, limits = ScriptedSampler(chat, script), budget(max_turns=1, temperature=0.7)
    task = asyncio.create_task(
        standalone.serve(chat, sampler, GatewaySettings(), limits, key=key, ready=url.set_result, opening=opening)
    )
    try:
        async with httpx.AsyncClient(base_url=await url, verify=False) as http:
            yield http, sampler
    finally:
        task.cancel()
        await asyncio.wait([task])


def post(http, text="hi", headers=None, **options):
    return http.post("/v1/chat/completions", json={"messages": [user(text)], **options}, headers=headers)


async def test_each_request_has_a_fresh_seed_and_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(standalone, "MEMORY_TOKENS", 1000)
    async with alone(lambda _: "standing alone") as (http, sampler):
        for number in range(40):
            (await post(http, str(number % 2))).raise_for_status()
        gc.collect()
        assert 0 < sum(type(kept) is Turn and kept.text == "standing alone" for kept in gc.get_objects()) <= 12
    assert len({request.seed for request in sampler.requests}) == 40


async def test_without_a_recipe_a_request_may_choose_how_to_sample():
    async with alone(lambda _: "ok") as (http, sampler):
        statuses = [(await post(http, temperature=value)).status_code for value in (None, 0, -1)]
    assert statuses == [200, 200, 400] and [request.temperature for request in sampler.requests] == [0.7, 0]


async def test_a_key_is_checked():
    async with alone(lambda _: "ok", key="secret") as (http, _):
        statuses = [(await post(http, headers={"x-api-key": key})).status_code for key in ("", "wrong", "secret")]
    assert statuses == [401, 401, 200]


async def test_a_key_is_required_off_loopback(monkeypatch):
    monkeypatch.setattr(standalone, "listen", lambda *_: listen("127.0.0.1", 0))
    monkeypatch.setattr("socket.socket.getsockname", lambda _: ("0.0.0.0", 1))
    with pytest.raises(UserError, match="set an API key"):
        await standalone.serve(
            renderer("qwen3"), None, GatewaySettings(host="0.0.0.0"), budget(), key=None, ready=print
        )


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
async def test_a_slow_stream_is_kept_alive_to_its_reply_or_its_error(monkeypatch, kind):
    wire, beats, outcomes = getattr(server, kind.__name__), asyncio.Queue(), ["ok", OSError("late fault")]
    waiting = wire.keep_alive
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.001)
    monkeypatch.setattr(wire, "keep_alive", lambda self: beats.put_nowait(None) or waiting(self))

    async def after_three_beats(_):
        for _ in range(beats.qsize() + 3):
            await beats.get()
        return outcomes.pop(0)

    async with (
        alone(after_three_beats) as (http, _),
        kind(Endpoint("127.0.0.1", http.base_url.port, "any"), True) as api,
    ):
        assert (await api.ask())[1] == "ok"
        api.history.append(user("more"))
        with pytest.raises(ERRORS, match="late fault"):
            await api.ask()


@pytest.mark.parametrize(
    ("headers", "key", "status"),
    [
        ({"host": "pages.test:8000"}, None, 403),
        ({"origin": "https://pages.test"}, None, 403),
        ({"origin": "null"}, None, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:3000"}, None, 200),
        ({"host": "proxy.test", "x-api-key": "k"}, "k", 200),
    ],
)
async def test_without_a_key_no_web_page_can_use_it(headers, key, status):
    async with alone(lambda _: "ok", key) as (http, sampler):
        assert (await post(http, headers=headers)).status_code == status
    assert len(sampler.requests) == (status == 200)


async def test_a_runs_examples_come_before_a_request_that_has_no_opening_of_its_own():
    examples = [user("an example"), {"role": "assistant", "content": "its reply"}]
    opening = [{"role": "system", "content": "Be brief."}, *examples]
    own = {"role": "system", "content": "Mine."}
    async with alone(["ok"] * 4, opening=opening) as (http, sampler):
        for start in ([], opening, examples, [own]):
            (await http.post("/v1/chat/completions", json={"messages": [*start, user("hi")]})).raise_for_status()
    prompts = [renderer("qwen3").decode(request.prompt_ids) for request in sampler.requests]
    assert [prompt.count("an example") for prompt in prompts] == [1, 1, 1, 0]
    assert prompts[0] == prompts[1] and "Be brief." not in prompts[2]
