from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest_asyncio

from atoll.core.environment import Observation, Session
from atoll.core.records import Episode
from atoll.gateway.gateway import Gateway, GatewaySettings
from tests.support.chats import BASH, budget, renderer
from tests.support.scripted import ScriptedSampler


class Echo(Session):
    tools = (BASH,)

    async def call(self, name, arguments):
        return Observation(f"{name} ran {arguments['command']}")

    async def grade(self, reply, episode):
        raise NotImplementedError


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def served():
    """`async with served(script) as s`: an episode on a real worker, with Qwen3's template."""
    chat = renderer("qwen3")
    async with Gateway(chat, GatewaySettings(workers=1, max_request_mb=1)) as gateway:

        @asynccontextmanager
        async def serve(script, sandbox=None, **limits):
            sampler = ScriptedSampler(chat, script)
            episode, session = Episode("e", "t", "g"), Echo()
            policy, session.sandbox = gateway.policy(sampler, episode, budget(**limits)), sandbox
            async with policy.serve(session) as endpoint:
                headers = {"authorization": f"Bearer {endpoint.key}"}
                async with httpx.AsyncClient(base_url=f"{endpoint.url}/v1", headers=headers, verify=False) as http:
                    yield SimpleNamespace(policy=policy, episode=episode, sampler=sampler, endpoint=endpoint, http=http)

        yield serve
