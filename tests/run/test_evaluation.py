"""Evaluation alone: of a named checkpoint, and after an interruption."""

import signal
import time

import pytest

import atoll
from atoll.report.gate_logs import from_runs
from atoll.run import evaluation


def stop_after(kind, count=1, **fields):
    """A watcher that fails as a full disk would."""
    seen = []

    def watcher(event, episodes):
        seen.extend([event] * (event["type"] == kind and fields.items() <= event.items()))
        if len(seen) == count:
            seen.append(None)
            raise OSError("no space left")

    return watcher


@pytest.fixture
def saving(project, monkeypatch):
    monkeypatch.setattr(evaluation, "SAVE_SECONDS", 0)
    project.hold_out(6)
    return {"concurrency": 1, "eval.samples": 2}


def sampled(project, out=None):
    return [(e.task_id, e.seed, [turn.completion_ids for turn in e.turns]) for e in project.episodes(out)]


def test_an_interrupted_evaluation_runs_only_the_rest_and_ends_the_same(project, saving):
    whole = atoll.evaluate(project.path, saving | {"out": project.folder / "whole"})
    with pytest.raises(atoll.RunError):
        atoll.evaluate(project.path, saving, watcher=stop_after("eval_part", 2))
    assert sampled(project) == sampled(project, whole.out)[:4]  # those that had ended when it failed
    progress = []
    resumed = atoll.evaluate(project.path, saving, watcher=lambda event, _: progress.append(event.get("done")))
    assert [done for done in progress if done is not None] == [*range(4, 12)]
    assert (resumed.out, resumed.pass_at_k) == (str(project.out), whole.pass_at_k)
    assert sampled(project) == sampled(project, whole.out)
    assert atoll.evaluate(project.path, saving).out == f"{project.out}/evals/1"


def test_finished_tasks_are_stored_while_another_takes_long(project, monkeypatch):
    def open_gate(event, _):
        stored.extend(event["tasks"] if event["type"] == "eval_part" else ())
        if sorted(stored) == [0, 1, 2]:
            gate.touch()

    monkeypatch.setattr(evaluation, "SAVE_SECONDS", 0.5)
    gate, stored = project.folder / "open", []
    project.tasks([{}] * 3 + [{"wait_for": str(gate)}], "eval_tasks")
    atoll.evaluate(project.path, {"eval.samples": 1, "agent.timeout": 120}, watcher=open_gate)
    assert gate.exists()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_keyed_checkpoints_evaluation_resumes_with_its_children(project, saving, monkeypatch, scheme):
    monkeypatch.setattr("atoll.agents.delegation.parse_subtasks", lambda reply: ["left", "right"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "cache"))
    monkeypatch.setenv("ATOLL_SECRET", "s" * 32)
    project.hold_out(3)
    out = f"{scheme}{project.out}"
    settings = saving | {"out": out, "steps": 1, "agent.delegation": {"max_depth": 1, "max_children": 2}}
    trained = atoll.train(project.path, settings)
    assert project.events("eval_part") and not from_runs([out]).failures
    with pytest.raises(atoll.RunError):
        atoll.evaluate(project.path, settings, checkpoint=out, watcher=stop_after("eval_part", 2))
    resumed = atoll.evaluate(project.path, settings, checkpoint=out)
    assert (resumed.out, resumed.pass_at_k) == (f"{out}/evals/1", trained.pass_at_k)
    there = project.out / "evals/1"
    assert [(event["step"], event["resumed"]) for event in project.events("eval", there)] == [(0, 0), (1, 2)]
    again = project.episodes(there)
    assert [episode.depth for episode in again] == [0, 1, 1] * 6
    assert sampled(project, there) == sampled(project)[-len(again) :]


def test_other_settings_do_not_take_up_an_interrupted_evaluation(project, saving):
    with pytest.raises(atoll.RunError):
        atoll.evaluate(project.path, saving, watcher=stop_after("eval_part"))
    other = atoll.evaluate(project.path, saving | {"eval.temperature": 0.5})
    assert other.out.endswith("evals/1") and project.events("eval", other.out)[0]["resumed"] == 0


def test_training_takes_up_a_periodic_evaluation(project, saving):
    settings = saving | {"eval.every": 1, "checkpoint.every": 1}
    with pytest.raises(atoll.RunError):
        atoll.train(project.path, settings, watcher=stop_after("eval_part", 3, step=1))
    atoll.train(project.path, settings)
    assert [(event["step"], event["resumed"]) for event in project.events("eval")] == [(0, 0), (1, 3), (2, 0)]


@pytest.mark.slow
def test_a_signal_to_stop_keeps_the_finished_tasks(project):
    gate = project.folder / "open"
    project.tasks([{}] * 3 + [{"wait_for": str(gate)}], "eval_tasks")
    process = project.start("concurrency=1", "eval.samples=1", "steps=0")
    while not gate.with_suffix(".asked").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert "The same command resumes" in process.communicate()[0]
    gate.touch()
    project.train("concurrency=1", "eval.samples=1", "steps=0")
    assert project.events("eval")[0]["resumed"] == 3


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_named_checkpoint_is_evaluated(project, monkeypatch, scheme):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "cache"))
    project.hold_out(2)
    project.train("checkpoint.every=1")
    hashes = {event["step"]: event["hash"] for event in project.events("publish")}
    report = atoll.evaluate(project.path, checkpoint=f"{scheme}{project.out}/checkpoints/step-1")
    assert (report.steps, report.served["hash"]) == (1, hashes[1]) and hashes[1] != hashes[2]
    with pytest.raises(atoll.UserError, match="no checkpoint step-00000007; it keeps step-00000001, step-00000002"):
        atoll.evaluate(project.path, checkpoint=f"{scheme}{project.out}/checkpoints/step-7")
