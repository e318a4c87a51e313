"""What a real run stores to explain its episodes, and what it keeps when it fails."""

import json
import math
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

import atoll
from atoll.cli.export import export
from atoll.store.folder import RunFolder
from tests.support.runs import Letters

KEY = "sk-0123456789abcdefABCDEF"


def exported(capsys, project, **options):
    capsys.readouterr()
    export(str(project.out), **options)
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_a_one_turn_task_keeps_what_its_command_printed_and_what_the_check_found(project, capsys):
    project.values["envs"] = [{"kind": "shell", "sandbox": "virtual"}]
    project.values["agent"] = {"kind": f"{__file__}:reads_the_file"}
    project.tasks([{"files": {"a.txt": f"hello {KEY}"}, "check": "echo no b; exit 3", "family": "files"}] * 2)
    project.train("steps=1")
    rows = exported(capsys, project)
    assert len(rows) == 8
    for row in rows:
        assert row["last_observations"] == [{"role": "tool", "name": "bash", "content": "hello <hidden>"}]
        assert row["row"] == {"files": {"a.txt": "hello <hidden>"}, "check": "echo no b; exit 3", "family": "files"}
        assert (row["grader"], row["threshold"], row["answer"]) == ("the task's check", 1, "I read it.")
        assert [row["info"][key] for key in ("expected", "found", "feedback")] == ["exit code 0", "exit code 3", "no b"]
    assert not any(KEY.encode() in data for data in project.snapshot().values())
    last_step = exported(capsys, project, format="atif")[0]["steps"][-1]
    assert last_step["observation"] == {"results": [{"content": "hello <hidden>"}]}


async def reads_the_file(policy, session):
    await policy.chat(session.messages)
    await session.call("bash", {"command": "cat a.txt"})
    return "I read it."


def test_only_what_answered_the_last_turn_is_stored_apart_and_a_warm_up_is_marked(project):
    project.train("algorithm.name=ppo", "algorithm.group_size=1", "algorithm.critic.warmup_steps=1")
    episodes = project.episodes()
    assert [episode.untrained for episode in episodes] == ["critic warm-up"] * 2 + [None] * 2
    assert all(episode.last_observations == [{"role": "user", "content": "more"}] for episode in episodes)


def test_only_the_episodes_of_a_mini_batch_that_was_skipped_are_marked(project, monkeypatch):
    from atoll.learn.learner import Learner

    def step(learner, samples, real=Learner.step, calls=count()):  # noqa: B008
        if next(calls) == 1:
            samples = [replace(sample, weight=math.nan) for sample in samples]
        return real(learner, samples)

    monkeypatch.setattr(Learner, "step", step)
    project.train("steps=1", "algorithm.mini_batches=2", "algorithm.tasks_per_step=4")
    assert [(step["skipped"], step["updates"]) for step in project.events("step")] == [(None, 1)]
    assert [episode.untrained for episode in project.episodes()] == ([None] * 4 + ["not finite"] * 4) * 2


def test_a_run_that_stops_on_failures_keeps_them_until_it_goes_on(project, capsys):
    flag = project.folder / "broken"
    project.values["envs"][0]["kind"] = f"{__file__}:BreaksAfterAStep"
    project.tasks([{"flag": str(flag)}] * 20)
    with pytest.raises(atoll.RunError, match="groups in a row"):
        project.train(watcher=lambda event, _: event["type"] == "step" and flag.touch())
    failed = [row for row in exported(capsys, project) if row["failure"]]
    assert len(failed) >= 16 * 4
    assert {(row["step"], row["detail"], len(row["turns"])) for row in failed} == {(2, "Outage: the grader broke", 2)}

    flag.unlink()
    project.train()
    assert not project.events("rollback")  # no step that was trained is lost
    rows = exported(capsys, project)
    assert len({row["id"] for row in rows}) == len(rows) == 16 and not any(row["failure"] for row in rows)


class BreaksAfterAStep:
    def open(self, task):
        return nullcontext(Letters(replace(task, data={"outage": Path(task.data["flag"]).exists()})))


def test_the_batch_on_which_a_credit_function_fails_is_kept(project):
    with pytest.raises(atoll.RunError, match="the credit function failed"):
        project.train(f"algorithm.credit={__file__}:no_credit")
    assert [(episode.step, episode.untrained) for episode in project.episodes()] == [(1, "the run failed")] * 8


def no_credit(groups):
    return {}


def test_the_held_out_episodes_that_crash_a_grader_are_kept(project, monkeypatch):
    monkeypatch.setattr("atoll.rollout.crashes.MAX_EARLY_CRASHES", 5)
    project.hold_out(6, crash=True)
    with pytest.raises(atoll.RunError, match="5 episodes of"):
        project.train()
    assert [(episode.split, episode.crash) for episode in project.episodes()] == [("eval", "grader")] * 5
    assert RunFolder.open(project.out).log.events[-1]["reason"] == "failed"
