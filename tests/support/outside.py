"""Run an outside agent against a real gateway whose sampler follows a script."""

import json
import os
from pathlib import Path

from atoll.core.records import Episode
from atoll.core.sampling import Budget
from atoll.envs.base import Context
from atoll.gateway.gateway import Gateway, GatewaySettings
from atoll.gateway.render import ChatSettings, Renderer
from tests.support.models import SPECIAL, TEMPLATE
from tests.support.parts import require
from tests.support.scripted import ScriptedSampler

ROOT = Path(__file__).parents[2]


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def use_program(name, monkeypatch):
    """Put one of the programs that .ci/run installs with npm on PATH."""
    monkeypatch.setenv("PATH", f"{ROOT}/.tools/node_modules/.bin{os.pathsep}{os.environ['PATH']}")
    require((ROOT / ".tools/node_modules/.bin" / name).exists(), f"the program {name}")


def use_codex(monkeypatch):
    use_program("codex", monkeypatch)


def renderer(folder):
    """A byte-level ChatML tokenizer, made without the seconds that importing transformers takes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE(dict(zip(words, range(len(words)), strict=True)), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}))
    return Renderer.load(folder, ChatSettings())


class Trial:
    """One episode. What happened stays readable after `run`, also if that raises."""

    def __init__(self, tmp_path, script, **budget):
        self.renderer = renderer(tmp_path / "tokenizer")
        self.sampler = ScriptedSampler(self.renderer, script)
        self.budget = Budget(**{"seed": 0, "max_tokens": 400, "context": 16_000, "max_turns": 8} | budget)
        self.episode = Episode("episode", "task", "group")

    async def run(self, agent, env, task):
        act = agent.build()
        async with (
            Gateway(self.renderer, GatewaySettings(workers=1) if agent.uses_gateway else None) as gateway,
            env.start(Context(1, agent.needs(), b"k" * 32)) as environment,
            environment.open(task) as session,
        ):
            self.policy = gateway.policy(self.sampler, self.episode, self.budget)
            answer = await act(self.policy, session)
            grade = await session.grade(self.policy.answer if answer is None else answer, self.episode)
        return getattr(grade, "reward", grade)

    def prompt(self, turn):
        return self.renderer.decode(self.sampler.requests[turn].prompt_ids)
