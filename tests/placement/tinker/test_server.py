import asyncio
from dataclasses import replace

import pytest

from atoll.core.errors import EpisodeFailure, RunError
from atoll.core.sampling import Request
from atoll.placement.tinker import service
from atoll.placement.tinker.server import HostedServer
from tests.support import tensors

REQUEST = Request([5, 6, 7], max_tokens=4, seed=2**52 + 1)


@pytest.fixture
async def served(session, hosted):
    actor, server = await asyncio.to_thread(hosted, "algorithm.lr=1e-3"), HostedServer(session)
    await server.commit(await asyncio.to_thread(actor.publish, 0))
    return actor, server


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def test_a_grammar_stops_the_run(served):
    with pytest.raises(RunError, match="neither sample nor train under a grammar"):
        await served[1].generate(replace(REQUEST, grammar='start: "a"'))


async def test_settings_stops_and_versions(stand_in, served):
    actor, server = served
    whole = await server.generate(REQUEST)
    (scores,) = await asyncio.to_thread(actor.score, [tensors.sample([5, 6, 7, *whole.ids], range(3, 7))])
    assert (whole.logprobs, whole.versions, whole.finish) == (pytest.approx(scores, abs=1e-4), [(0, 4)], "length")
    stopped = await server.generate(replace(REQUEST, stop_ids=(whole.ids[0],)))
    assert (stopped.ids, stopped.finish) == (whole.ids[:1], "stop")

    # A request that is under way keeps the version that it began on.
    early = asyncio.create_task(server.generate(REQUEST))
    await asyncio.sleep(0)
    await asyncio.to_thread(actor.step, tensors.forest()[:2])
    await server.commit(await asyncio.to_thread(actor.publish, 1))
    assert await early == whole
    late = await server.generate(replace(REQUEST, temperature=0.5, top_p=0.9, top_k=7))
    assert late.versions == [(1, 4)]
    assert [stand_in.sampled[-1][key] for key in ("temperature", "top_p", "top_k")] == [0.5, 0.9, 7]


@pytest.mark.parametrize("noise", [0.0, 0.01])
async def test_a_stale_sampler_is_caught_through_noise(stand_in, served, noise):
    (actor, server), stand_in.noise = served, noise
    for version in (1, 2):
        await asyncio.to_thread(actor.step, tensors.forest()[:2])
        await server.commit(await asyncio.to_thread(actor.publish, version))
    stand_in.stale = True
    with pytest.raises(RunError, match=r"does not serve version 3.*answers like version 0"):
        await server.commit(await asyncio.to_thread(actor.publish, 3))


async def test_a_sampler_of_another_model_is_caught(served):
    actor, server = served
    weights = await asyncio.to_thread(actor.publish, 0)
    with pytest.raises(RunError, match="off by 1"):
        await HostedServer(server._service).commit(replace(weights, probe=[each - 1 for each in weights.probe]))


async def test_faults(stand_in, served):
    server = served[1]
    stand_in.faults["asample"] = ["error", 429, 401, "pending"]
    with pytest.raises(EpisodeFailure, match="broken for"):
        await server.generate(REQUEST)
    with pytest.raises(RunError, match="refuses to sample"):  # having waited out the rate limit
        await server.generate(REQUEST)
    asked = stand_in.calls.count("retrieve_future")
    waiting = asyncio.create_task(server.generate(REQUEST))
    await until(lambda: stand_in.calls.count("retrieve_future") > asked)
    waiting.cancel()
    await until(lambda: "cancel_future" in stand_in.calls)
    assert len((await server.generate(replace(REQUEST, seed=1))).ids) == 4


async def test_a_silent_service_ends_the_run(stand_in, session, monkeypatch):
    monkeypatch.setattr(service, "POLL", 0.01)
    monkeypatch.setattr(service, "OUTAGE", 0.05)
    stand_in.down = True
    with pytest.raises(RunError, match="status 503"):
        await HostedServer(session).run()
