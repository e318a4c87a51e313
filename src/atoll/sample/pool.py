"""A pool of sampler replicas. Only one that has proved that it serves the pool's weights is lent out."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any

from atoll.core.errors import Lost, RunError
from atoll.core.replicas import Record, Replica, ReplicaPool
from atoll.model.weights import Receiver, Weights
from atoll.sample.server import Server


class SamplerPool(ReplicaPool[Server]):
    restore: Callable[[], Coroutine[Any, Any, None]]  # has the learner publish again, for a new replica

    def __init__(
        self, name: str, count: int, start: Callable[[int], AbstractAsyncContextManager[Server]], record: Record
    ) -> None:
        super().__init__("sampler", count, start, record)
        self.name = name
        self.weights: Weights | None = None  # those being served
        self._published = False

    async def publish(self, send: Callable[[list[Receiver]], Awaitable[Weights]]) -> bool:
        """`send` has the learner hand its weights to the receivers. One at a time. False if no replica took them."""
        self._published = True
        await self._until(lambda: self.alive or not self.has_room.is_set())
        receivers = await self._each(self.alive, lambda server: server.begin())
        weights = await send(list(receivers.values()))
        if not (served := await self._each(list(receivers), lambda server: server.commit(weights))):
            return False
        wrong = next((each for each in served.values() if each != weights.hash), None)
        facts = {"hash": weights.hash, "acknowledged": wrong or weights.hash, "pool": self.name}
        self.record("publish", step=weights.version, replicas=len(served), **facts)
        if wrong:
            raise RunError(f"the sampler serves weights {wrong}, but the learner published {weights.hash}")
        self.weights = weights
        for replica in served:
            replica.usable = True
        self._changed.set()
        return True

    async def forget(self) -> None:
        await self._each(self.alive, lambda server: server.forget())

    async def sleep(self) -> None:
        """Leave the GPU to the learner. One that is starting is waited for."""
        await self.ready()
        self.has_room.clear()
        await self._each(self.alive, lambda server: server.sleep())

    def _arrived(self, replica: Replica[Server]) -> None:
        if self._published:
            self._tasks.create_task(self.restore())

    async def _each(self, replicas: list[Replica[Server]], call: Callable[[Server], Awaitable[Any]]) -> dict[Any, Any]:
        """The answers of those that are still there."""
        results = await asyncio.gather(*(call(replica.part) for replica in replicas), return_exceptions=True)
        for replica, result in zip(replicas, results, strict=True):
            if isinstance(result, Lost):
                replica.lose(result.detail)
            elif isinstance(result, BaseException) and not replica.death.done():
                raise result
        return {replica: result for replica, result in zip(replicas, results, strict=True) if not replica.death.done()}
