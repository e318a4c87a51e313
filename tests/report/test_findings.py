"""Each finding, provoked in a real run of a tiny model."""

import asyncio
import json
import os
import re
from contextlib import asynccontextmanager
from dataclasses import replace
from statistics import fmean

import pytest

from atoll.config.load import load
from atoll.report.display import Display
from atoll.report.verdict import report_on
from atoll.sample.engine import Engine
from atoll.store.folder import RunFolder
from tests.support.runs import Letters

pytestmark = pytest.mark.slow
SAO = ("algorithm.name=sao", "algorithm.group_size=1", "algorithm.tasks_per_step=16")


class Game(Letters):
    """One turn, unless the row has `max_turns`. The row says what is rewarded."""

    def __init__(self, task):
        super().__init__(task)
        self.max_turns = self.row.get("max_turns")

    async def act(self, reply):
        return await super().act(reply) if self.max_turns else None

    async def grade(self, reply, episode):
        share = await super().grade(reply, episode)
        return {
            "coin": episode.seed % 2,
            "sure": fmean(episode.turns[0].logprobs),
            "most": share >= 0.5,
            "all": (share == 1 and len(episode.turns[0].completion_ids) == 4 == len(episode.turns[-1].completion_ids))
            or (episode.hint is not None and share >= 0.5),
        }.get(self.row.get("pays"), share) + 0.0


class Games:
    @asynccontextmanager
    async def open(self, task):
        yield Game(task)


def train(project, *words, watcher=None):
    """The report's findings by code, and those told while it trained, each with the steps done by then."""
    told, steps = [], [0]

    def watch(event, episodes):
        steps.append(event["step"] if event["type"] == "step" else steps[-1])
        if event["type"] == "finding":
            told.append((event["code"], event["about"], steps[-1]))
        if watcher:
            watcher(event, episodes)

    report = project.train("repeatable=true", *words, watcher=watch)
    assert len({each[:2] for each in told}) == len(told), "each is told once"
    for finding in report.findings:
        if finding.setting:
            assert finding.setting in finding.message and re.search(r"\d", finding.message)
            table = load(project.out / "recipe.toml")
            *path, key = finding.setting.split(".")
            for part in path:
                table = table[int(part)] if part.isdigit() else getattr(table, part)
            assert key in type(table).model_fields
    return {each.code: each for each in reversed(report.findings)}, {code: step for code, _, step in reversed(told)}


def games(project, rows):
    project.values["envs"][0]["kind"] = f"{__file__}:Games"
    project.tasks(rows)


def test_a_healthy_run_has_none(project):
    project.hold_out(40)
    assert train(project, "steps=12", "eval.samples=2", "eval.every=9") == ({}, {})
    assert report_on(RunFolder.open(project.out)).verdict == "improved"


def mixed_with(project, name, rows):
    (project.folder / f"{name}.jsonl").write_text(
        "\n".join(json.dumps({"prompt": f"{name} {n}", **row}) for n, row in enumerate(rows))
    )
    project.values["envs"].append({"kind": f"{__file__}:Games", "name": name, "tasks": f"{name}.jsonl"})


def test_a_healthy_mixture_has_none_though_one_part_needs_hints_and_the_other_has_none(project):
    mixed_with(project, "unhinted", [{"pays": "most"}] * 7 + [{"reward": 0}])
    project.hold_out(50, pays="all", max_turns=2)
    games(project, [{"pays": "all", "max_turns": 2, "hint": "low"}] * 8)
    words = "hints={}", "steps=20", "algorithm.tasks_per_step=6", "eval.samples=1"
    found, told = train(project, *words, "algorithm.lr=2e-2")
    # This reward ignores the task, so the policy may well end with one reply for all, and the report then says so.
    assert set(found) <= {"gaming_one_reply"} and not told
    base, hints = project.events("eval")[0], [step.get("hints", {}) for step in project.events("step")]
    assert base["limits"]["turns"] == 50 and base["rewarded"] <= 1
    assert any(each.get("missing") for each in hints) and any(each.get("rescued") for each in hints)


def test_a_report_on_a_run_under_way_waits_for_evidence(project):
    def report(event, _):
        if event["type"] == "step":
            codes.append([each.code for each in report_on(RunFolder.open(project.out)).findings])

    codes = []
    games(project, [{"reward": 0}] * 8)
    found, _ = train(project, "algorithm.tasks_per_step=12", "algorithm.group_size=2", watcher=report)
    assert codes == [["unfinished"], ["unfinished", "no_signal"]] and found.keys() >= {"no_signal", "unchanged"}


