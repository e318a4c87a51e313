"""A run's live parts, and the few things that the loop does with them."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from atoll.core.errors import RunError
from atoll.core.records import Episode, Event
from atoll.learn.actor import Actor
from atoll.model.compute import Compute
from atoll.model.weights import Weights
from atoll.report.statistics import summarise
from atoll.run.files import write_folder
from atoll.run.folder import RunFolder
from atoll.run.plan import Plan
from atoll.run.pool import Pool
from atoll.run.rollout import Play, Rollouts
from atoll.run.scheduler import Draw
from atoll.sample.engine import Engine
from atoll.tasks.draw import Order

T = TypeVar("T")
# Told of each event on the tape, and of progress between them.
Watcher = Callable[[Event, Sequence[Episode]], None]


class Interrupted(Exception):
    """The user asked the run to stop."""


@dataclass
class Run:
    plan: Plan
    folder: RunFolder
    compute: Compute
    engine: Engine
    pool: Pool
    rollouts: Rollouts
    stop: asyncio.Event
    watcher: Watcher
    served: str = ""  # the hash of the sampler's weights
    order: Order = field(init=False)

    def __post_init__(self) -> None:
        self.order = Order(len(self.plan.tasks["train"]), self.plan.recipe.seed)

    def record(self, kind: str, stored: Sequence[Episode] = (), name: str = "", **fields: Any) -> None:
        """Episodes are stored before the event that names their file."""
        for episode in stored:
            episode.step = fields["step"]
        if stored:
            fields |= self.folder.write_episodes(name, stored)
        self.watcher(self.folder.tape.append(kind, **fields), stored)

    async def publish(self, weights: Weights) -> None:
        self.served = await self.engine.publish(weights)
        self.record("publish", step=weights.version, hash=weights.hash, acknowledged=self.served)
        if self.served != weights.hash:
            raise RunError(f"the sampler serves weights {self.served}, but the learner published {weights.hash}")

    def training_group(self, draw: Draw) -> list[tuple[Episode, Play]]:
        name = f"train-{draw.cursor:08d}" + (f"-{draw.attempt}" if draw.attempt else "")
        return self.rollouts.group("train", self.order[draw.cursor], name, self.plan.recipe.algorithm.group_size, *draw)

    def has_evaluated(self, step: int, weights: str | None = None) -> bool:
        if not self.plan.tasks["eval"]:
            return True
        wanted = {"type": "eval", "step": step, "settings": self.plan.evaluation}
        wanted |= {"weights": weights} if weights else {}
        # One with failures is not trusted twice: their cause may have been mended.
        return any(wanted.items() <= e.items() and not e["failures"] for e in self.folder.tape.live())

    async def evaluate(self, step: int, again: bool = False) -> None:
        """Measure the weights being served. Seeds do not depend on the step, so evaluations can be paired."""
        if not again and self.has_evaluated(step, self.served):
            return
        started, samples = time.monotonic(), self.plan.recipe.eval.samples
        name = f"eval-{step:08d}-{len(self.folder.tape.events)}"
        groups = [
            self.rollouts.group("eval", index, f"{name}-{index}", samples, env, task.id)
            for index, (env, task) in enumerate(self.plan.tasks["eval"])
        ]
        episodes = [episode for group in groups for episode, _ in group]
        ended = asyncio.Semaphore(0)
        for group in groups:
            for _, play in group:
                self.pool.submit(play, ended.release)

        async def wait() -> None:
            for done in range(len(episodes)):
                self.watcher({"type": "evaluating", "step": step, "done": done, "total": len(episodes)}, ())
                await ended.acquire()
                self.pool.check()

        await self.unless_stopped(wait())
        # What is left in the cache would make the next step differ from that of a resumed run.
        await self.engine.forget()
        self.record(
            "eval",
            episodes,
            name,
            step=step,
            weights=self.served,
            settings=self.plan.evaluation,
            samples=samples,
            solved=[sum(episode.success for episode, _ in group) for group in groups],
            seconds=time.monotonic() - started,
            **summarise(episodes),
        )
        if all(episode.failure for episode in episodes):
            raise RunError(f"every held-out episode failed, such as: {episodes[0].failure}: {episodes[0].detail}")

    async def export(self, actor: Actor) -> None:
        def write() -> None:
            with write_folder(self.folder.path / "model") as draft:
                actor.export(draft)

        await self.compute(write)
        self.record("model", step=self.engine.version, hash=self.served)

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
