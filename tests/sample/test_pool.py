"""Pools of replicas, in whole runs of the embedded sampler."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager

import pytest

from atoll import RunError, UserError
from atoll.core.errors import Lost
from atoll.core.replicas import MAX_DEATHS, ReplicaPool
from atoll.placement.local import Placement


def mortal(monkeypatch, method, dies):
    """Each replica dies in the call of `method` for which `dies(replicas started, calls so far)` is true."""
    start, started = Placement.server, []

    @asynccontextmanager
    async def server(self, pool, index):
        async with start(self, pool, index) as engine:
            started.append(pool)
            number, calls, real = len(started), [], getattr(engine, method)

            async def call(*arguments):
                calls.append(dies(number, len(calls) + 1) or any(calls))
                if calls[-1]:
                    for waiting in engine._results.values():
                        if not waiting.done():
                            waiting.set_exception(Lost("sampler", "it was killed"))
                    raise Lost("sampler", "it was killed")
                return await real(*arguments)

            setattr(engine, method, call)
            yield engine

    monkeypatch.setattr(Placement, "server", server)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "at"), [("generate", 20), ("begin", 2), ("commit", 2)])
def test_a_dead_replica_is_replaced_and_the_run_is_the_same(project, monkeypatch, method, at):
    project.train("steps=3", f"out={project.folder / 'whole'}")
    mortal(monkeypatch, method, lambda number, calls: (number, calls) == (1, at))
    project.train("steps=3")
    assert [event["cause"] for event in project.events("replaced")] == ["it was killed"]
    ours, whole = (project.episodes(out) for out in (None, project.folder / "whole"))
    assert [(e.id, e.reward, len(e.turns)) for e in ours] == [(e.id, e.reward, len(e.turns)) for e in whole]


def test_a_replica_that_always_dies_stops_the_run_with_the_cause(project, monkeypatch):
    mortal(monkeypatch, "generate", lambda *_: True)
    with pytest.raises(RunError, match=f"sampler 0 died {MAX_DEATHS} times in a row: it was killed"):
        project.train()


def test_each_pool_gets_weights_at_its_own_interval(project):
    project.hold_out()
    report = project.train("steps=7", "max_lag=2", "publish_every=2", "eval.every=3", "eval.sampler={}")
    published = project.events("publish")
    assert [event["step"] for event in published if event["pool"] == "train"] == [0, 2, 4, 6, 7]
    served = {event["step"]: event["hash"] for event in published if event["pool"] == "eval"}
    assert {event["step"]: event["weights"] for event in project.events("eval")} == served
    assert list(served) == [0, 3, 6, 7] and len(set(served.values())) == 4 and report.steps == 7
    for episode in project.episodes():
        versions = {version for turn in episode.turns for version, _ in turn.versions}
        if episode.split == "eval":
            assert versions == {episode.step}
        elif not episode.dropped:
            assert all(version % 2 == 0 and episode.step - 1 - version <= 2 for version in versions)


async def test_a_group_stays_on_one_copy_and_groups_are_spread():
    class Part:
        run = asyncio.Event().wait

    @asynccontextmanager
    async def start(_):
        yield Part()

    spares = ReplicaPool("sampler", 2, start, print)
    running = asyncio.create_task(spares.run())
    await spares.ready()
    async with spares.lease("a") as first, spares.lease("a") as second, spares.lease("b") as other:
        assert first is second is not other
    running.cancel()


def test_a_secret_that_is_not_set_is_refused(project):
    with pytest.raises(UserError, match="secrets names NO_SUCH_KEY"):
        project.train("cluster={}", "secrets=['NO_SUCH_KEY']")


def test_full_weights_are_not_sent_to_a_quantised_server(project, models):
    model = shutil.copytree(models(), project.folder / "fp8")
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="vllm would hold this model quantised"):
        project.train(f"model.name={model}", "sampler.kind=vllm")


@pytest.mark.parametrize(("key", "message"), [("tensor", "2 key-value heads"), ("context", "a hybrid")])
def test_a_split_that_the_model_does_not_allow_is_refused_before_a_cluster_starts(project, models, key, message):
    with pytest.raises(UserError, match=message):
        project.train(f"model.name={models('qwen3_5')}", "cluster.learner_ranks=4", f"learner.{key}_parallel=4")


def test_a_fatal_error_does_not_quote_a_secret(project, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "hunter2")
    (project.folder / "hook.py").write_text("def hook(group):\n    raise PermissionError('hunter' + '2 is wrong')")
    with pytest.raises(RunError, match=r"\$JUDGE_KEY is wrong"):
        project.train("cloud={}", "secrets=['JUDGE_KEY']", f"algorithm.group_hook={project.folder}/hook.py:hook")


def test_a_merged_model_does_not_outlast_its_adapter(project):
    project.train("lora.merge=true")
    assert (project.out / "merged/config.json").exists()
    project.train("lora.merge=false", "steps=3")
    assert not (project.out / "merged").exists()
