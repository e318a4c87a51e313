"""A pool of sampler replicas: where an episode goes, how weights reach them all, and what replaces a dead one."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from atoll.core.errors import Lost, RunError
from atoll.model.weights import Receiver, Weights
from atoll.sample.server import Server

# Deaths in a row, with no episode finished between them, after which the cause is taken to be lasting.
MAX_DEATHS = 3
# Has the learner send its weights, as of a version, to these receivers.
Send = Callable[[list[Receiver]], Awaitable[Weights]]
Record = Callable[..., None]


@dataclass(eq=False)
class _Slot:
    server: Server | None = None
    serving: bool = False  # it has the pool's weights
    groups: Counter[str] = field(default_factory=Counter)  # episodes under way, by group
    deaths: int = 0
    lost: asyncio.Future[str] | None = None

    @property
    def alive(self) -> bool:
        return bool(self.lost and not self.lost.done())

    def lose(self, server: Server, cause: str) -> None:
        if server is self.server and self.lost and self.alive:
            self.serving = False
            self.lost.set_result(cause)


class Samplers:
    """`start(n)` gives replica `n`. `run` must be running, and `restore` is called when a new replica needs weights."""

    def __init__(
        self, name: str, count: int, start: Callable[[int], AbstractAsyncContextManager[Server]], record: Record
    ) -> None:
        self.name, self._start, self._record = name, start, record
        self.weights: Weights | None = None  # those being served
        self.restore: Callable[[], Coroutine[Any, Any, None]] | None = None
        self._slots = [_Slot() for _ in range(count)]
        self._changed = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for index, slot in enumerate(self._slots):
                group.create_task(self._keep(index, slot, group))

    async def ready(self) -> None:
        await self._until(lambda: all(slot.server for slot in self._slots))

    @asynccontextmanager
    async def lease(self, group: str) -> AsyncIterator[Server]:
        """One replica for a whole episode: its group's, since they share a prefix, or else the least busy."""
        await self._until(lambda: any(slot.serving for slot in self._slots))
        slot = min((s for s in self._slots if s.serving), key=lambda s: (not s.groups[group], s.groups.total()))
        server = slot.server
        assert server
        slot.groups[group] += 1
        try:
            yield server
            slot.deaths = 0
        except Lost as lost:
            if lost.kind == "sampler":
                slot.lose(server, lost.detail)
            raise
        finally:
            slot.groups -= Counter([group])

    async def publish(self, send: Send) -> Weights:
        """Returns once every replica alive has proved that it serves the weights. One publication at a time."""
        while True:
            await self._until(lambda: any(slot.alive for slot in self._slots))
            receivers = await self._each(self._slots, lambda server: server.begin())
            servers = {slot: slot.server for slot in receivers}
            weights = await send(list(receivers.values()))
            begun = [slot for slot in receivers if slot.server is servers[slot]]
            served = await self._each(begun, lambda server: server.commit(weights))  # noqa: B023
            if served:
                break
        wrong = next((each for each in served.values() if each != weights.hash), None)
        facts = {"hash": weights.hash, "acknowledged": wrong or weights.hash, "pool": self.name}
        self._record("publish", step=weights.version, replicas=len(served), **facts)
        if wrong:
            raise RunError(f"the sampler serves weights {wrong}, but the learner published {weights.hash}")
        self.weights = weights
        for slot in served:
            slot.serving = slot.alive
        self._changed.set()
        return weights

    async def forget(self) -> None:
        await self._each(self._slots, lambda server: server.forget())

    async def sleep(self) -> None:
        await self._each(self._slots, lambda server: server.sleep())

    async def _each(self, slots: list[_Slot], call: Callable[[Server], Awaitable[Any]]) -> dict[_Slot, Any]:
        """The results of those that are still there."""
        alive = {slot: slot.server for slot in slots if slot.server and slot.alive}
        results = await asyncio.gather(*map(call, alive.values()), return_exceptions=True)
        answers = {}
        for (slot, server), result in zip(alive.items(), results, strict=True):
            if isinstance(result, Lost):
                slot.lose(server, result.detail)
            elif isinstance(result, BaseException):
                raise result
            elif server is slot.server:
                answers[slot] = result
        return answers

    async def _keep(self, index: int, slot: _Slot, beside: asyncio.TaskGroup) -> None:
        while True:
            async with self._start(index) as server, asyncio.TaskGroup() as group:
                slot.server, slot.lost = server, asyncio.get_running_loop().create_future()
                self._changed.set()
                watch = group.create_task(self._watch(slot, server))
                if self.weights and self.restore:
                    beside.create_task(self.restore())
                cause = await slot.lost
                slot.server = None
                watch.cancel()
            slot.deaths += 1
            if slot.deaths >= MAX_DEATHS:
                raise RunError(f"sampler {index} died {slot.deaths} times in a row: {cause}")
            self._record("replaced", part="sampler", index=index, cause=cause)

    async def _watch(self, slot: _Slot, server: Server) -> None:
        try:
            await server.run()
        except Lost as lost:
            slot.lose(server, lost.detail)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
