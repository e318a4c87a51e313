"""An outside agent opens children over HTTP."""

import re

import httpx
import pytest

from atoll.core.records import Episode, Task
from atoll.gateway.tree import finalize_children
from tests.support.outside import ROOT
from tests.support.trees import playing, small_plan

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/recursive"
ENV = {"kind": "answer", "grader": f"{EXAMPLE}/largest.py:score"}
TASK = Task("t", "What is the largest of [3, 9, 4, 8, 1, 2]?", {"answer": "9"})


async def test_the_example_with_the_openai_client(tmp_path):
    agent = {"kind": "command", "command": ["python", "agent.py"], "folder": str(EXAMPLE), "delegation": {}}
    async with playing(small_plan(tmp_path, TASK, ENV, agent, gateway={"workers": 1})) as play:
        root, _ = await play(lambda prompt: "9" if re.search("numbers: .*9", prompt) else "1")
    assert (root.detail, root.reward, len(root.turns)) == (None, 1, 1)
    children = sorted((e.metadata["half"], e.reward, e.info["judge"], e.turns[0].text) for e in root.descendants)
    assert children == [([3, 9, 4], 1, "agent", "9"), ([8, 1, 2], 0, "agent", "1")]


class Caller:
    async def __call__(self, policy, session):
        async with policy.serve(session) as endpoint, httpx.AsyncClient(verify=False, timeout=60) as http:

            async def post(key, route, status=200, **body):
                response = await http.post(f"{endpoint.url}/v1/{route}", json=body, headers={"x-api-key": key})
                assert response.status_code == status, response.text
                return response.json()

            async def child(key, status=200, prompt="part"):
                return await post(key, "episode/delegate", status, prompt=prompt)

            root, hello = endpoint.key, [{"role": "user", "content": "Hello"}]
            await post(root, "chat/completions", messages=hello)
            first, second = await child(root), await child(root)
            assert (first["id"], first["depth"], first["messages"][-1]["content"]) == ("g.0.0", 1, "part")
            key, below = first["api_key"], (await child(first["api_key"]))["api_key"]
            for over in (await child(root, 400), await child(below, 400), await child(key, 400, " ")):
                assert over["error"]["code"] == "delegation_refused"
            await child(key, 400, prompt=5)
            for success in (2, -1, "yes"):
                await post(key, "episode/annotate", 400, success=success)
            await post(root, "episode/annotate", 400, success=True)
            await post(root, "episode/finish", 400)
            await post(root, "episode/annotate", metadata={"a": "x" * 9000})
            await post(root, "episode/annotate", 413, metadata={"b": "x" * 9000})
            await post(key, "episode/annotate", success=0.25)
            await post(key, "chat/completions", messages=hello)
            assert await post(key, "episode/finish") == {"answer": "9"}
            for dead in (key, below):
                await post(dead, "chat/completions", 401, messages=hello)
            await post(second["api_key"], "chat/completions", messages=hello)
        async with httpx.AsyncClient(verify=False, timeout=60) as http:
            await post(second["api_key"], "chat/completions", 401, messages=hello)


async def test_limits_bad_requests_and_dead_keys(tmp_path):
    agent = {"kind": f"{__file__}:Caller", "delegation": {"max_children": 2}}
    async with playing(small_plan(tmp_path, TASK, ENV, agent, gateway={"workers": 1})) as play:
        root, _ = await play(lambda prompt: "9")
    assert (root.detail, list(root.metadata)) == (None, ["a"])
    assert [(e.id, e.parent_turn, len(e.turns), e.reward, e.info["judge"]) for e in root.descendants] == [
        ("g.0.0", 0, 1, 0.25, "agent"),
        ("g.0.1", 0, 1, 1, "root"),
        ("g.0.0.0", None, 0, 1, "root"),
    ]


def test_a_success_that_the_model_could_have_attached_does_not_count():
    judged = [Episode(judge, "t", "g", reward=1.0, info={"judge": judge}) for judge in ("agent", "environment")]
    finalize_children(Episode("root", "t", "g", reward=0.0, descendants=judged), 1.0, trust_agent=False)
    assert [(each.reward, each.info["judge"]) for each in judged] == [(0, "root"), (1, "environment")]
