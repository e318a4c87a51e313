"""An agent that constrains its replies, through whole runs of a random model."""

import json

import pytest

from atoll.run.store.folder import RunFolder
from tests.agents.test_training import recipe, train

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
