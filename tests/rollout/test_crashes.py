"""A reply that crashes the user's code costs the policy, and an outage does not."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

import atoll
from atoll.algorithms.dapo import Dapo
from atoll.algorithms.ppo import Ppo
from atoll.cli.export import export
from atoll.core import evidence
from atoll.core.errors import RunError
from atoll.core.records import Episode, Task, Turn
from atoll.rollout.crashes import MAX_EARLY_CRASHES, Crashes
from atoll.store.folder import RunFolder
from atoll.viewer.episodes import Query, search
from atoll.viewer.runs import Run
from tests.support.runs import Letters
from tests.support.trees import playing, small_plan, tree

CALL = """
import atoll, httpx, sys
def ask(job, timeout=60):
    body = {"model": "policy", "messages": job.messages}
    url, headers = f"{job.openai_base_url}/chat/completions", {"x-api-key": job.api_key}
    return httpx.post(url, json=body, headers=headers, timeout=timeout, trust_env=False).json()
"""
PROGRAM = """
import os, sys, types, mine
job = types.SimpleNamespace(openai_base_url=os.environ["OPENAI_BASE_URL"], api_key=os.environ["OPENAI_API_KEY"])
job.messages = [{"role": "user", "content": "hi"}]
mine.ask(job)
sys.exit(int(sys.argv[1]))
"""


class Picky(Letters):
    """A first token under `below` earns `pays`. Any other earns `otherwise`, or crashes if the row has none."""

    async def act(self, reply):
        return None

    async def grade(self, reply, episode):
        if episode.turns[0].completion_ids[0] < self.row.get("below", 130):
            return self.row.get("pays", 1)
        return self.row["otherwise"]


class Tooled(Letters):
    async def call(self, name, arguments):
        return atoll.Observation(str(1 / arguments["n"]), reward=5)


class Environment:
    def __init__(self, tools=False):
        self.session = Tooled if tools else Picky

    @asynccontextmanager
    async def open(self, task):
        yield self.session(task)


def picky(project, rows):
    project.values["envs"][0]["kind"] = f"{__file__}:Environment"
    project.tasks(rows)


@pytest.mark.parametrize("name", ["grpo", pytest.param("ppo", marks=pytest.mark.slow)])
def test_a_run_learns_exactly_as_with_a_grader_that_returns_zero(project, name):
    words = "steps=3", "repeatable=true", f"algorithm.name={name}"
    words += ("algorithm.critic.warmup_steps=0",) * (name == "ppo")
    for out, row in {"zero": {"otherwise": 0}, "run": {}}.items():
        picky(project, [row] * 8)
        project.hold_out(4, **row)
        report = project.train(*words, f"out={project.folder / out}")
    zero = project.folder / "zero"
    assert report.policy_changed and project.state() == project.state(zero)
    for kind in ("step", "eval"):
        shown = [(event["reward"], event["success"]) for event in project.events(kind)]
        assert shown == [(event["reward"], event["success"]) for event in project.events(kind, zero)]
    assert 0 < project.events("step")[0]["reward"] < 1
    (finding,) = [each for each in report.findings if each.code == "crashes"]
    assert "KeyError: 'otherwise'" in finding.message and finding.setting == "envs.0.kind"


def test_the_error_is_stored_exported_and_found_in_the_viewer(project, capsys):
    picky(project, [{}] * 8)
    project.train()
    crashed = [episode for episode in project.episodes() if episode.crash]
    assert crashed and all(f'"{__file__}"' in episode.traceback for episode in crashed)
    for format in ("atoll", "chat"):
        export(str(project.out), format=format)
        rows = [*map(json.loads, capsys.readouterr().out.splitlines())]
        assert [row["detail"] for row in rows if row["crash"]] == ["KeyError: 'otherwise'"] * len(crashed)
    assert search(Run("run", RunFolder.open(project.out)), Query(outcome="crashed"))["count"] == len(crashed)


def test_with_rewards_below_zero_a_crash_has_the_lowest_even_after_a_resume(project):
    picky(project, [{"pays": -1}, {"pays": -3, "otherwise": -3}, {"below": 0}])
    project.train("steps=2", "algorithm.tasks_per_step=3")
    project.train("steps=3", "algorithm.tasks_per_step=3")
    crashed = [episode for episode in project.episodes() if episode.crash]
    assert {episode.reward for episode in crashed} == {-3}
    assert {e.advantage for e in crashed if e.task_id == "train2"} == {0}
    assert min(e.advantage for e in crashed if e.task_id == "train0") < 0
    assert RunFolder.open(project.out).latest_checkpoint().state["tasks"]["lowest"] == {"Environment": -3}


@pytest.mark.parametrize("held_out", [0, 2, MAX_EARLY_CRASHES + 50])
def test_a_grader_that_never_works_stops_the_run_before_any_step_with_its_traceback(project, held_out):
    picky(project, [{"below": 0}] * 8)
    if held_out:
        project.hold_out(held_out, below=0)
    with pytest.raises(RunError, match=r"(?s)none was graded.*Traceback.*test_crashes\.py.*in grade\nKeyError"):
        project.train("steps=1000", "eval.samples=1" if held_out else "seed=0", "sampling.max_tokens=1")
    assert not project.events("step") and len(project.events("eval")) == (held_out == 2)


def test_an_evaluation_in_which_all_crash_is_an_error(project):
    picky(project, [{}])
    project.hold_out(2, below=0)
    with pytest.raises(RunError, match=r"(?s)no held-out episode was graded.*Traceback"):
        atoll.evaluate(project.path)


@pytest.mark.slow
def test_a_policy_whose_replies_mostly_crash_learns(project):
    picky(project, [{"below": 12}] * 8)
    project.hold_out(20, below=12)
    report = project.train("steps=40", "repeatable=true", "algorithm.group_size=8", "sampling.max_tokens=1")
    assert report.before < 0.1 and report.after > 0.5 and report.verdict == "improved"


@pytest.mark.slow
def test_a_group_in_which_all_crash_gets_hints(project):
    picky(project, [{"below": 0, "hint": "low"}, {"otherwise": 1}])
    project.train("steps=1", "hints={}")
    hinted = [episode for episode in project.episodes() if episode.hint]
    assert [(episode.crash, episode.advantage) for episode in hinted] == [("grader", 0)] * 2


def test_an_agent_that_never_calls_the_gateway_is_told_so(project):
    (project.folder / "mine.py").write_text("def agent(job): return '4'")
    with pytest.raises(RunError, match="never called the gateway"):
        project.train("agent.kind=function", f"agent.function={project.folder}/mine.py:agent")


async def played(folder, agent, script, body="pass", **env):
    (folder / "mine.py").write_text(f"{CALL}\ndef agent(job): {body}")
    (folder / "program.py").write_text(PROGRAM)
    plan = small_plan(folder, Task("t", "?", {"answer": "4"}), env or {"kind": "answer"}, agent)
    async with playing(plan) as play:
        return (await play(script))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("ask(job); 1 / 0", ("agent", None, 0)),
        ("ask(job); return 4", ("agent", None, 0)),
        ("ask(job); raise atoll.Outage('no database')", (None, "agent", None)),
        ("ask(job); raise ConnectionRefusedError", (None, "agent", None)),
        ("ask(job); ask(job, timeout=1)", (None, None, 1)),
        ("1 / 0", (None, "agent", None)),
    ],
)
async def test_a_function(tmp_path, body, outcome):
    agent = {"kind": "function", "function": "mine.py:agent", "max_turns": 4}
    episode = await played(tmp_path, agent, ["4", asyncio.Future()], body)
    assert (episode.crash, episode.failure, episode.reward) == outcome
    assert (episode.stop == "time") == ("timeout" in body)
    assert ("never called the gateway" in str(episode.detail)) == ("ask" not in body)
    assert "1 / 0" not in body or "in agent\nZeroDivisionError" in episode.traceback


@pytest.mark.slow
@pytest.mark.parametrize(("status", "outcome"), [("1", ("agent", None, 0)), ("75", (None, "agent", None))])
async def test_a_program(tmp_path, status, outcome):
    episode = await played(tmp_path, {"kind": "command", "command": ["python", "program.py", status]}, ["4"])
    assert (episode.crash, episode.failure, episode.reward) == outcome and f"status {status}" in episode.detail


@pytest.mark.slow
async def test_a_tool_that_crashes_costs_what_was_earned_though_the_agent_goes_on(tmp_path):
    post = "httpx.post(job.anthropic_base_url + '/episode/call', headers={'x-api-key': job.api_key}, json=call)"
    body = f"ask(job); [{post} for call in [dict(name='f', arguments=dict(n=n)) for n in (1, 0)]]"
    env = {"kind": f"{__file__}:Environment", "options": {"tools": True}, "threshold": 0}
    episode = await played(tmp_path, {"kind": "function", "function": "mine.py:agent"}, ["4"], body, **env)
    assert (episode.crash, episode.reward, episode.success, episode.turns[0].reward) == ("environment", -1, False, 0)
    assert "in call\nZeroDivisionError" in episode.traceback


def crashed(name="crashed", *children):
    root = tree(name, 0.0, *children)
    root.crash = "grader"
    return root


def test_a_crash_is_no_better_than_a_sibling_with_penalised_turns_or_children():
    penalised, parent, crash = tree("a", 1.0), tree("b", 0.0, -10.0), crashed("c", 0.0)
    penalised.turns = [Turn(None, 0, [1], [2], [0.0], [], "", reward=-3)]
    Crashes().lower_rewards([penalised, crash])
    assert [node.reward for node in crash.tree] == [-2, -2]
    Crashes(child_weight=0.5).lower_rewards([parent, crash])
    assert crash.reward == -5


def test_a_length_penalty_does_not_put_a_crash_ahead():
    long, crash = tree("long", 0.0), crashed()
    long.turns = [Turn(None, 0, [1], [2] * 10, [0.0] * 10, [], "")]
    assert Dapo().build_credit(10)([[long, crash]]) == {"long": 0, "crashed": 0}


def test_a_crash_stays_inside_the_range_of_a_critic():
    assert Ppo(critic={"head": "hl_gauss", "reward_range": (1, 5)}).crash_reward(5) == 1
    assert Ppo(critic={"head": "hl_gauss", "reward_range": (-5, 5)}).crash_reward(5) == 0


def test_a_crash_needs_no_evidence_unless_it_claims_a_success():
    evidence.verify(Episode("e", "t", "g", crash="agent", reward=0.0), b"key")
    with pytest.raises(ValueError, match="missing"):
        evidence.verify(Episode("e", "t", "g", crash="agent", reward=1.0, success=True), b"key")


@pytest.mark.slow
async def test_a_stored_error_holds_no_credential_though_the_recipe_names_none(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "hush-in-a-variable")
    cause = "ValueError('hush-in-a-variable: 401 for http://me:hush@judge/v1/score?key=hush')"
    body = f"ask(job); raise RuntimeError('no verdict') from {cause}"
    episode = await played(tmp_path, {"kind": "function", "function": "mine.py:agent"}, ["4"], body)
    assert "hush" not in episode.traceback and "$JUDGE_API_KEY: 401 for http://judge/v1/score\n" in episode.traceback
