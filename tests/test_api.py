"""The public API, and the user's own classes written against it alone."""

import gc
import json

import pytest

import atoll

OWN = """
import atoll

class Twice:
    def __init__(self, note): self.note = note
    async def __call__(self, policy, session):
        first = await policy.chat(session.messages)
        seen = await session.act("look")
        await policy.chat([*session.messages, first.message, {"role": "user", "content": seen.text + self.note}])

class Log:
    workdir = "/"
    async def start(self): self.files = {}
    async def write(self, files): self.files |= files
    async def read(self, path): return self.files[path]
    async def run(self, command, *, timeout, env=None): return atoll.Result(0, f"{command} at {len(self.files)}")
    async def close(self): pass

def plain(policy, session): pass
"""


def test_every_public_name_resolves():
    assert [getattr(atoll, name).__name__ for name in atoll.__all__] == atoll.__all__
    assert not hasattr(atoll, "Engine")


@pytest.fixture
def own(project):
    (project.folder / "own.py").write_text(OWN)
    (project.folder / "shell.jsonl").write_text(json.dumps({"prompt": "Go.", "files": {"a": ""}, "check": "true"}))
    env = {"kind": "shell", "tasks": project.folder / "shell.jsonl", "sandbox": f"{project.folder}/own.py:Log"}
    return {"agent.kind": f"{project.folder}/own.py:Twice", "agent.options.note": "!", "envs.0": env, "steps": 1}


def test_an_agent_and_a_sandbox_of_ones_own(project, own):
    from tests.support.models import tokenizer

    assert atoll.train(project.path, own).train_reward_last == 1
    assert all("look at 1!" in tokenizer().decode(episode.turns[1].new_ids) for episode in project.episodes())


@pytest.mark.parametrize(
    ("key", "value", "told"),
    [
        ("agent.kind", "own.py:plain", "must be a class"),
        ("agent.options.nope", 1, "unexpected keyword argument 'nope'"),
        ("envs.0.sandbox", "own.py:Twice", "no method `run`"),
        ("envs.0.sandbox", "docker", "it should be auto, bubblewrap, virtual"),
        ("envs.0.memory_mb", 100, "no effect with your own sandbox"),
    ],
)
def test_a_class_that_does_not_fit_is_refused(project, own, monkeypatch, key, value, told):
    monkeypatch.chdir(project.folder)
    with pytest.raises(atoll.UserError, match=told):
        atoll.train(project.path, own | {key: value})


def test_the_models_of_a_finished_run_can_be_freed(project):
    def networks():
        gc.collect()
        return {id(each) for each in gc.get_objects() if type(each).__name__ == "Network"}

    before = networks()
    project.train("algorithm.name=sao", "max_lag=1")
    assert not networks() - before