def test_an_environment_that_needs_hints_and_has_none(project):
    mixed_with(project, "unhinted", [{"reward": 0}] * 8)
    games(project, [{"pays": "all", "hint": "low"}] * 8)
    found, told = train(project, "hints={}", "steps=3", "algorithm.tasks_per_step=24", "algorithm.group_size=2")
    assert found["no_hint"].about == "unhinted" and "no feedback" in found["no_hint"].message and told["no_hint"] > 1


@pytest.mark.parametrize("on_policy", [False, True])
def test_healthy_training_from_a_file_has_none(project, models, on_policy):
    played = project.values["envs"][0] | {"kind": f"{__file__}:Games"}
    project.hold_out(40, pays="all", max_turns=2)
    project.values["envs"] = [{"kind": "file"}, played | {"eval_tasks": "test.jsonl"}][: 2 - on_policy]
    project.values["envs"][-1].pop("tasks", None)
    project.values["algorithm"] = {"name": "sft", "tasks_per_step": 8, "lr": 1e-2}
    project.tasks([{} if on_policy else {"completion": "abcde"}] * 16)
    words = "algorithm.name=distill", f"algorithm.teacher={models('qwen3')}", "algorithm.on_policy=true", "agent="
    assert train(project, "steps=12", *(words if on_policy else ["eval.samples=1"])) == ({}, {})
    assert on_policy or [each["success"] > 0.1 for each in project.events("eval")] == [False, True]


def test_a_run_that_has_learned_its_tasks_has_none(project):
    games(project, [{"pays": "most"}] * 8)
    assert train(project, "steps=40", "algorithm.tasks_per_step=4", "algorithm.lr=3e-2") == ({}, {})
    assert [(step["reward"], step["skipped"]) for step in project.events("step")[-3:]] == [(1, "no gradient")] * 3
    assert sum(step["skipped"] == "no gradient" for step in project.events("step")) > 20


@pytest.mark.parametrize(
    ("reward", "words", "advice"),
    [(0, (), "right answer is rewarded"), (1, (), "solves these already"), (0.5, SAO, "right answer is rewarded")],
)
def test_every_reward_equal(project, reward, words, advice):
    games(project, [{"reward": reward}] * 8)
    found, told = train(project, "steps=4", "algorithm.tasks_per_step=12", "algorithm.group_size=2", *words)
    assert f"groups was {reward:g}." in found["no_signal"].message and advice in found["no_signal"].message
    assert found["no_signal"].setting == "envs.0.tasks" and told["no_signal"] == 2


def test_a_group_of_one(project):
    found, _ = train(project, "algorithm.group_size=1")
    assert found["no_signal"].setting == "algorithm.group_size"


def test_a_mixture_with_a_silent_environment_a_broken_one_a_leak_and_few_held_out_tasks(project, capsys):
    env = project.values["envs"][0]
    for name, rows in {"flat": [{"reward": 0.25}] * 8, "broken": [{"outage": True}, {}]}.items():
        lines = [json.dumps({"prompt": f"{name} {n}", **row}) for n, row in enumerate(rows)]
        (project.folder / f"{name}.jsonl").write_text("\n".join(lines))
        project.values["envs"].append(env | {"name": name, "tasks": f"{name}.jsonl"})
    project.tasks([{}] * 4)
    project.tasks([{"prompt": " FLAT  3", "source": "exam"}, {}, {}], "eval_tasks")
    with Display(training=True) as display:
        found, told = train(project, "steps=7", "algorithm.tasks_per_step=8", "algorithm.lr=1e-5", watcher=display)
    assert {code: (each.setting, each.about) for code, each in found.items()} == {
        "tasks": ("envs.0.eval_tasks", "leak in Environment-0"),
        "env_no_signal": ("envs.1.tasks", "flat"),
        "failures": ("envs.2.tasks", "grader"),
        "undecided": ("envs.0.eval_tasks", None),
    }
    assert "1 of the 3 held-out tasks" in found["tasks"].message and "the grader broke" in found["failures"].message
    assert "test0 ('flat 3') is the training task" in found["tasks"].message
    assert int(re.search(r"About (\d+) tasks would", found["undecided"].message)[1]) >= 74
    assert told.keys() == found.keys() and told["tasks"] == told["undecided"] == 0 and max(told.values()) < 7
    assert capsys.readouterr().err.count("\n! ") == 4


