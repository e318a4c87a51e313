import asyncio
import json
import subprocess
import sys
import time
from email.utils import formatdate

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.algorithms.taste import read_score
from atoll.core import endpoints
from atoll.core.endpoints import EndpointSettings, Models, Unanswered, retry_after
from tests.support.judges import endpoint


@pytest.fixture
async def judges(tmp_path, monkeypatch):
    monkeypatch.setattr(endpoints, "BACKOFF", 0.001)
    monkeypatch.setattr(endpoints, "DOWN_SECONDS", 3600)
    async with httpx.AsyncClient(timeout=None, verify=False) as http:

        def make(*servers, read=read_score, **keys):
            models = [EndpointSettings(name=f"m{n}", url=each.url, **keys) for n, each in enumerate(servers)]
            return Models(models, http, read, tmp_path / "cache")

        yield make


@pytest.mark.parametrize(
    ("api", "path", "header", "value"),
    [
        ("openai", "/v1/chat/completions", "authorization", "Bearer k-1"),
        ("anthropic", "/v1/messages", "x-api-key", "k-1"),
    ],
)
async def test_a_key_goes_only_where_it_was_named_for(judges, monkeypatch, api, path, header, value):
    monkeypatch.setenv(f"{api.upper()}_API_KEY", "the provider's")
    monkeypatch.setenv("MINE", "k-1\n")
    with endpoint("Score: 4") as server:
        assert await judges(server, api=api).ask("s", "a") == "4"
        await judges(server, api=api, key_variable="MINE", options={"temperature": 0}).ask("s", "a")
    bare, keyed = server.calls
    assert (bare.path, bare.headers[header], keyed.headers[header], keyed.body["temperature"]) == (path, None, value, 0)


@pytest.mark.parametrize(
    ("fault", "tries", "rests", "told"),
    [
        ((500, {}, "oops"), 3, True, "HTTP 500: oops"),
        ((529, {}, ""), 3, True, "HTTP 529"),
        ((429, {}, ""), 3, True, "HTTP 429"),
        ((429, {"retry-after": "9999"}, ""), 1, True, "HTTP 429"),
        ((429, {}, '{"error": {"code": "insufficient_quota"}}'), 1, True, "insufficient_quota"),
        ((503, {"x-should-retry": "false"}, ""), 1, True, "HTTP 503"),
        ((401, {}, ""), 1, True, "HTTP 401"),
        ((307, {"location": "/elsewhere"}, ""), 1, True, "HTTP 307"),
        ((400, {}, "too long"), 1, False, "too long"),
        ((200, {}, "<html>"), 1, False, "not in the format"),
        ((200, {}, "[" * 100_000), 1, False, "not in the format"),
        ((200, {}, " " * 2_000_000), 1, False, "over 1 MB"),
        ((200, {}, '{"choices": [{"message": {"content": "5"}, "finish_reason": "length"}]}'), 1, False, "cut short"),
        ((200, {}, '{"choices": [{"message": {"content": null}}]}'), 1, False, "no reply"),
        ("Lovely.", 1, False, "Score: N"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_fault_is_retried_if_that_can_help_and_then_the_next_model_is_asked(judges, fault, tries, rests, told):
    with endpoint(fault) as first, endpoint("Score: 2", (400, {}, "no")) as second:
        models = judges(first, second)
        assert (await models.ask("s", "a"), len(first.calls)) == ("2", tries)
        with pytest.raises(Unanswered, match=f"m0: .*{told}.*; m1: HTTP 400: no"):
            await models.ask("s", "b")
        assert len(first.calls) == tries * (1 if rests else 2)


async def test_an_endpoint_that_hangs_or_is_gone_is_given_up_and_later_tried_again(judges, monkeypatch):
    with endpoint(None) as server, pytest.raises(Unanswered, match=r"no reply in 0\.05 s"):
        await judges(server, timeout=0.05).ask("s", "a")
    monkeypatch.setattr(endpoints, "DOWN_SECONDS", 0)
    with endpoint((500, {}, ""), "3") as server:
        models = judges(server, retries=0)
        with pytest.raises(Unanswered):
            await models.ask("s", "a")
        assert await models.ask("s", "a") == "3"
        server.script = lambda call: call.missing  # it drops the connection
        server.handle_error = lambda *_: None
        with pytest.raises(Unanswered, match="disconnected"):
            await models.ask("s", "b")


async def test_a_rate_limit_holds_back_every_call_for_as_long_as_it_asks(judges):
    with endpoint((429, {"retry-after": "0.3"}, ""), "5") as limited, endpoint("1") as spare:
        models = judges(limited, spare)
        first = asyncio.create_task(models.ask("s", "a"))
        while not models._endpoints[0]._rate_limited_until:
            await asyncio.sleep(0.001)
        assert [await models.ask("s", "b"), await first] == ["5", "5"]
    assert not spare.calls and all(call.at >= limited.calls[0].at + 0.3 for call in limited.calls[1:])


def test_retry_after_in_each_form():
    assert retry_after(httpx.Headers({"retry-after-ms": "250", "retry-after": "1"})) == 0.25
    assert 3000 < retry_after(httpx.Headers({"retry-after": formatdate(time.time() + 3600, usegmt=True)})) <= 3600


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126)) | st.floats().map(str) | st.just("9" * 999))
def test_any_retry_after_is_a_bounded_wait(value):
    assert 0 <= retry_after(httpx.Headers({"retry-after": value})) <= 86_400


