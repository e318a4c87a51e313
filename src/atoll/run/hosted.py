"""Evaluate a hosted model. The episodes run as in any evaluation, but no model is loaded and torch is not imported."""

import asyncio
import importlib.metadata
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from atoll.config.hosted import HostedPlan
from atoll.core.credentials import redact
from atoll.core.endpoints import http_client
from atoll.core.errors import Interrupted, RunError, UserError, describe
from atoll.core.records import Check, Episode, Event
from atoll.gateway.hosted.model import HostedModel
from atoll.rollout.crashes import explain
from atoll.rollout.groups import Rollouts
from atoll.rollout.held_out import SAVE_SECONDS, HeldOutScheduler, results, stored_groups
from atoll.rollout.judging import open_judges
from atoll.rollout.pool import Pool
from atoll.rollout.worker import LocalWorker, open_worker
from atoll.store.files import write_file
from atoll.store.folder import FORMAT, PART, RunFolder


@dataclass
class HostedEvaluation:
    plan: HostedPlan
    folder: RunFolder
    checks: list[Check]
    watcher: Callable[[Event, Sequence[Episode]], None]
    stop: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self) -> None:
        plan = self.plan
        self._record_start()
        async with AsyncExitStack() as stack:
            model = HostedModel(plan.hosted, await stack.enter_async_context(http_client()))
            ending = {"reason": "finished"}
            try:
                judges = await stack.enter_async_context(open_judges(plan))
                pool = Pool(plan.recipe.concurrency)
                async with open_worker(plan, plan.env_context(self.folder.key())) as worker:
                    try:
                        await self._evaluate(Rollouts(plan, worker, {"eval": model}, None, judges), worker, pool)
                    finally:
                        await pool.close()
            except Interrupted:
                ending = {"reason": "interrupted"}
                raise
            except BaseException as error:
                message = str(error) if isinstance(error, RunError | UserError) else describe(error)
                ending = {"reason": "failed", "error": plan.recipe.redacted(message)}
                error.args = (ending["error"],)
                raise
            finally:
                self._record("stop", usage=model.usage, **ending)

    async def _evaluate(self, rollouts: Rollouts[HostedModel], worker: LocalWorker, pool: Pool) -> None:
        plan = self.plan
        started = time.monotonic()
        name = f"eval-{0:08d}-{len(self.folder.log.events)}"
        key = {"step": 0, "weights": plan.made_for["base_model"], "settings": plan.evaluation_hash}
        stored = stored_groups(self.folder, key)
        resumed = len(stored)
        scheduler = HeldOutScheduler(rollouts, pool, name, stored)
        total = len(scheduler.groups) * plan.recipe.eval.samples

        def show_progress(_: Episode) -> None:
            self.watcher({"type": "evaluating", "step": 0, "done": total - scheduler.episodes_left, "total": total}, ())

        outage = rollouts.samplers["eval"].outage
        stopped = asyncio.create_task(self.stop.wait())
        broken = asyncio.create_task(worker.run())
        try:
            while scheduler.episodes_left:
                waiting = asyncio.create_task(scheduler.wait(SAVE_SECONDS, show_progress))
                ends: list[asyncio.Future[Any]] = [waiting, outage, stopped, broken]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                waiting.cancel()
                if tasks := scheduler.take_finished():
                    episodes = [episode for index in tasks for episode in scheduler.groups[index]]
                    self._record(PART, episodes, f"{name}-part-{len(self.folder.log.events)}", **key, tasks=tasks)
                if stopped.done():
                    raise Interrupted
                if outage.done():  # a score would count the outage against the model
                    raise RunError(
                        f"{plan.hosted.name} gives no replies ({outage.result()}). "
                        "Once that is mended, the same command runs the tasks that are left"
                    )
                (broken if broken.done() else waiting).result()
        finally:
            stopped.cancel()
            broken.cancel()

        groups = [group for _, group in sorted(scheduler.groups.items())]
        episodes = [episode for group in groups for episode in group]
        fields = results(plan, groups, plan.held_out_duplicates)
        fields |= {"resumed": resumed, "seconds": time.monotonic() - started}
        self._record("eval", episodes, name, **key, **fields, split=plan.hosted.split)
        if all(episode.crash or episode.failure for episode in episodes):
            raise RunError(f"no episode was graded. The first error was {explain(episodes[0])}")

    def _record_start(self) -> None:
        plan, recipe = self.plan, self.plan.recipe
        signed_envs = [name for name, env in zip(recipe.env_names, recipe.envs, strict=True) if env.signed]
        self._record(
            "start",
            format=FORMAT,
            atoll=importlib.metadata.version("atoll"),
            hosted={"name": plan.hosted.name, "split": plan.hosted.split},
            checks={check.name: redact(check.detail) for check in self.checks},
            env_names=recipe.env_names,
            signed_envs=signed_envs,
            identity=plan.identity(),
            made_for=plan.made_for,
            evaluation=plan.evaluation_hash,
            resumed=0,
            trains=False,
        )
        self.folder.tidy()
        write_file(self.folder.path / "recipe.toml", recipe.toml().encode())
        if signed_envs:
            self.folder.make_key()

    def _record(self, kind: str, episodes: Sequence[Episode] = (), name: str = "", /, **fields: Any) -> None:
        if episodes:
            # They ran with an evaluation's settings. Their `split` says whether they may be trained on.
            for node in (node for root in episodes for node in root.tree):
                node.split = self.plan.hosted.split
            fields |= self.folder.write_episodes(name, episodes)
        self.watcher(self.folder.log.append(kind, **fields), episodes)
