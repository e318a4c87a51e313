"""Keep the samplers up with the learner. Where they share a GPU, the order is: wake, change, publish, offload."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from atoll.core.records import Split
from atoll.model.compute import Compute
from atoll.model.weights import Receiver, Weights
from atoll.run.config.recipe import Recipe
from atoll.run.parts.samplers import Samplers
from atoll.run.update import Learners

T = TypeVar("T")


class Publisher:
    """Whatever uses the learners' weights goes through here, so that no sampler gets them half changed."""

    def __init__(self, recipe: Recipe, compute: Compute, learners: Learners, samplers: dict[Split, Samplers]) -> None:
        self.compute, self.learners, self.samplers = compute, learners, samplers
        self.every, self.shares_gpu = recipe.publish_every, recipe.sampler.shares_gpu
        self.version = 0  # of the learner's weights
        self._current: set[Samplers] = set()  # those that serve them
        self._learner = asyncio.Lock()
        for split, each in samplers.items():
            each.restore = partial(self.publish, split, again=True)

    async def make_room(self) -> None:
        """Before any sampler starts."""
        if self.shares_gpu:
            await self.compute(self.learners.offload)

    async def advance(self, version: int, change: Callable[[], T]) -> T:
        """Take the learner's weights to `version`, and publish them if that is due."""
        async with self._learner:
            await self._take_gpu()
            result = await self.compute(change)
            self.version, self._current = version, set()
            if version % self.every == 0:
                await self._publish(self.samplers["train"])
        return result

    async def publish(self, split: Split, again: bool = False) -> None:
        if again or self.samplers[split] not in self._current:
            async with self._learner:
                await self._publish(self.samplers[split])
                if not self.samplers["train"].has_room.is_set():  # only a publication wakes those that gave theirs up
                    await self._publish(self.samplers["train"])

    async def _take_gpu(self) -> None:
        if self.shares_gpu and self.samplers["train"].has_room.is_set():
            await self.samplers["train"].sleep()
            await self.compute(self.learners.wake)

    async def _publish(self, samplers: Samplers) -> None:
        async def send(receivers: list[Receiver]) -> Weights:
            weights = await self.compute(self.learners.actor.publish, self.version, receivers)
            # Only now, when the receivers have their copies, and before the sampler takes the GPU back.
            if not samplers.has_room.is_set():
                await self.compute(self.learners.offload)
                samplers.has_room.set()
            return weights

        while True:  # again if every replica died meanwhile
            await self._take_gpu()
            if await samplers.publish(send):
                return self._current.add(samplers)
