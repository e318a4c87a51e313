"""Whole runs as islands. One pair is trained once, and broken on the way; most tests read what it left."""

import _thread
import json
import shutil
import signal
import threading
from concurrent.futures import wait
from contextlib import closing, suppress

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import atoll
from atoll.config.load import load
from atoll.report.gate_logs import from_runs
from atoll.run import local_islands
from atoll.run.step import RunOptimizer
from atoll.store.folder import RunFolder
from atoll.tasks.draw import Order
from tests.support.islands import SECRET, Sea, until
from tests.support.runs import Project

WORDS = "algorithm.name=sao algorithm.critic.warmup_steps=0 islands.count=2 islands.interval=3 islands.transport=int4"
STEPS = 7


def children():
    found = []
    for process in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            found += [process] * ("atoll" in process.cmdline())
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory, models):
    project = Project(tmp_path_factory.mktemp("islands"), models())
    project.hold_out(3)
    words = [*WORDS.split(), f"steps={STEPS}"]

    def break_things(event, _):
        if event["type"] == "step" and event["step"] == 3:
            next(process for process in children() if "syncer" in process.cmdline()).kill()
        if event["type"] == "step" and event["step"] == 4:
            _thread.interrupt_main()
            stopping.wait()
        if event["type"] == "stopping":
            stopping.set()

    stopping, handler = threading.Event(), signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATOLL_SECRET", "secret")
        with pytest.raises(KeyboardInterrupt):
            project.train(*words, watcher=break_things)
        assert not children()
        project.report = project.train(*words)
    signal.signal(signal.SIGINT, handler)
    assert not children()
    return project


@pytest.fixture
def pair(trained, monkeypatch):
    monkeypatch.setenv("ATOLL_SECRET", "secret")
    return trained


@pytest.mark.slow
def test_two_islands_end_with_one_model_through_a_killed_syncer_and_a_stop(pair):
    outs = pair.out, pair.out / "islands/1"
    assert pair.report.steps == STEPS and pair.report.policy_changed and pair.report.verdict != "not_evaluated"
    assert [event["resumed"] for event in pair.events("start")] == [0, 4] and not pair.events("eval", outs[1])
    for file in ("model/model.safetensors", f"checkpoints/step-{STEPS:08d}/critic/weights.safetensors"):
        first, second = (load_file(out / file) for out in outs)
        assert all(first[name].equal(second[name]) for name in first)
    # Each fragment was sent at its turns and at the end, and each time made one round with both islands in it.
    for out in outs:
        (end,) = pair.events("synced", out)
        assert end["rounds"] == {f"{model}-{n}": 3 for model in ("actor", "critic") for n in range(3)}
    moments = load_file(pair.out / f"checkpoints/step-{STEPS:08d}/actor/optimizer.safetensors")
    assert {int(value) for name, value in moments.items() if name.endswith("/step")} == {STEPS}
    assert max(event["gap"]["0"]["max"] for event in pair.events("step")) < 1e-3  # the sampler had the mixed weights
    proof = from_runs([str(pair.out)])
    assert (proof.changed, proof.served, proof.agreed, proof.failures) == (True, True, True, [])


@pytest.mark.slow
def test_islands_share_no_task_and_no_seed(pair):
    both = [episode for episode in pair.episodes() if episode.split == "train"]
    second = {episode.id: episode.task_id for episode in pair.episodes(pair.out / "islands/1")}
    assert len({each.id for each in both}) == len({each.seed for each in both}) == 2 * len(second) == 2 * STEPS * 8
    assert not {each.task_id for each in both if each.id not in second} & set(second.values())


@given(st.integers(1, 5), st.integers(0, 30), st.integers(0, 99))
def test_every_task_goes_to_one_island(count, more, seed):
    orders = [Order(count + more, seed, index, count) for index in range(count)]
    hands = [{order[cursor] for cursor in range(2 * (count + more))} for order in orders]
    assert sorted(task for hand in hands for task in hand) == list(range(count + more))


@pytest.mark.slow
def test_an_evaluation_says_which_weights_it_served(pair, tmp_path):
    report = atoll.evaluate(pair.path, {"out": tmp_path / "eval"}, checkpoint=pair.out)
    base, trained = (
        load_file(f"{folder}/model.safetensors") for folder in (pair.values["model"]["name"], pair.out / "model")
    )
    assert report.served["weights"] == pair.events("synced")[0]["weights"]["actor"]
    assert report.served["hash"] == pair.events("publish")[-1]["hash"]
    assert report.served["changed"] == sum(not base[name].equal(trained[name]) for name in base) > 0


@pytest.mark.slow
def test_the_gate_needs_every_island_that_finished(pair, tmp_path):
    def kinds(*places):
        return [failure.kind for failure in from_runs([*map(str, places)]).failures]

    for name, out in {"0": pair.out, "1": pair.out / "islands/1"}.items():
        (tmp_path / name).mkdir()
        shutil.copy(out / "events.jsonl", tmp_path / name)
    first, second = tmp_path / "0", tmp_path / "1"
    assert kinds(first, second) == [] and kinds(first) == kinds(second) == ["missing"]
    lines = (second / "events.jsonl").read_bytes().splitlines(keepends=True)
    end = next(n for n, line in enumerate(lines) if json.loads(line)["type"] == "synced")
    (second / "events.jsonl").write_bytes(b"".join(lines[:end]))
    assert kinds(first, second) == ["truncated"]
    (event_log := RunFolder(second).log).append("stop", reason="interrupted")
    assert kinds(first, second) == ["unfinished"]
    (end,) = pair.events("synced")
    event_log.append("synced", step=STEPS, rounds=end["rounds"], weights=end["weights"] | {"critic": "other"})
    event_log.append("stop", reason="finished")
    assert kinds(first, second) == ["diverged"]


