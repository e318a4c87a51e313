"""The learner and the sampler are on the Tinker service. Agents, environments and the loss stay here."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from atoll.core.records import Split
from atoll.learn.protocol import ActorProtocol
from atoll.model.hardware import Hardware
from atoll.placement.local import Placement
from atoll.placement.tinker.actor import HostedActor
from atoll.placement.tinker.server import HostedServer
from atoll.placement.tinker.service import Service
from atoll.sample.server import Server


class TinkerPlacement(Placement):
    async def __aenter__(self) -> Self:
        recipe = self.plan.recipe
        assert recipe.tinker
        self.hardware = Hardware("tinker", "bf16")
        self._service = await self.compute(Service, recipe.tinker.url, recipe.model.name, self.plan.context)
        return self

    async def __aexit__(self, *raised: object) -> None:
        # This must not run on `compute`, which may be waiting for the service until this tells it to stop.
        await asyncio.to_thread(self._service.close, any(raised))

    def actor(self) -> ActorProtocol:
        return HostedActor(self._service, self.plan.recipe, self.plan.model)

    @asynccontextmanager
    async def server(self, pool: Split, index: int) -> AsyncIterator[Server]:
        yield HostedServer(self._service)
