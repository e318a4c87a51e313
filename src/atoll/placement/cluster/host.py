"""Run a part, which is a sampler replica or a rollout worker, in a Ray actor of its own."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from atoll.core.errors import FailureClass, Lost, RunError
from atoll.placement.cluster.nodes import SCHEDULING_SECONDS, ProcessAddress, result_of, this_process

STOP_SECONDS = 120


@ray.remote(num_cpus=0)
class _Host:
    """The actor. It opens one part, and forwards calls to it."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        # Secrets come as an argument, because Ray's dashboard and logs would show a runtime_env.
        os.environ.update(variables)
        self.calls: set[asyncio.Task[Any]] = set()

    async def address(self) -> ProcessAddress:
        return this_process()

    async def open(self, opener: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self.context = opener()
        self.part = await self.context.__aenter__()

    async def call(self, method: str, *arguments: Any) -> Any:
        task = asyncio.current_task()
        assert task
        self.calls.add(task)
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
    """A handle to a part's actor, which may be passed to other actors. A call raises `Lost` once the actor is dead."""

    handle: Any
    kind: FailureClass
    address: ProcessAddress

    async def open(self, opener: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        await result_of(self.handle.open.remote(opener), partial(Lost, self.kind))

    async def call(self, method: str, *arguments: Any) -> Any:
        return await result_of(self.handle.call.remote(method, *arguments), partial(Lost, self.kind))


@asynccontextmanager
async def start_actor(kind: FailureClass, variables: Mapping[str, str], **options: Any) -> AsyncIterator[Remote]:
    """Start an actor with these environment variables and Ray options, and end it when the block ends."""
    handle = _Host.options(max_concurrency=100_000, **options).remote(variables)  # type: ignore[attr-defined]
    lost = partial(Lost, kind)
    try:
        try:
            address = await asyncio.wait_for(result_of(handle.address.remote(), lost), SCHEDULING_SECONDS)
        except TimeoutError:
            wanted = f"{options.get('num_gpus', 0)} GPUs on one node"
            raise RunError(f"in {SCHEDULING_SECONDS} s, Ray found no place for a {kind} with {wanted}") from None
        try:
            yield Remote(handle, kind, address)
        finally:
            with suppress(Lost, TimeoutError):
                await asyncio.wait_for(result_of(handle.close.remote(), lost), STOP_SECONDS)
    finally:
        ray.kill(handle)
