"""A run's live parts, and the few things that the loop does with them."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from atoll.core.records import Episode, Event, Split
from atoll.model.compute import Compute
from atoll.model.weights import Receiver, Weights
from atoll.run import evaluation
from atoll.run.config.mixtures import mix
from atoll.run.held_out import measure
from atoll.run.parts.samplers import Samplers
from atoll.run.plan import Plan
from atoll.run.play.pool import Pool
from atoll.run.play.rollouts import Play, Rollouts
from atoll.run.scheduler import Draw
from atoll.run.store.folder import RunFolder
from atoll.run.update import Learners
from atoll.storage.files import remove_folder, write_folder

T = TypeVar("T")
# Told of each event on the tape, and of progress between them.
Watcher = Callable[[Event, Sequence[Episode]], None]


class Interrupted(Exception):
    """The user asked the run to stop."""


@dataclass
class Run:
    """Training and evaluation have the same pool and samplers, unless the recipe has `[eval.sampler]`."""

    plan: Plan
    folder: RunFolder
    compute: Compute
    learners: Learners
    pools: dict[Split, Pool]
    rollouts: Rollouts
    tasks: asyncio.TaskGroup  # a failure in one of these ends the run
    stop: asyncio.Event
    watcher: Watcher
    version: int = 0  # of the learner's weights

    def __post_init__(self) -> None:
        self.mixture, self.order = mix(self.plan.recipe, [env for env, _ in self.plan.tasks["train"]])
        self.samplers = self.rollouts.samplers
        self._current: set[Samplers] = set()  # those that serve the learner's weights
        self._learner = asyncio.Lock()
        self._evaluation: asyncio.Task[None] | None = None
        for split, samplers in self.samplers.items():
            samplers.restore = partial(self.publish, split, again=True)

    def record(self, kind: str, stored: Sequence[Episode] = (), name: str = "", **fields: Any) -> None:
        """Episodes are stored before the event that names their file."""
        for episode in stored:
            episode.step = fields["step"]
        if stored:
            fields |= self.folder.write_episodes(name, stored)
        self.watcher(self.folder.tape.append(kind, **fields), stored)

    async def advance(self, version: int, change: Callable[[], T]) -> T:
        """Take the learner's weights to `version`, and publish them if that is due."""
        async with self._learner:
            await self._take_gpu()
            result = await self.compute(change)
            self.version, self._current = version, set()
            if version % self.plan.recipe.publish_every == 0:
                await self._publish(self.samplers["train"])
        return result

    async def publish(self, split: Split, again: bool = False) -> None:
        if again or self.samplers[split] not in self._current:
            async with self._learner:
                await self._publish(self.samplers[split])
                if not self.samplers["train"].has_room.is_set():  # only a publication wakes those that gave theirs up
                    await self._publish(self.samplers["train"])

    async def _take_gpu(self) -> None:
        if self.plan.recipe.sampler.shares_gpu and self.samplers["train"].has_room.is_set():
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

    def training_group(self, draw: Draw) -> list[tuple[Episode, Play]]:
        (island, islands), size = self.plan.recipe.share, self.plan.recipe.algorithm.group_size
        number = draw.cursor * islands + island
        name = f"train-{number:08d}" + (f"-{draw.attempt}" if draw.attempt else "")
        return self.rollouts.group("train", self.order[draw.cursor], name, size, number, draw.attempt)

    def has_evaluated(self, step: int, weights: str | None = None) -> bool:
        played = not self.plan.tasks["eval"] or bool(self.folder.evaluation(step, self.plan.evaluation, weights))
        return played and self._has_scored(step)

    def _has_scored(self, step: int) -> bool:
        wanted = {"type": "held_out", "step": step, "settings": self.plan.evaluation}
        # The islands' last round changes the weights within a step.
        kinds = [
            event["type"]
            for event in self.folder.tape.live()
            if wanted.items() <= event.items() or (event["type"] == "synced" and event["step"] == step > 0)
        ]
        return not self.plan.rows or kinds[-1:] == ["held_out"]

    async def evaluate(self, again: bool = False, beside: bool = False) -> None:
        """Measure the learner's weights. With `beside`, training goes on if evaluation has samplers of its own."""
        if self._evaluation:
            await self.unless_stopped(asyncio.wait([self._evaluation]))
        if self.plan.rows and (again or not self._has_scored(self.version)):
            measures = await self.advance(self.version, partial(measure, self.learners, self.plan))
            self.record("held_out", step=self.version, settings=self.plan.evaluation, measures=measures)
        if not self.plan.tasks["eval"]:
            return
        await self.publish("eval")
        served = self.samplers["eval"].weights
        assert served
        if not again and self.has_evaluated(served.version, served.hash):
            return
        if beside and self.plan.recipe.eval.sampler:
            self._evaluation = self.tasks.create_task(self._evaluate_beside())
        else:
            await evaluation.evaluate(self)

    async def _evaluate_beside(self) -> None:
        with suppress(Interrupted):  # the loop hears it too, and has yet to save
            await evaluation.evaluate(self)

    async def export(self) -> None:
        def write(name: str) -> None:
            with write_folder(self.folder.path / name) as draft:
                self.learners.actor.export(draft, name == "merged")

        lora, served = self.plan.recipe.lora, self.samplers["train"].weights
        assert served
        remove_folder(self.folder.path / "merged")  # an earlier finish may have left one
        for name in ["model", "merged"] if lora and lora.merge else ["model"]:
            await self.compute(write, name)
        self.record("model", step=served.version, hash=served.hash)

    async def unless_stopped(self, work: Coroutine[Any, Any, T]) -> T:
        """Raises `Interrupted` as soon as the user asks. Only waits go through here: an update is never cut short."""
        task, stopped = asyncio.create_task(work), asyncio.create_task(self.stop.wait())
        try:
            await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stopped.cancel()
            task.cancel()
        if self.stop.is_set():
            await asyncio.gather(task, return_exceptions=True)
            raise Interrupted
        return task.result()