async def test_a_question_is_asked_once_even_at_the_same_time_or_after_a_kill(judges, tmp_path):
    with endpoint(lambda call: call.text) as server:
        models = judges(server)
        assert await asyncio.gather(*(models.ask("s", text) for text in "1212")) == [*"1212"]
        (tmp_path / "cache").write_bytes((tmp_path / "cache").read_bytes() + b'\n["cut')
        assert [await judges(server).ask("s", text) for text in "1233"] == [*"1233"] and len(server.calls) == 3
        await judges(server).ask("another rubric", "1")
        assert len(server.calls) == 4


async def test_a_key_is_in_no_error_and_no_answer(judges, monkeypatch):
    monkeypatch.setenv("MINE", "sk-secret")
    with endpoint("use sk-secret", (401, {}, "x" * 195 + "sk-secret")) as server:
        models = judges(server, key_variable="MINE", read=str)
        assert await models.ask("s", "a") == "use $MINE"
        with pytest.raises(Unanswered, match=r"x\$MINE"):
            await models.ask("s", "b")
        monkeypatch.setenv("MINE", "sk-\nsecret")
        with pytest.raises(Unanswered, match=r"^m0: MINE has characters that no key has$"):
            await judges(server, key_variable="MINE").ask("s", "b")


@pytest.mark.slow
async def test_atoll_serve_answers_in_both_formats(tmp_path, monkeypatch):
    command = [sys.executable, "-m", "atoll", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--temperature", "0"]
    monkeypatch.setenv("MINE", "the-key")
    with subprocess.Popen([*command, "--precision", "fp32", "--key", "the-key"], stdout=subprocess.PIPE) as process:
        try:
            url = process.stdout.readline().split()[-1].decode() + "/v1"
            async with httpx.AsyncClient(timeout=None) as http:

                def ask(**keys):
                    models = Models(
                        [EndpointSettings(name="m", url=url, timeout=500, **keys)], http, str, tmp_path / "c"
                    )
                    return models.ask("Be brief.", "What is the capital of France?")

                for api in ("openai", "anthropic"):
                    with pytest.raises(Unanswered, match="HTTP 401"):
                        await ask(api=api)
                    with pytest.raises(Unanswered, match="cut short"):
                        await ask(api=api, key_variable="MINE", options={"max_tokens": 1})
                    assert "Paris" in await ask(api=api, key_variable="MINE")
        finally:
            process.terminate()
    assert len([json.loads(line) for line in (tmp_path / "c").read_text().strip().splitlines()]) == 2
