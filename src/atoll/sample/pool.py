"""A pool of sampler replicas. A replica is used only after it has proved that it serves the learner's weights."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any

from atoll.core.errors import Lost, RunError
from atoll.core.replicas import Record, Replica, ReplicaPool
from atoll.model.weights import Receiver, Weights
from atoll.sample.server import Server


class SamplerPool(ReplicaPool[Server]):
    restore: Callable[[], Coroutine[Any, Any, None]]  # makes the learner publish again, for a replacement replica

    def __init__(
        self, name: str, count: int, start: Callable[[int], AbstractAsyncContextManager[Server]], record: Record
    ) -> None:
        super().__init__("sampler", count, start, record)
        self.name = name
        self.weights: Weights | None = None  # describes the weights that are being served
        self._published = False

    async def publish(self, send: Callable[[list[Receiver]], Awaitable[Weights]]) -> bool:
        """Update the weights of every replica. Return False if none of them survived to take the update.

        `send` makes the learner send its weights to the receivers. Calls to this method must not overlap.
        """
        self._published = True
        await self._until(lambda: self.alive or not self.has_room.is_set())
        receivers = await self._call_all(self.alive, lambda server: server.begin())
        weights = await send(list(receivers.values()))
        served = await self._call_all(list(receivers), lambda server: server.commit(weights))
        if not served:
            return False
        wrong = next((served_hash for served_hash in served.values() if served_hash != weights.hash), None)
        self.record(
            "publish",
            step=weights.version,
            replicas=len(served),
            hash=weights.hash,
            acknowledged=wrong or weights.hash,
            pool=self.name,
        )
        if wrong:
            raise RunError(f"the sampler serves weights {wrong}, but the learner published {weights.hash}")
        self.weights = weights
        for replica in served:
            replica.usable = True
        self._changed.set()
        return True

    async def forget(self) -> None:
        await self._call_all(self.alive, lambda server: server.forget())

    async def sleep(self) -> None:
        """Free the GPUs for the learner, after waiting for any replica that is still starting."""
        await self.ready()
        self.has_room.clear()
        await self._call_all(self.alive, lambda server: server.sleep())

    def _arrived(self, replica: Replica[Server]) -> None:
        if self._published:
            self._tasks.create_task(self.restore())

    async def _call_all(
        self, replicas: list[Replica[Server]], call: Callable[[Server], Awaitable[Any]]
    ) -> dict[Any, Any]:
        """Make the call on all these replicas at once. Return the results of those that are still alive."""
        results = await asyncio.gather(*(call(replica.part) for replica in replicas), return_exceptions=True)
        for replica, result in zip(replicas, results, strict=True):
            if isinstance(result, Lost):
                replica.lose(result.detail)
            elif isinstance(result, BaseException) and not replica.death.done():
                raise result
        return {replica: result for replica, result in zip(replicas, results, strict=True) if not replica.death.done()}
