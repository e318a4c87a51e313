"""A run as one of several islands. The order is: step, sync, publish."""

import asyncio
import json
import re
import threading
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from atoll.core import plugins
from atoll.core.errors import RunError, UserError, describe
from atoll.credit.advantages import Groups
from atoll.credit.trees import nodes
from atoll.islands.diloco import DiLoCo
from atoll.islands.sync import Sync
from atoll.run.parts.neighbours import Neighbours
from atoll.run.run import Interrupted, Run
from atoll.run.store.checkpoints import Checkpoint
from atoll.run.store.folder import FREE, flatten
from atoll.run.update import trained_hash

# Beside all that a resume may change. Master weights are fp32 whatever an island computes in.
OWN = re.compile(r"islands\..*|model\.precision|repeatable")


@dataclass
class Island:
    """The learners with their sync, if they have one."""

    run: Run
    sync: Sync | None = None

    async def start(self, step: int, resume: Checkpoint | None) -> None:
        if self.sync:
            await self.run.publisher.advance(step, partial(self.call, "start", step, resume and resume.path / "sync"))
            await self.run.publisher.publish("train")

    def step(self, groups: Groups, version: int) -> dict[str, Any]:
        facts = self.run.learners.step(groups, version)
        if self.sync:
            tokens = sum(len(turn.completion_ids) for episode in nodes(groups) for turn in episode.turns)
            with suppress(Interrupted):  # the step stands, and what it waited for comes after the resume
                facts["sync"] = self.call("after_step", version + 1, tokens)
        return facts

    def should_stop(self, step: int) -> bool:
        return bool(self.sync and self.call("should_stop", step))

    async def finish(self, step: int) -> bool:
        """Whether the weights may have changed."""

        def change() -> dict[str, Any]:
            facts = self.call("finish", step) or {}
            facts = facts if isinstance(self.sync, DiLoCo) else {"sync": facts}
            return facts | {"weights": {name: trained_hash(each) for name, each in self.run.learners.trained.items()}}

        if self.sync:
            # Never as version 0, which is the base policy, even for an island that came too late to take a step.
            self.run.record("synced", step=step, **await self.run.publisher.advance(max(step, 1), change))
        return bool(self.sync)

    def save(self, folder: Path) -> None:
        self.run.learners.save(folder)
        if self.sync:
            self.call("save", folder / "sync")

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            json.dumps(result := getattr(self.sync, method)(*arguments), allow_nan=False)  # it may go on the tape
            return result
        except (Interrupted, RunError, UserError):
            raise
        except Exception as error:
            raise RunError(f"the islands' sync failed in {method}: {describe(error)}") from error


@asynccontextmanager
async def joined(run: Run, resume: Checkpoint | None) -> AsyncIterator[Island]:
    """Without `islands.index`, this run is island 0, and starts the others."""
    recipe, loop, ending = run.plan.recipe, asyncio.get_running_loop(), threading.Event()
    if not (settings := recipe.islands) or (settings.index is not None and _has_ended(run, resume)):
        yield Island(run)
        return

    def check() -> None:
        if run.stop.is_set() or ending.is_set():
            raise Interrupted

    def say(message: str) -> None:
        loop.call_soon_threadsafe(run.watcher, {"type": "waiting", "message": message}, ())

    kind = plugins.load(settings.own_class) if settings.own_class else DiLoCo
    identity = {k: v for k, v in flatten(run.plan.identity()) if not FREE.fullmatch(k) and not OWN.fullmatch(k)}
    async with AsyncExitStack() as stack:
        neighbours = await stack.enter_async_context(Neighbours(run)) if settings.index is None else None
        if neighbours:
            settings = settings.model_copy(update={"index": 0, "syncer": neighbours.syncer})
        sync = kind(settings, run.learners.trained, identity | run.plan.made_for, recipe.steps, check, say)
        if neighbours and isinstance(sync, DiLoCo):
            sync.secret = neighbours.secret.encode()
        island = Island(run, sync)
        stack.push_async_callback(run.compute, island.call, "close")
        stack.callback(ending.set)
        await run.compute(island.call, "join")
        yield island
        if neighbours:
            await neighbours.wait()


def _has_ended(run: Run, resume: Checkpoint | None) -> bool:
    """It has saved the final weights, and so needs no syncer, which may be gone."""
    kinds = [event["type"] for event in run.folder.tape.live() if event["type"] in ("step", "synced", "checkpoint")]
    return bool(resume and resume.step >= run.plan.recipe.steps and kinds[-2:] == ["synced", "checkpoint"])
