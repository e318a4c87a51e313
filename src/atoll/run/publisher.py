"""Send the learner's weights to the samplers, and never while they are being changed.

Where the learner and the sampler share a GPU, they take turns:

    the sampler sleeps → the learner wakes → it trains → it publishes → it offloads → the sampler wakes

If the weights are passed in the GPU's memory, the sampler's weights wake during the publication, and its cache after.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from atoll.config.recipe import Recipe
from atoll.core.records import Split
from atoll.model.compute import Compute
from atoll.model.weights import Receiver, Weights
from atoll.run.learners import Learners
from atoll.sample.pool import SamplerPool

T = TypeVar("T")


class Publisher:
    """Whatever uses the learners goes through here. It then runs on the learner's thread, under one lock.

    A sampler that shares the GPU sleeps from any such use until the next publication.
    """

    def __init__(
        self, recipe: Recipe, compute: Compute, learners: Learners, samplers: dict[Split, SamplerPool]
    ) -> None:
        self.compute = compute
        self.learners = learners
        self.samplers = samplers
        self.every = recipe.publish_every
        self.shares_gpu = recipe.sampler.shares_gpu
        self.version = 0  # of the learner's weights
        self._up_to_date: set[SamplerPool] = set()
        self._weights_lock = asyncio.Lock()
        for split, pool in samplers.items():
            pool.restore = partial(self.publish, split, again=True)

    async def make_room(self) -> None:
        """Free a shared GPU before any sampler starts."""
        if self.shares_gpu:
            await self.compute(self.learners.offload)

    async def use(self, work: Callable[[], T]) -> T:
        """Run `work`, which leaves the weights as they are."""
        async with self._weights_lock:
            await self._take_gpu()
            return await self.compute(work)

    async def change(self, version: int, work: Callable[[], T]) -> T:
        """Run `work`, which takes the weights to `version` in some other way than a step, such as by loading them."""
        async with self._weights_lock:
            await self._take_gpu()
            result = await self.compute(work)
            self._set_version(version)
        return result

    async def begin_step(self, work: Callable[[], T]) -> T:
        """Run the first half of a training step. Unless this raises, `finish_step` must be the next thing awaited.

        The first half trains the critic, and no checkpoint can be saved between the halves. So the lock is kept, and
        neither a publication nor a cancellation can come between them.
        """
        await self._weights_lock.acquire()
        try:
            await self._take_gpu()
            return await _to_completion(self.compute(work))
        except BaseException:
            self._weights_lock.release()
            raise

    async def finish_step(self, work: Callable[[], T]) -> T:
        """Run the second half of a training step, which takes the weights to the next version."""
        try:
            result = await _to_completion(self.compute(work))
            self._set_version(self.version + 1)
            return result
        finally:
            self._weights_lock.release()

    async def publish_if_due(self) -> None:
        if self.version % self.every == 0:
            await self.publish("train")

    async def publish(self, split: Split, again: bool = False) -> None:
        """Send the weights to the samplers of `split`. Without `again`, do nothing if they serve them already."""
        if self.samplers[split] in self._up_to_date and not (again or self._sampler_sleeps):
            return
        async with self._weights_lock:
            await self._send_to(self.samplers[split])
            if self._sampler_sleeps:  # only a publication wakes it
                await self._send_to(self.samplers["train"])

    def _set_version(self, version: int) -> None:
        self.version = version
        self._up_to_date.clear()

    @property
    def _sampler_sleeps(self) -> bool:
        return not self.samplers["train"].has_room.is_set()

    async def _take_gpu(self) -> None:
        if self.shares_gpu and not self._sampler_sleeps:
            await self.samplers["train"].sleep()
            await self.compute(self.learners.wake)

    async def _send_to(self, pool: SamplerPool) -> None:
        async def send(receivers: list[Receiver]) -> Weights:
            weights = await self.compute(self.learners.actor.publish, self.version, receivers)
            # Offload only now, when the receivers have their copies, and before the sampler takes the GPU back.
            if not pool.has_room.is_set():
                await self.compute(self.learners.offload)
                pool.has_room.set()
            return weights

        while True:  # again if every replica died meanwhile
            await self._take_gpu()
            if await pool.publish(send):
                self._up_to_date.add(pool)
                return


async def _to_completion(work: Awaitable[T]) -> T:
    """Wait for `work` even if this task is cancelled, and leave the cancellation for the task's next wait.

    Work on the learner's thread cannot be stopped. With its result, a step that was trained can still be recorded.
    """
    future = asyncio.ensure_future(work)
    task = asyncio.current_task()
    assert task
    cancelled = False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled = True
    result = future.result()
    if cancelled:
        task.uncancel()  # so that the one request is not counted twice
        task.cancel()
    return result
