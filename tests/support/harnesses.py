"""Play episodes of the real harnesses with scripted replies, and measure how their requests extend one another."""

import json
from dataclasses import dataclass
from itertools import pairwise

import tomli_w

from atoll.config.load import load
from atoll.config.plan import Plan
from atoll.core.prefixes import common_length
from atoll.core.records import Episode
from atoll.model.settings import fetch
from atoll.rollout.worker import open_worker
from tests.support import containers
from tests.support.outside import ROOT, tool_call, use_program
from tests.support.parts import require
from tests.support.sandboxes import usable
from tests.support.scripted import ScriptedSampler

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENTS = {"terminus": "harbor", "verifiers": "verifiers", "mini-swe-agent": "mini-swe-agent"}  # under .tools
PROGRAMS = {"codex": "codex", "claude-code": "claude"}
# What an agent might do to look round. The second prints "42" only if a shell really runs it.
LOOKS = [
    "ls -la /usr",
    "echo $((6 * 7))-marmalade",
    "head -n 12 /usr/bin/zless",
    "ls /usr/bin | head -n 30",
    "cat missing.txt",
    "grep -c . /usr/bin/zgrep /usr/bin/zdiff",
    "id; pwd",
]
RAN = "42-marmalade"


def _keystrokes(command, done=False):
    commands = [{"keystrokes": f"{command}\n", "duration": 0.1}] if command else []
    reply = {"analysis": "I see the terminal.", "plan": "I go on.", "commands": commands, "task_complete": done}
    return json.dumps(reply, indent=2)


def _calls(tool, argument, values):
    return [f"I will try this next.\n{tool_call(tool, **{argument: value})}" for value in values]


_ITEMS = ["red hinges", "red washers", "blue bolts", "grey hooks", "white clamps", "black screws", "red bolts"]
_COPY, _SUBMIT = "cp notes.txt backup.txt", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
# For each harness, replies that look round and then solve the first task of its recipe. Where a harness rewrites
# history, one reply makes it do so: mini-swe-agent drops a reply without a call, and Claude Code a needless `cd`.
SOLUTIONS = {
    "terminus": [*map(_keystrokes, LOOKS), _keystrokes("echo hello >/app/greeting.txt", True), _keystrokes("", True)],
    "verifiers": [*_calls("count", "item", [*_ITEMS, "green hinges"]), "There are 50 and 96."],
    "mini-swe-agent": ["I will look round first.", *_calls("bash", "command", [*LOOKS[:-1], _COPY, _SUBMIT])],
    "codex": [*_calls("exec_command", "cmd", [*LOOKS, _COPY]), "I copied it."],
    "claude-code": [*_calls("Bash", "command", [*LOOKS, f"cd /workspace && {_COPY}"]), "I copied it."],
}


def recipe_of(name, folder, monkeypatch):
    """Make sure of the harness's real parts, and return the path of its recipe."""
    if name in PROGRAMS:
        use_program(PROGRAMS[name], monkeypatch)
        row = {"prompt": "Copy notes.txt to backup.txt.", "files": {"notes.txt": "ferns\n"}}
        (folder / "tasks.jsonl").write_text(json.dumps(row | {"check": "grep -q ferns backup.txt"}))
        env = {"kind": "shell", "sandbox": usable("bubblewrap"), "tasks": "tasks.jsonl"}
        (folder / "recipe.toml").write_text(tomli_w.dumps({"agent": {"kind": name}, "envs": [env]}))
        return folder / "recipe.toml"
    require((ROOT / ".tools" / ENVIRONMENTS[name] / "ready").exists(), f"{name}, which scripts/ installs")
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(folder))
    if name != "verifiers":
        containers.use("podman", monkeypatch)
        monkeypatch.setenv("DOCKER_BUILDKIT", "0")
    return ROOT / "examples" / name / "recipe.toml"


async def play(recipe, script, overrides):
    """Play the recipe's first task as a run would. Returns the episode, and the text of each request."""
    plan = Plan.make(load(recipe, overrides), ("train",), weights=False)
    index, task = plan.tasks["train"][0]
    sampler, episode = ScriptedSampler(plan.renderer, script), Episode("episode", task.id, "group")
    async with open_worker(plan, plan.env_context(b"k" * 32)) as worker:
        await worker.run_episode(index, task, episode, sampler)
    return episode, [plan.renderer.decode(request.prompt_ids) for request in sampler.requests]


async def solve(name, folder, monkeypatch, thought="", overrides=()):
    """Play the harness's solution with a real tokenizer, each reply starting with `thought`."""
    model = str(fetch(TOKENIZER, weights=False))  # before a test engine moves the cache
    sizes = {"model.name": model, "agent.max_turns": 12, "sampling.max_tokens": 400, "sampling.context": 8192}
    replies = [thought + reply for reply in SOLUTIONS[name]]
    return await play(recipe_of(name, folder, monkeypatch), replies, sizes | dict(overrides))


@dataclass(frozen=True)
class Extension:
    """The token counts of each two requests in a row, with no compaction between them."""

    shared: list[int]  # at the start of the later request, which are the earlier request's and its reply's
    before: list[int]  # of the earlier request and its reply
    after: list[int]  # of the later request

    @classmethod
    def of(cls, *episodes):
        shared, before, after = [], [], []
        for episode in episodes:
            for (number, earlier), (_, later) in pairwise(enumerate(episode.turns)):
                if earlier.kind == later.kind == "act":
                    seen, asked = episode.prompt_ids(number) + earlier.completion_ids, episode.prompt_ids(number + 1)
                    shared.append(common_length(seen, asked))
                    before.append(len(seen))
                    after.append(len(asked))
        return cls(shared, before, after)

    @property
    def kept(self):
        """The least share of a request and its reply with which the next request starts."""
        return min(shared / before for shared, before in zip(self.shared, self.before, strict=True))

    @property
    def reused(self):
        """The share of all later requests' tokens that extend the request before. The rest is new output of tools."""
        return sum(self.shared) / sum(self.after)

    @property
    def least_reused(self):
        """The same for the one request in which it is lowest."""
        return min(shared / after for shared, after in zip(self.shared, self.after, strict=True))
