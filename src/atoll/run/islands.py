"""A run as one of several islands: after each step of its optimizer, it syncs its weights with the others."""

import asyncio
import json
import threading
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from atoll.config.identity import fixed_keys
from atoll.core import plugins
from atoll.core.errors import Interrupted, RunError, UserError, describe
from atoll.islands.diloco import DiLoCo, GaveUp
from atoll.islands.sync import Sync
from atoll.run.learners import trained_hash
from atoll.run.local_islands import LocalIslands
from atoll.run.metrics import StepMetrics
from atoll.run.run import Run
from atoll.run.step import RunOptimizer, StepSamples
from atoll.store.checkpoints import Checkpoint

# Islands may differ in these, and in all that a resume may change. Master weights are fp32 in any precision.
MAY_DIFFER = ("islands.", "model.precision", "repeatable")
WATCH_SECONDS = 0.2  # between two checks for progress


class SyncedOptimizer(RunOptimizer):
    """An optimizer that calls the methods of an `atoll.Sync` before and after its own work."""

    def __init__(self, run: Run, sync: Sync) -> None:
        super().__init__(run.learners)
        self.run = run
        self.sync = sync
        self._gave_up: GaveUp | None = None  # raised only once its step is in the event log, and can be saved

    async def start(self, version: int, resume: Checkpoint | None) -> None:
        saved = resume.path / "sync" if resume else None
        await self.run.publisher.change(version, partial(self.call, "start", version, saved))
        await self.run.publisher.publish("train")

    def step(self, samples: StepSamples, version: int) -> StepMetrics:
        started = time.monotonic()
        metrics = super().step(samples, version)
        self.note_update(samples.seconds + time.monotonic() - started)
        try:
            metrics.sync = self.call("after_step", version + 1, samples.sampled_tokens)
        except Interrupted:
            pass  # the step stands, and what it waited for comes after the resume
        except GaveUp as error:
            self._gave_up = error
        return metrics

    def should_stop(self, version: int) -> bool:
        if self._gave_up:
            raise self._gave_up
        return bool(self.call("should_stop", version))

    async def finish(self, version: int) -> bool:
        def last_sync() -> dict[str, Any]:
            event = self.synced_event(self.call("finish", version) or {})
            return event | {"weights": {name: trained_hash(model) for name, model in self.learners.trained.items()}}

        # Version 0 is the base policy, but an island that came too late to take a step gets the others' weights.
        event = await self.run.publisher.change(max(version, 1), last_sync)
        await self.run.publisher.publish_if_due()
        self.run.record("synced", step=version, **event)
        return True

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.call("save", folder / "sync")

    def note_update(self, seconds: float) -> None:
        """Take note of the time that the learners took over a step."""

    def synced_event(self, finished: dict[str, Any]) -> dict[str, Any]:
        """Return the fields of the `synced` event. The user's go under one key, so that they replace none of ours."""
        return {"sync": finished}

    async def wait_for(self, others: LocalIslands) -> None:
        await others.wait()

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            result = getattr(self.sync, method)(*arguments)
            json.dumps(result, allow_nan=False)  # it may go into the event log
            return result
        except (Interrupted, RunError, UserError):
            raise
        except Exception as error:
            raise RunError(f"the islands' sync failed in {method}: {describe(error)}") from error


class DiLoCoOptimizer(SyncedOptimizer):
    """Also tells the built-in sync how this run is doing, so that the syncer can tell a slow island from a hung one."""

    sync: DiLoCo

    def __init__(self, run: Run, sync: DiLoCo) -> None:
        super().__init__(run, sync)
        events = run.folder.log.events
        sync.folder_id = str(events[0]["time"])
        sync.folder = run.folder.path
        sync.has_trained = run.folder.has_trained
        for event in events:
            if event["type"] == "step" and "waited" in (event.get("sync") or {}):
                self.note_update(event["seconds"] - event["rollout_seconds"] - event["sync"]["waited"])

    def note_update(self, seconds: float) -> None:
        self.sync.longest_update = max(self.sync.longest_update, seconds)

    def synced_event(self, finished: dict[str, Any]) -> dict[str, Any]:
        return finished

    async def report_progress(self) -> None:
        """Tell the sync whenever the run makes progress. If the event loop is blocked, this falls silent too."""
        seen = 0
        while True:
            events = len(self.run.folder.log.events)
            # An episode has time limits of its own, so a long one is no hang.
            if events > seen or any(pool.running for pool in self.run.pools.values()):
                self.sync.progressed()
            seen = events
            await asyncio.sleep(WATCH_SECONDS)

    async def wait_for(self, others: LocalIslands) -> None:
        """Wait for the other islands to end, but not for one that hangs after a quorum has finished without it."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(others.wait(), self.sync.settings.timeout)
                return
            running = others.running()
            if not running & await asyncio.to_thread(self.sync.expected):
                for index in sorted(running):
                    self.run.record("lost", message=f"island {index} makes no progress, so the run ends without it")
                return


@asynccontextmanager
async def open_optimizer(run: Run, resume: Checkpoint | None) -> AsyncIterator[RunOptimizer]:
    """With `[islands]`, join the others. Without `islands.index`, this run is island 0, and starts them first."""
    settings = run.plan.recipe.islands
    if not settings or (settings.index is not None and _has_ended(run, resume)):
        yield RunOptimizer(run.learners)
        return
    event_loop = asyncio.get_running_loop()
    ending = threading.Event()

    def raise_if_stopping() -> None:
        if run.stop.is_set() or ending.is_set():
            raise Interrupted

    def report_wait(message: str) -> None:
        event_loop.call_soon_threadsafe(run.watcher, {"type": "waiting", "message": message}, ())

    sync_class = plugins.load(settings.own_class) if settings.own_class else DiLoCo
    fixed = fixed_keys(run.plan.identity())
    identity = {key: value for key, value in fixed.items() if not key.startswith(MAY_DIFFER)} | run.plan.made_for
    async with AsyncExitStack() as stack:
        others = None
        if settings.index is None:
            others = await stack.enter_async_context(LocalIslands(run))
            settings = settings.model_copy(update={"index": 0, "syncer": others.syncer})
        steps = run.plan.recipe.steps
        sync = sync_class(settings, run.learners.trained, identity, steps, raise_if_stopping, report_wait)
        optimizer: SyncedOptimizer
        if isinstance(sync, DiLoCo):  # the user's class may derive from it
            sync.secret = others.secret.encode() if others else b""
            optimizer = DiLoCoOptimizer(run, sync)
            stack.callback(run.tasks.create_task(optimizer.report_progress()).cancel)
        else:
            optimizer = SyncedOptimizer(run, sync)
        stack.push_async_callback(run.compute, optimizer.call, "close")
        stack.callback(ending.set)
        await run.compute(optimizer.call, "join")
        yield optimizer
        if others:
            await optimizer.wait_for(others)


def _has_ended(run: Run, resume: Checkpoint | None) -> bool:
    """Return whether this island has saved the final weights, and so needs no syncer, which may be gone."""
    kinds = [event["type"] for event in run.folder.log.live() if event["type"] in ("step", "synced", "checkpoint")]
    return bool(resume and resume.step >= run.plan.recipe.steps and kinds[-2:] == ["synced", "checkpoint"])
