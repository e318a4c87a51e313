import asyncio
import threading
from dataclasses import replace

import numpy as np
import pytest

from atoll.core.errors import EpisodeFailure, RunError, UserError
from atoll.core.sampling import Request
from atoll.sample.external import connect
from tests.sample.external.test_client import policy, replica, until  # noqa: F401 (fixtures)
from tests.sample.external.test_runs import assert_on_policy, table
from tests.support.mixtures import mixture, own_experts

FLAG = "--enable-return-routed-experts"
REQUEST = Request([5, 6, 7, 8], 6, seed=1, experts_from=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return mixture(tmp_path_factory.mktemp("mixture"), hidden_size=128, head_dim=32)


async def test_a_reply_that_an_update_interrupts_has_each_tokens_experts_once(kind, by_url, replica, policy):  # noqa: F811
    engine = by_url(kind, FLAG)
    async with connect(replace(replica(engine), routing_replay=True)) as server:
        await policy.publish(server)
        assert (await server.generate(replace(REQUEST, experts_from=None))).experts is None
        engine.tokens = threading.Semaphore(2)
        reply = asyncio.create_task(server.generate(REQUEST))
        await until(lambda: not engine.tokens._value)
        await policy.publish(server)
        engine.tokens = None
        completion = await reply
    assert engine.calls.count("/generate" if kind == "sglang" else "/inference/v1/generate") >= 5
    assert np.array_equal(completion.experts, own_experts(policy.model, REQUEST.prompt_ids + completion.ids)[1:])


async def test_a_server_without_experts_is_refused_only_if_the_recipe_asks_for_them(kind, by_url, replica, policy):  # noqa: F811
    engine = by_url(kind, *([FLAG, "--moe-runner-backend=other"] if kind == "sglang" else []))
    async with connect(replace(replica(engine), routing_replay=None)) as server:
        await policy.publish(server)
        assert (await server.generate(REQUEST)).experts is None
    with pytest.raises(UserError, match=FLAG):
        async with connect(replace(replica(engine), routing_replay=True)):
            pass


async def test_too_few_experts_fail_the_episode(kind, by_url, replica, policy):  # noqa: F811
    engine = by_url(kind, FLAG)
    async with connect(replace(replica(engine), routing_replay=None)) as server:
        await policy.publish(server)
        whole = engine.experts
        engine.experts = lambda *arguments: whole(*arguments)[1:]
        with pytest.raises(EpisodeFailure, match="did not give the experts of 8 tokens"):
            await server.generate(REQUEST)


@pytest.mark.parametrize("kind", ["vllm"])
@pytest.mark.parametrize("args", ["--moe-backend=other", "--pipeline-parallel-size=2"])
async def test_the_default_never_keeps_a_server_from_starting(kind, engines, replica, policy, args):  # noqa: F811
    given = replica(command=engines.command(kind), args=[args])
    async with connect(replace(given, routing_replay=None)) as server:
        await policy.publish(server)
        assert (await server.generate(REQUEST)).experts is None
    assert [engine.args.enable_return_routed_experts for engine in engines.made] == [True, False]
    assert "without routing replay" in given.log.read_text()
    with pytest.raises(RunError, match="as it started"):
        await connect(replace(given, routing_replay=True)).__aenter__()


@pytest.mark.slow
def test_a_started_server_gives_a_run_its_experts(project, kind, command):
    project.train(*table(kind=kind, command=command), "steps=1")
    assert_on_policy(project, steps=1)
    assert project.events("step")[0]["gap"]["0"]["experts"] < 0.02
