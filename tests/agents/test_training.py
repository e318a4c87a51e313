"""Outside agents and the examples, through real training steps of a tiny model."""

import json

import pytest
import tomli_w

import atoll
from atoll.store.folder import RunFolder
from tests.support.models import tiny_model
from tests.support.outside import ROOT, use_program
from tests.support.sandboxes import usable

pytestmark = pytest.mark.slow

# A random model solves nothing, so this environment gives it rewards that differ, and so a gradient.
VARIED = """
from contextlib import asynccontextmanager
from atoll.core.sandbox import Needs
from atoll.envs.base import Context
from atoll.envs.shell import ShellSettings

class Varied:
    def __init__(self, agent=None):
        from atoll.config.kinds import AGENTS
        self.shell = ShellSettings().start(Context(4, AGENTS[agent]().needs() if agent else Needs()))
    async def __aenter__(self): self.inner = await self.shell.__aenter__()
    async def __aexit__(self, *error): await self.shell.__aexit__(*error)
    @asynccontextmanager
    async def open(self, task):
        async def grade(reply, episode): return sum(episode.turns[0].completion_ids) / 1000
        async with self.inner.open(task) as session:
            session.grade = grade
            yield session
"""
FUNCTION = """
import anthropic
async def agent(job):
    async with anthropic.AsyncAnthropic(base_url=job.anthropic_base_url, api_key=job.api_key) as client:
        await client.messages.create(model="policy", max_tokens=99, messages=[{"role": "user", "content": job.prompt}])
def score(task, reply): return sum(map(ord, reply)) % 97 / 97
"""


def train(recipe, tmp_path, **overrides):
    small = {"steps": 1, "algorithm.tasks_per_step": 1, "algorithm.group_size": 3, "sampling.max_tokens": 8}
    model = tiny_model(tmp_path / "model")
    report = atoll.train(recipe, {"out": str(tmp_path / "run"), "model.name": str(model)} | small | overrides)
    episodes = list(RunFolder.open(tmp_path / "run").episodes())
    assert episodes and {(episode.status, episode.detail) for episode in episodes} == {("ok", None)}
    assert all(episode.turns for episode in episodes)
    return report, episodes


def recipe(tmp_path, agent, **env):
    (tmp_path / "varied.py").write_text(VARIED)
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "Make b.", "check": "test -f b"}))
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps({"agent": agent, "envs": [{"tasks": "tasks.jsonl", **env}]}))
    return tmp_path / "recipe.toml"


def test_a_command_agent_is_trained(tmp_path):
    agent = {"kind": "command", "command": ["python", str(ROOT / "examples/outside/agent.py")]}
    report, episodes = train(recipe(tmp_path, agent, kind="varied.py:Varied"), tmp_path)
    assert report.policy_changed and max(len(episode.turns) for episode in episodes) == 2


def test_a_function_agent_is_trained(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTION)
    agent = {"kind": "function", "function": "mine.py:agent"}
    report, _ = train(recipe(tmp_path, agent, kind="answer", grader="mine.py:score"), tmp_path)
    assert report.policy_changed


@pytest.mark.parametrize(("kind", "program"), [("codex", "codex"), ("claude-code", "claude")])
def test_a_packaged_agent_is_trained(tmp_path, monkeypatch, kind, program):
    use_program(program, monkeypatch)
    usable("bubblewrap")
    path = recipe(tmp_path, {"kind": kind}, kind="varied.py:Varied", options={"agent": kind})
    report, episodes = train(path, tmp_path)
    assert report.policy_changed and len(episodes[0].prompt_ids(0)) > 2000  # its tools are in the prompt


@pytest.mark.parametrize("example", ["outside", "guess"])
def test_the_example_recipes_run(tmp_path, example):
    train(ROOT / "examples" / example / "recipe.toml", tmp_path)
