"""The SQL example's agent on each framework, through a real training step of a tiny model."""

import json

import pytest
from safetensors.torch import load_file, save_file

import atoll
from atoll.store.folder import RunFolder
from tests.agents.test_training import recipe, train
from tests.support.models import tiny_model, tokenizer
from tests.support.outside import ROOT

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples/sql"
# A random model solves nothing, so this adds to the example's reward, which gives a gradient.
GRADER = """
import json, sys
sys.path.insert(0, {example!r})
import grader

def score(task, reply):
    with open({seen!r}, "a") as file:
        file.write(json.dumps(reply) + "\\n")
    return grader.score(task, reply) + sum(map(ord, reply)) % 97 / 1000
"""


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """A random model that soon closes a string and ends its reply, so that few replies are cut off."""
    folder = tiny_model(tmp_path_factory.mktemp("terse"))
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 10  # the first dimension now acts as a bias
    weights["lm_head.weight"][:, 0] = 0
    weights["lm_head.weight"][tokenizer().convert_tokens_to_ids(['"', "<|im_end|>"]), 0] = 0.6
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def said(episode):
    """What could be the episode's answer: the arguments of its calls, or with no call its last reply."""
    calls = [call["function"] for turn in episode.turns for call in turn.reply.get("tool_calls", ())]
    return {str(value) for call in calls for value in call["arguments"].values()} or {
        episode.turns[-1].reply["content"]
    }


@pytest.mark.parametrize("file", ["agent", "openai_agents_agent", "pydantic_ai_agent", "smolagents_agent"])
def test_the_example_is_trained_for_a_step(tmp_path, terse, monkeypatch, file):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    seen = tmp_path / "seen.jsonl"
    (tmp_path / "varied.py").write_text(GRADER.format(example=str(EXAMPLE), seen=str(seen)))
    (tmp_path / "test.jsonl").write_text((EXAMPLE / "library/test.jsonl").read_text().splitlines()[0])
    overrides = {
        "out": str(tmp_path / "run"),
        "steps": 1,
        "model.name": str(terse),
        "agent.function": f"{EXAMPLE / file}.py:solve",
        "algorithm.tasks_per_step": 1,
        "algorithm.group_size": 3,
        "sampling.max_tokens": 250,
        "sampling.context": 16_000,
        "envs.0.grader": f"{tmp_path}/varied.py:score",
        "envs.0.eval_tasks": str(tmp_path / "test.jsonl"),
        "eval.samples": 1,
    }
    report = atoll.train(EXAMPLE / "recipe.toml", overrides)
    episodes = list(RunFolder.open(tmp_path / "run").episodes())
    assert report.policy_changed and {(episode.status, episode.detail) for episode in episodes} == {("ok", None)}
    graded = set(map(json.loads, seen.read_text().splitlines())) - {""}
    assert graded and graded <= set().union(*map(said, episodes))
    assert "atoll" not in (EXAMPLE / f"{file}.py").read_text()


SILENT = """
import json, pydantic_ai
from typing import Literal
from tests.support import frameworks as f

async def agent(job):
    async with f.AsyncOpenAI(base_url=job.openai_base_url, api_key=job.api_key) as client:
        model = f.OpenAIChatModel("policy", provider=f.OpenAIProvider(openai_client=client))
        agent = pydantic_ai.Agent(model, output_type={output}, model_settings={{"parallel_tool_calls": False}})
        output = (await agent.run(job.prompt)).output
    note("seen", output if isinstance(output, str) else output.model_dump())

def score(task, reply):
    note("graded", json.loads(reply) if reply.startswith("{{") else reply)
    return len(reply)

def note(name, value):
    with open(f"{folder}/{{name}}", "a") as file:
        file.write(json.dumps(value) + "\\n")
"""


@pytest.mark.parametrize("output", ["f.Forecast", "Literal['sun', 'rain']"])
def test_the_grader_sees_pydantic_ais_output_though_the_agent_returns_nothing(tmp_path, output):
    (tmp_path / "mine.py").write_text(SILENT.format(output=output, folder=tmp_path))
    path = recipe(tmp_path, {"kind": "function", "function": "mine.py:agent"}, kind="answer", grader="mine.py:score")
    train(path, tmp_path, **{"sampling.max_tokens": 120, "sampling.context": 4000})
    seen, graded = (sorted((tmp_path / name).read_text().splitlines()) for name in ("seen", "graded"))
    assert len(seen) == 3 and seen == graded
