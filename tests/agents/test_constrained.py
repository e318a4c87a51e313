"""An agent that constrains its replies, with a random model, in a run and served alone."""

import asyncio
import json

import httpx
import pytest

from atoll.gateway import standalone
from atoll.gateway.gateway import GatewaySettings
from atoll.gateway.render import ChatSettings, Renderer
from atoll.store.folder import RunFolder
from tests.agents.test_training import recipe, train
from tests.sample.test_engine import running
from tests.support.chats import budget, user
from tests.support.tensors import network

pytestmark = pytest.mark.slow

AGENT = """
import json, openai

COLOUR = {"type": "string", "enum": ["red", "green", "blue"]}
SCHEMA = {"type": "object", "properties": {"answer": COLOUR}, "required": ["answer"], "additionalProperties": False}

async def agent(job):
    async with openai.AsyncOpenAI(base_url=job.openai_base_url, api_key=job.api_key) as client:
        messages = [{"role": "user", "content": job.prompt}]
        shape = {"type": "json_schema", "json_schema": {"name": "colour", "schema": SCHEMA}}
        first = await client.chat.completions.create(model="policy", messages=messages, response_format=shape)
        assert json.loads(first.choices[0].message.content)["answer"] in COLOUR["enum"]
        messages += [first.choices[0].message, {"role": "user", "content": "Sure?"}]
        tools = [{"type": "function", "function": {"name": "final_answer", "parameters": SCHEMA}}]
        await client.chat.completions.create(
            model="policy", messages=messages, tools=tools, tool_choice="required", parallel_tool_calls=False
        )

def score(task, reply):
    return COLOUR["enum"].index(reply) / 2
"""


def test_it_is_trained_on_policy_and_graded_on_its_final_call(tmp_path):
    (tmp_path / "mine.py").write_text(AGENT)
    path = recipe(tmp_path, {"kind": "function", "function": "mine.py:agent"}, kind="answer", grader="mine.py:score")
    settings = {"sampling.max_tokens": 100, "algorithm.group_size": 8, "algorithm.kl": 0.1, "model.precision": "fp32"}
    report, episodes = train(path, tmp_path, **settings)
    assert report.policy_changed
    for episode in episodes:
        (call,) = episode.turns[1].reply["tool_calls"]
        assert ["red", "green", "blue"][round(episode.reward * 2)] == call["function"]["arguments"]["answer"]
        assert json.loads(episode.turns[0].text) and all(turn.grammar for turn in episode.turns)
    assert RunFolder.open(tmp_path / "run").last("step")["gap"]["0"]["max"] < 1e-4


async def test_a_served_model_fits_a_schema_in_each_api(models):
    schema = {"type": "array", "items": {"enum": ["yes", 3]}, "minItems": 2, "maxItems": 2}
    arguments = {"type": "object", "properties": {"list": schema}, "required": ["list"], "additionalProperties": False}
    chat, url = Renderer.load(models(), ChatSettings()), asyncio.Future()
    async with running(network(models())) as engine:
        serving = standalone.serve(chat, engine, GatewaySettings(), budget(), key=None, ready=url.set_result)
        task = asyncio.create_task(serving)
        async with httpx.AsyncClient(base_url=f"{await url}/v1", timeout=60) as http:

            async def ask_for(schema):
                shape = {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}
                return await http.post("/chat/completions", json={"messages": [user("hi")], "response_format": shape})

            text = {"format": {"type": "json_schema", "name": "list", "schema": schema}}
            tool = {"tools": [{"name": "t", "input_schema": arguments}], "tool_choice": {"type": "any"}}
            completion, refusal = await ask_for(schema), await ask_for(schema | {"uniqueItems": True})
            response = await http.post("/responses", json={"input": "hi", "text": text})
            message = await http.post("/messages", json={"messages": [user("hi")], "max_tokens": 400} | tool)
        task.cancel()
        await asyncio.wait([task])
    lists = [
        json.loads(completion.json()["choices"][0]["message"]["content"]),
        json.loads(response.json()["output"][0]["content"][0]["text"]),
        message.json()["content"][0]["input"]["list"],
    ]
    assert all(len(each) == 2 and set(each) <= {"yes", 3} for each in lists)
    assert refusal.status_code == 400 and "uniqueItems" in refusal.text
