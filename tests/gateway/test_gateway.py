import asyncio
import signal
import sys

import httpx
import psutil
import pytest

from atoll.core.errors import RunError, UserError
from atoll.core.records import Episode
from atoll.gateway.gateway import Gateway, GatewaySettings, address, listen
from benchmarks.gateway import NoTask, crowd
from tests.support.chats import budget, folder, renderer, user
from tests.support.scripted import ScriptedSampler

ONE = GatewaySettings(workers=1)


def workers(parent=None):
    return {child for child in psutil.Process(parent).children() if "atoll.gateway.worker" in child.cmdline()}


async def status(endpoint):
    async with httpx.AsyncClient(headers={"x-api-key": endpoint.key}, verify=False) as http:
        return (await http.post(f"{endpoint.url}/v1/chat/completions", json={"messages": [user("hi")]})).status_code


async def test_a_worker_ignores_ctrl_c_and_its_death_ends_the_run():
    chat, others = renderer("smollm2"), workers()
    async with Gateway(chat, ONE) as gateway:
        (worker,), policy = (
            workers() - others,
            gateway.policy(ScriptedSampler(chat, ["ok"]), Episode("e", "t", "g"), budget()),
        )
        with pytest.raises(RunError, match="killed by signal 9"):
            async with policy.serve(NoTask()) as endpoint:
                worker.send_signal(signal.SIGINT)
                assert endpoint.host == "127.0.0.1" and await status(endpoint) == 200
                worker.kill()
                with pytest.raises(RunError, match="killed by signal 9"):
                    await gateway.watch()
        assert policy.answer == "ok"


async def test_a_broken_sampler_ends_the_run_and_no_worker_is_left():
    chat, others = renderer("smollm2"), workers()
    async with Gateway(chat, ONE) as gateway:
        policy = gateway.policy(ScriptedSampler(chat, [RunError("the engine died")]), Episode("e", "t", "g"), budget())
        async with policy.serve(NoTask()) as endpoint:
            assert await status(endpoint) == 500
        with pytest.raises(RunError, match="the engine died"):
            await gateway.watch()
    assert policy.failure.kind == "sampler" and workers() == others


async def test_a_port_in_use_is_a_user_error():
    with listen("127.0.0.1", 0) as taken, pytest.raises(UserError, match=r"cannot listen on 127\.0\.0\.1, port"):
        async with Gateway(renderer("smollm2"), GatewaySettings(port=address(taken)[1])):
            pass


RUN = """
import asyncio, pathlib, sys
from atoll.gateway.gateway import Gateway, GatewaySettings
from atoll.gateway.render import ChatSettings, Renderer

async def main():
    async with Gateway(Renderer.load(pathlib.Path(sys.argv[1]), ChatSettings()), GatewaySettings(workers=2)):
        print(flush=True)
        await asyncio.Future()

asyncio.run(main())
"""


@pytest.mark.slow
async def test_workers_die_with_a_killed_run():
    run = await asyncio.create_subprocess_exec(
        sys.executable, "-c", RUN, folder("smollm2"), stdout=asyncio.subprocess.PIPE
    )
    await run.stdout.readline()
    children = workers(run.pid)
    run.kill()
    await run.wait()
    assert len(children) == 2
    async with asyncio.timeout(30):
        while children & {p for p in psutil.process_iter(["status"]) if p.info["status"] != psutil.STATUS_ZOMBIE}:
            await asyncio.sleep(0.05)


@pytest.mark.slow
async def test_500_episodes_at_once_lose_and_cross_nothing():
    assert (await crowd(renderer("smollm2"), episodes=500, turns=4))[0] == 2000
