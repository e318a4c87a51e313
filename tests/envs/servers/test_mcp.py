import asyncio

import pytest

from atoll.agents.function import FunctionSettings
from atoll.config.load import load
from atoll.core.environment import Grade
from atoll.core.errors import Crash, EpisodeFailure
from atoll.envs.base import Context
from atoll.envs.servers.settings import McpSettings
from tests.support.outside import ROOT, Trial
from tests.support.servers import MCP, RED, episode, serving, task, wait_until_gone

pytestmark = pytest.mark.slow
KEYS = {"reset": "setup", "verifier": "score", "hide": ["number"]}
WANTED = {"wanted": ["a", "b", "c", "d"]}


@pytest.fixture(scope="module")
def url():
    with serving(MCP) as url:
        yield f"{url}/mcp"


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_an_episode(url, transport):
    settings = McpSettings(**KEYS, **({"url": url} if transport == "http" else {"command": MCP}))
    async with episode(settings, reset={"first": "a"}, verify=WANTED) as session:
        assert session.messages == [{"role": "user", "content": "Go.\nThe page is ready."}]
        assert [tool["function"]["name"] for tool in session.tools] == ["write", "finish", "look", "fault"]
        for hidden in ("setup", "score", "number"):
            assert "there is no tool named" in (await session.call(hidden, {})).text
        deep = []
        for _ in range(300):
            deep = [deep]
        for bad in ({}, {"word": 4}, {"word": "\ud800"}, {"word": float("nan")}, {"word": deep}, {"word": "x" * 5**10}):
            assert (await session.call("write", bad)).text.startswith("error")
        assert [(await session.call("write", {"word": word})).text for word in "bc"] == ["a b", "a b c"]
        seen = await session.call("look", {"screen": RED.png.hex()})
        assert (seen.text, list(seen.images), seen.done) == ("the screen", [RED], False)
        assert (await session.call("finish", {})).done and (await session.call("write", {"word": "d"})).done
        assert await session.grade("so", None) == Grade(0.75, {"feedback": "you said so"})
        with pytest.raises(EpisodeFailure, match="over 32 MB"):
            session.done = False
            await session.call("fault", {"kind": "flood"})


async def test_sessions_are_kept_apart_and_wait_for_room(url):
    async def play(words):
        async with environment.open(task(verify=WANTED)) as session:
            for word in words:
                await session.call("write", {"word": word})
            return (await session.grade("", None)).reward

    async with McpSettings(url=url, sessions=4, **KEYS).start(Context(8)) as environment:
        assert await asyncio.gather(*map(play, ["", "a", "bc", "abd", "abcd"])) == [0, 0.25, 0.5, 0.75, 1]


async def test_a_server_with_no_handshake():
    async with episode(
        McpSettings(command=["env", "NO_HANDSHAKE=1", *MCP, "{port}"], **KEYS), verify=WANTED
    ) as session:
        await session.call("write", {"word": "a"})
        assert (session.client.protocol_version, (await session.grade("", None)).reward) == ("2026-07-28", 0.25)


async def test_what_a_verifier_may_return(url):
    settings = McpSettings(url=url, **KEYS)
    async with episode(settings, verifier="number", verify={"value": "0.5"}) as session:
        assert await session.grade("", None) == Grade(0.5)
    value = '{"reward": 0, "expected": "dark", "found": [1], "other": 2}'
    async with episode(settings, verifier="number", verify={"value": value}) as session:
        assert await session.grade("", None) == Grade(0.0, {"expected": "dark", "found": "[1]"})
    for verify, message in [({"value": "good"}, "must give a number"), ({"value": "1/0"}, "number failed")]:
        with pytest.raises(Crash, match=f"grader: .*{message}"):
            async with episode(settings, verifier="number", verify=verify) as session:
                await session.grade("", None)
    with pytest.raises(EpisodeFailure, match="outage: no judge") as failure:
        async with episode(settings, verifier="number", verify={"value": '{"outage": "no judge"}'}) as session:
            await session.grade("", None)
    assert not isinstance(failure.value, Crash)


async def test_a_stdio_server_that_dies_costs_its_own_episode_and_leaves_nothing():
    async with McpSettings(command=MCP, **KEYS).start(Context(2)) as environment:
        async with environment.open(task(verify=WANTED)) as sibling:
            pids = (await sibling.call("fault", {"kind": "spawn"})).text.split()
            with pytest.raises(EpisodeFailure, match=r"(?s)environment: .*out of luck"):
                async with environment.open(task()) as session:
                    await session.call("fault", {"kind": "die"})
            assert (await sibling.grade("", None)).reward == 0
        wait_until_gone(pids)


async def test_a_frozen_http_server_is_replaced():
    async with McpSettings(command=[*MCP, "{port}"], **KEYS).start(Context(2)) as environment:
        with pytest.raises(EpisodeFailure, match="timeout: the server did not answer fault"):
            async with environment.open(task()) as session:
                pids = (await session.call("fault", {"kind": "spawn"})).text.split()
                short = session.settings.model_copy(update={"call_timeout": 1})
                session.settings = environment._shared.settings = short
                await session.call("fault", {"kind": "freeze"})
        async with environment.open(task()) as session:
            assert (await session.call("write", {"word": "a"})).text == "a"
        wait_until_gone(pids)


def test_doctor_tries_an_episode(url):
    def found(row, **keys):
        (check,) = McpSettings(**{"url": url, **KEYS} | keys).trial([task(**row)])
        return check.ok, check.detail

    assert found({"verify": WANTED}) == (True, "offers write, finish, look, fault; an idle agent scores 0 on task t")
    assert not found({"verify": {"wanted": ["a"]}, "reset": {"first": "a"}})[0]
    assert "no tool named 'scores'; it has setup, write" in found({}, verifier="scores")[1]
    assert "HTTP 404" in found({}, url=f"{url}/elsewhere")[1]
    assert "no such module" in found({}, url=None, command=["sh", "-c", "echo no such module >&2"])[1]


async def test_an_outside_agent_reaches_the_example_through_the_gateway(tmp_path):
    (tmp_path / "mine.py").write_text("""
import httpx
def agent(job):
    headers = {"Authorization": f"Bearer {job.api_key}"}
    with httpx.Client(base_url=job.openai_base_url, headers=headers, timeout=99) as c:
        assert [tool["function"]["name"] for tool in c.get("/episode/tools").json()["tools"]] == ["light"]
        assert "no tool" in c.post("/episode/call", json={"name": "score", "arguments": {}}).json()["text"]
        c.post("/episode/call", json={"name": "light", "arguments": {"room": "kitchen"}})
    return "done"
""")
    (settings,) = load(ROOT / "examples/tool-server/recipe.toml").envs
    agent = FunctionSettings(function=f"{tmp_path}/mine.py:agent")
    assert await Trial(tmp_path, []).run(agent, settings, settings.read(settings.tasks, "train")[0]) == 0.5
