"""A sampler or a rollout worker in a Ray actor of its own."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from atoll.core.errors import FailureClass, Lost, RunError
from atoll.placement.cluster.nodes import PLACE_SECONDS, answer, whereabouts

STOP_SECONDS = 120


@ray.remote(num_cpus=0)
class _Host:
    def __init__(self, variables: Mapping[str, str]) -> None:
        # Not through Ray's runtime_env, which its dashboard and logs show.
        os.environ.update(variables)
        self.calls: set[asyncio.Task[Any]] = set()

    async def where(self) -> dict[str, Any]:
        return whereabouts()

    async def open(self, opener: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self.context = opener()
        self.part = await self.context.__aenter__()

    async def call(self, method: str, *arguments: Any) -> Any:
        self.calls.add(task := asyncio.current_task())  # type: ignore[arg-type]
        try:
            return await getattr(self.part, method)(*arguments)
        finally:
            self.calls.discard(task)

    async def close(self) -> None:
        for task in self.calls:
            if not task.cancelling():
                task.cancel()
        while self.calls:
            await asyncio.sleep(0.01)
        if hasattr(self, "part"):
            await self.context.__aexit__(None, None, None)


@dataclass(frozen=True)
class Remote:
    """It may be passed to other actors. A call raises `Lost` once the actor is dead."""

    handle: Any
    kind: FailureClass
    where: dict[str, Any]

    async def open(self, opener: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        await answer(self.handle.open.remote(opener), partial(Lost, self.kind))

    async def call(self, method: str, *arguments: Any) -> Any:
        return await answer(self.handle.call.remote(method, *arguments), partial(Lost, self.kind))


@asynccontextmanager
async def host(kind: FailureClass, variables: Mapping[str, str], **options: Any) -> AsyncIterator[Remote]:
    handle = _Host.options(max_concurrency=100_000, **options).remote(variables)  # type: ignore[attr-defined]
    lost = partial(Lost, kind)
    try:
        try:
            where = await asyncio.wait_for(answer(handle.where.remote(), lost), PLACE_SECONDS)
        except TimeoutError:
            wanted = f"{options.get('num_gpus', 0)} GPUs on one node"
            raise RunError(f"in {PLACE_SECONDS} s, Ray found no place for a {kind} with {wanted}") from None
        try:
            yield Remote(handle, kind, where)
        finally:
            with suppress(Lost, TimeoutError):
                await asyncio.wait_for(answer(handle.close.remote(), lost), STOP_SECONDS)
    finally:
        ray.kill(handle)
