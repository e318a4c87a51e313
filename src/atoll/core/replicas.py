"""Keep several replicas of a sampler or a rollout worker alive: lease them out, and replace those that die."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from atoll.core.errors import FailureClass, Lost, RunError
from atoll.core.restarts import MAX_DEATHS, Death, keep_alive

Record = Callable[..., None]  # this writes an event, given its type and its fields


class Runnable(Protocol):
    def run(self) -> Awaitable[Any]:
        """Run for as long as the part lives, and raise `Lost` if it dies."""


P = TypeVar("P", bound=Runnable)


@dataclass(eq=False)
class Replica(Generic[P]):
    part: P
    usable: bool = False
    made_progress: bool = False
    leases: Counter[str] = field(default_factory=Counter)  # by user
    death: asyncio.Future[str] = field(default_factory=asyncio.Future)  # its result is the cause

    def lose(self, cause: str) -> None:
        """Declare it dead, so that the pool replaces it."""
        if not self.death.done():
            self.death.set_result(cause)


class ReplicaPool(Generic[P]):
    """A pool works while `run` is running. `start(n)` starts replica `n`, which has at most `limit` leases at once."""

    def __init__(
        self,
        kind: FailureClass,
        count: int,
        start: Callable[[int], AbstractAsyncContextManager[P]],
        record: Record,
        limit: float = float("inf"),
    ) -> None:
        self.kind = kind
        self.count = count
        self.record = record
        self._start = start
        self._limit = limit
        self._replicas: dict[int, Replica[P]] = {}
        self._changed = asyncio.Event()
        self.has_room = asyncio.Event()  # no replica is started while this is clear
        self.has_room.set()

    @property
    def alive(self) -> list[Replica[P]]:
        return [replica for _, replica in sorted(self._replicas.items()) if not replica.death.done()]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            for index in range(self.count):
                self._tasks.create_task(self._supervise(index))

    async def ready(self) -> None:
        await self._until(lambda: len(self.alive) == self.count)

    @asynccontextmanager
    async def lease(self, user: str) -> AsyncIterator[P]:
        """Yield a replica that `user` is using already, or else the least busy one."""

        def free() -> list[Replica[P]]:
            return [replica for replica in self.alive if replica.usable and replica.leases.total() < self._limit]

        await self._until(free)
        replica = min(free(), key=lambda replica: (not replica.leases[user], replica.leases.total()))
        replica.leases[user] += 1
        try:
            yield replica.part
            replica.made_progress = True
        except Lost as lost:
            if lost.kind == self.kind:
                replica.lose(lost.detail)
            raise
        finally:
            replica.leases -= Counter([user])
            self._changed.set()

    def _arrived(self, replica: Replica[P]) -> None:
        """Take a replica that has just started into use. A subclass may first have to prepare it."""
        replica.usable = True

    async def _supervise(self, index: int) -> None:
        def replaced(cause: str) -> None:
            self.record("replaced", part=self.kind, index=index, cause=cause)

        death = await keep_alive(partial(self._live, index), replaced)
        assert death  # a replica never finishes
        raise RunError(f"{self.kind} {index} died {MAX_DEATHS} times in a row: {death.cause}")

    async def _live(self, index: int) -> Death:
        await self.has_room.wait()
        try:
            async with self._start(index) as part, asyncio.TaskGroup() as group:
                replica = self._replicas[index] = Replica(part)
                watch = group.create_task(self._watch(replica))
                self._arrived(replica)
                self._changed.set()
                cause = await replica.death
                watch.cancel()
        except Lost as lost:  # it died as it started
            return Death(lost.detail)
        return Death(cause, made_progress=replica.made_progress)

    async def _watch(self, replica: Replica[P]) -> None:
        try:
            await replica.part.run()
        except Lost as lost:
            replica.lose(lost.detail)

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