class Halving(atoll.Sync):
    def after_step(self, step, tokens):
        actor = self.models["actor"]
        actor.write({name: value / 2 for name, value in actor.read(list(actor.shapes())).items()})
        return {"island": self.settings.index, "tokens": tokens}


def test_a_sync_of_your_own_runs_between_the_step_and_the_publication(project):
    project.train(f"islands.syncer={__file__}:Halving", "islands.index=1", "algorithm.lr=0")
    base, ended = (
        load_file(f"{folder}/model.safetensors") for folder in (project.values["model"]["name"], project.out / "model")
    )
    assert all(torch.equal(base[name] / 4, ended[name]) for name in base)
    assert [step["sync"] for step in project.events("step")] == [
        {"island": 1, "tokens": step["sampled_tokens"]} for step in project.events("step")
    ]
    assert len({event["hash"] for event in project.events("publish") if event["step"] < 2}) == 2


def test_mistakes_are_found_before_a_model_loads(project, monkeypatch):
    monkeypatch.delenv("ATOLL_SECRET", raising=False)
    with pytest.raises(atoll.UserError, match="set ATOLL_SECRET"):
        project.train("islands.index=0", "islands.syncer=http://127.0.0.1:1")
    with pytest.raises(atoll.UserError, match="disjoint tasks"):
        project.train("islands.count=21")
    assert not project.out.exists()


def test_a_new_run_on_an_old_syncer_is_refused_and_a_finished_island_needs_none(project, monkeypatch):
    monkeypatch.setenv("ATOLL_SECRET", SECRET.decode())
    outs = [project.folder / name for name in "ab"]
    with closing(Sea(project.folder, count=1, interval=2)) as sea:
        words = ["islands={count=1,index=0,interval=2,timeout=60}", f"islands.syncer={sea.url}", "steps=3"]
        assert not project.train(*words, f"out={outs[0]}").findings
        for _ in range(2):  # a refusal does not make the folder a known one
            with pytest.raises(atoll.UserError, match="has the rounds of an earlier run"):
                project.train(*words, f"out={outs[1]}")
        assert not project.events("step", outs[1]) and not (outs[1] / "model").exists()
        words.append("steps=4")
        assert project.train(*words, f"out={outs[0]}").steps == 4
    project.train(*words, f"out={outs[0]}")
    assert from_runs([str(outs[0])]).failures == []


def test_the_step_in_which_an_island_gives_up_stands(project, monkeypatch):
    monkeypatch.setenv("ATOLL_SECRET", SECRET.decode())
    with closing(Sea(project.folder, interval=1, delay=0)) as sea, pytest.raises(atoll.RunError, match="from island 1"):
        project.train("islands={index=0,interval=1,delay=0,timeout=0.2}", f"islands.syncer={sea.url}")
    assert [event["step"] for event in project.events("step")] == [1]


def test_a_long_episode_is_no_hang_and_a_stuck_learner_is(project, monkeypatch):
    monkeypatch.setenv("ATOLL_SECRET", SECRET.decode())
    gate, unstuck, step = project.folder / "gate", threading.Event(), RunOptimizer.step
    project.tasks([{"wait_for": str(gate)}] * 20)
    monkeypatch.setattr(RunOptimizer, "step", lambda *arguments: unstuck.wait() and step(*arguments))
    with closing(Sea(project.folder, count=1, timeout=1)) as sea:
        training = sea.pool.submit(project.train, "islands={count=1,index=0}", f"islands.syncer={sea.url}")
        try:
            until(lambda: gate.with_suffix(".asked").exists() or training.done())
            until(lambda: not sea.ask("status")["hung"])
            wait([training], 3)
            assert not sea.ask("status")["hung"]
            gate.touch()
            until(lambda: sea.ask("status")["hung"] == [0])
        finally:
            gate.touch()
            unstuck.set()
        assert training.result().steps == 2


@pytest.mark.slow
def test_a_run_on_one_machine_ends_without_an_island_that_is_stuck(project, monkeypatch):
    monkeypatch.setattr(local_islands, "SAVE_SECONDS", 0)

    def freeze(event, _):
        if event["type"] == "step" and event["step"] == 1:
            next(process for process in children() if "islands.index=1" in process.cmdline()).suspend()

    report = project.train("islands={quorum=1,grace=0,timeout=2}", watcher=freeze)
    assert report.steps == 2 and (project.out / "model").is_dir() and not children()
    assert "island 1 makes no progress" in project.events("lost")[0]["message"]


class Late(atoll.Sync):
    def should_stop(self, step):
        return True

    def finish(self, step):
        return Halving.after_step(self, step, 0) | {"step": step}


def test_an_island_that_takes_no_step_keeps_its_baseline_and_says_so(project):
    project.hold_out(2)
    report = project.train(f"islands.syncer={__file__}:Late", "islands.index=1")
    before, after = project.events("eval")
    assert (before["step"], after["step"]) == (0, 1) and before["weights"] == project.events("publish")[0]["hash"]
    assert "stopped_early" in [finding.code for finding in report.findings]


@pytest.mark.parametrize("name", ["sft", "dpo", "distill"])
def test_an_island_may_leave_the_evaluation_to_another(name):
    dropped = {f"envs.{n}.eval_tasks": None for n, env in enumerate(load(name).envs) if env.eval_tasks}
    assert (
        load(name, dropped | {"eval": {}, "islands": {"index": 1, "syncer": "http://127.0.0.1:1"}}).islands.index == 1
    )
