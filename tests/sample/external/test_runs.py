import itertools
import json
import os
import signal
import threading

import pytest

from atoll.core.errors import Lost, RunError
from atoll.learn.actor import Actor
from atoll.run.learners import Learners
from atoll.sample.external.client import Client
from atoll.sample.external.transfer import FileReceiver
from atoll.tasks.draw import Order

pytestmark = pytest.mark.slow


def table(name="sampler", **keys):
    return [f"{name}.{key}={json.dumps(value)}" for key, value in keys.items()]


def assert_on_policy(project, steps=2):
    events = project.events("step")
    assert len(events) == steps and all(event["gap"]["0"]["max"] < 1e-3 for event in events)
    assert len({event["hash"] for event in project.events("publish")}) == steps + 1
    assert all(episode.status == "ok" for episode in project.episodes())


@pytest.mark.parametrize("words", ["", "sampler.transfer=collective", "lora.rank=4"])
def test_a_started_server_trains(project, kind, command, engines, words, monkeypatch):
    monkeypatch.delenv("NCCL_CUMEM_ENABLE", raising=False)
    project.train(*table(kind=kind, command=command), *words.split())
    assert_on_policy(project)
    assert all(len(engine.adapters) == ("lora" in words) for engine in engines.made)
    cumem = "0" if kind == "sglang" and "collective" in words else None
    assert {each.get("NCCL_CUMEM_ENABLE") for each in (os.environ, *(e.environment for e in engines.made))} == {cumem}


def test_two_servers_by_url_and_a_pool_for_evaluation(project, by_url):
    project.hold_out(2)
    first, second, judge = by_url("sglang"), by_url("sglang"), by_url("vllm")
    project.train(
        *table(kind="sglang", urls=[first.url, second.url + "/v1/"], transfer="collective"),
        *table("eval.sampler", kind="vllm", urls=[judge.url], folder=str(project.folder / "shared")),
        "eval.samples=1",
    )
    assert_on_policy(project)
    published = [(event["pool"], event["step"], event["replicas"]) for event in project.events("publish")]
    assert sorted(published) == [("eval", 0, 1), ("eval", 2, 1), ("train", 0, 2), ("train", 1, 2), ("train", 2, 2)]
    # More requests than the checks and probes, so each had episodes.
    assert all(sum("generate" in route for route in each.calls) > 5 for each in (first, second, judge))


def test_a_killed_replica_is_replaced(project, engines):
    once = threading.Lock()

    def prepare(engine):
        def before(route):
            if "generate" in route and engine.calls.count(route) >= 5 and once.acquire(blocking=False):
                engine.dead = True
                os.kill(engine.pid, signal.SIGKILL)

        engine.before = before

    engines.prepare = prepare
    project.train(*table(kind="vllm", command=engines.command("vllm")))
    assert_on_policy(project)
    assert len(engines.made) == 2 and [event["part"] for event in project.events("replaced")] == ["sampler"]


@pytest.mark.parametrize(("kind", "words"), [("vllm", "model.precision=bf16"), ("sglang", "lora.rank=4")])
def test_an_ignored_update_stops_the_run(project, engines, kind, words):
    engines.prepare = lambda engine: setattr(engine, "deaf", True)
    with pytest.raises(RunError, match="does not serve the weights of step 1"):
        project.train(*table(kind=kind, command=engines.command(kind)), "algorithm.lr=1e-5", words)


def test_taking_turns_on_a_gpu(project, engines, monkeypatch):
    order, names = [], {"/release_memory_occupation": "sleep", "/resume_memory_occupation": "resume"}
    names["/load_lora_adapter"] = "load"
    engines.prepare = lambda engine: setattr(engine, "before", lambda r: r in names and order.append(names[r]))
    for method in ("wake", "offload"):
        monkeypatch.setattr(Learners, method, lambda _, method=method: order.append(method))
    write = FileReceiver.__call__
    monkeypatch.setattr(FileReceiver, "__call__", lambda self, part: (write(self, part), order.append("stage")))
    project.train(*table(kind="sglang", command=engines.command("sglang"), shares_gpu=True), "lora.rank=4")
    assert_on_policy(project)
    turns = [word for word, last in zip(order, [None, *order], strict=False) if word != last]
    assert turns[:19] == ["offload", *["sleep", "wake", "stage", "offload", "resume", "load"] * 3]


def test_with_a_lag_replies_span_versions(project, engines):
    """The second step's tasks are the long ones. Each gets one token, and no more until the first update."""

    def prepare(engine):
        sample = engine.sample

        def stalling(name, prompt, adapter, count, *settings):
            if len(prompt) > 200 and engine.version.endswith("-1"):
                reply = sample(name, prompt, adapter, 1, *settings)
                engine.running[name] = aborted = threading.Event()
                stalled.set()
                aborted.wait(120)
                del engine.running[name]
                return reply
            if count > 1 and len(prompt) < 200:
                stalled.wait(120)
            return sample(name, prompt, adapter, count, *settings)

        engine.sample = stalling

    stalled, engines.prepare, order = threading.Event(), prepare, Order(20, 0)
    project.tasks([{} if n in (order[0], order[1]) else {"prompt": "x" * 200} for n in range(20)])
    project.train(*table(kind="vllm", command=engines.command("vllm")), "max_lag=1", "agent.max_turns=1")
    assert [(0, 1), (1, 3)] in [turn.versions for episode in project.episodes() for turn in episode.turns]


def test_a_server_that_dies_as_it_wakes_is_replaced_while_the_learner_is_off_the_gpu(project, engines, monkeypatch):
    order, commit, publish = [], Client.commit, Actor.publish

    async def mortal(self, weights):
        if weights.version == 1 and len(engines.made) == 1:
            raise Lost("sampler", "out of memory")
        return await commit(self, weights)

    engines.prepare = lambda _: order.append("start")
    for method in ("wake", "offload"):
        monkeypatch.setattr(Learners, method, lambda _, method=method: order.append(method))
    monkeypatch.setattr(Client, "commit", mortal)
    monkeypatch.setattr(Actor, "publish", lambda *arguments: (order.append("publish"), publish(*arguments))[1])
    project.train(*table(kind="sglang", command=engines.command("sglang"), shares_gpu=True))
    assert_on_policy(project)
    after = {word: {before for before, each in itertools.pairwise(order) if each == word} for word in order}
    assert order.count("start") == 2 and after["start"] == {"offload"} and after["publish"] == {"wake"}