@pytest.mark.parametrize(
    ("turns", "words", "settings"),
    [
        (9, [], ["sampling.max_tokens", "agent.max_turns"]),
        (1, [], ["sampling.max_tokens", "envs.0.tasks"]),
        (9, ["sampling.episode_tokens=3"], ["sampling.episode_tokens"]),
        (9, ["sampling.context=29"], ["sampling.context"]),
    ],
)
def test_the_limits_that_bind(project, turns, words, settings):
    games(project, [{"reward": 0, "max_turns": turns}] * 8)
    _, told = train(project, "algorithm.tasks_per_step=16", *words)
    findings = report_on(RunFolder.open(project.out)).findings
    assert sorted(each.setting for each in findings if each.code == "limit") == sorted(settings)
    assert told["limit"] == 1


def test_masked_tokens_and_a_sampler_that_disagrees(project, monkeypatch):
    async def generate(self, request, real=Engine.generate):
        completion = await real(self, request)
        return replace(completion, logprobs=[each * 0.99 for each in completion.logprobs])

    monkeypatch.setattr(Engine, "generate", generate)
    found, told = train(project, "steps=4", "algorithm.epochs=4", "algorithm.lr=3e-2")
    assert (told, found.keys()) == ({"sampler_gap": 1, "masked": 3}, told.keys())
    assert "algorithm.epochs" in found["masked"].message and "fp32'" not in found["sampler_gap"].message


class Stragglers:
    """Two groups at a time are held back until they are aborted, or the row's `gate` exists."""

    def __init__(self):
        self.held = set()

    @asynccontextmanager
    async def open(self, task):
        async def grade(reply, episode):
            if episode.group.count("-") == 1 and len(self.held) < 2:  # a second attempt is waited for
                self.held.add(episode.group)
                try:
                    while not os.path.exists(task.data["gate"]):
                        await asyncio.sleep(0.01)
                finally:
                    self.held.discard(episode.group)
            return episode.seed % 100 / 100

        session = Game(task)
        session.grade = grade
        yield session


def test_stale_tasks(project):
    def open_gate(event, _):
        if event["type"] == "step" and event["step"] == 23:
            gate.touch()

    gate, project.values["envs"][0]["kind"] = project.folder / "gate", f"{__file__}:Stragglers"
    project.tasks([{"gate": str(gate)}] * 8)
    words = "algorithm.name=reinforce_pp", "algorithm.group_size=1", "algorithm.lr=1e-4"
    found, told = train(project, *words, "steps=24", "max_lag=1", "repeatable=false", watcher=open_gate)
    assert found["stale"].setting == "max_lag" and told["stale"] < 24


def test_entropy_collapse(project):
    games(project, [{"pays": "sure"}] * 8)
    found, told = train(project, "steps=24", "algorithm.lr=0.1", "algorithm.group_size=8")
    assert (
        found["entropy_collapse"].setting == "algorithm.lr" and told["entropy_collapse"] < 24 and "skipped" not in found
    )


def test_steps_skipped_for_want_of_an_advantage(project):
    games(project, [{"pays": "coin"}] * 2 + [{"reward": 0.5}])
    found, told = train(
        project, "steps=24", "algorithm.tasks_per_step=1", "algorithm.group_size=8", "algorithm.lr=1e-4"
    )
    assert found.keys() == told.keys() == {"skipped"} and "of 24 steps" in found["skipped"].message


def test_steps_skipped_as_not_finite(project):
    (project.folder / "mine.py").write_text("def loss(rows): return rows.logprobs.sqrt()")
    found, told = train(project, f"algorithm.loss={project.folder}/mine.py:loss")
    assert found.keys() == {"not_finite", "unchanged"} and told == {"not_finite": 1}


def test_a_rate_that_moves_nothing(project):
    found, told = train(project, "steps=4", "algorithm.lr=1e-30")
    assert found["unchanged"].setting == "algorithm.lr" and told == {"unchanged": 3}


@pytest.mark.parametrize(
    ("rows", "codes"),
    [([{"pays": "coin"}], {"critic"}), ([{"prompt": "yes " * 9, "reward": 1}, {"prompt": "no", "reward": 0}], set())],
)
def test_a_critic_that_explains_nothing(project, rows, codes):
    games(project, rows * 4)
    found, told = train(project, *SAO, "steps=21", "algorithm.critic.lr=1e-3", "algorithm.lr=1e-4")
    assert found.keys() == told.keys() == codes


def test_reward_that_rises_while_held_out_success_is_flat(project):
    games(project, [{}] * 8)
    project.hold_out(40, pays="coin")
    found, told = train(project, "steps=16", "algorithm.tasks_per_step=6", "eval.every=15", "eval.samples=1")
    assert told == {"no_transfer": 15} and "moved by +0.00" in found["no_transfer"].message
