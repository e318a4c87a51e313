"""Start a run's parts, run the loop among them, and stop them however it ends."""

import asyncio
import importlib.metadata
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from atoll.config.plan import Plan
from atoll.config.recipe import Recipe
from atoll.core.credentials import redact
from atoll.core.errors import LearnerLost, RunError, UserError, describe
from atoll.core.records import Check, Split
from atoll.core.restarts import Death, keep_alive
from atoll.model.compute import Compute
from atoll.placement.local import Placement, model_settings
from atoll.rollout.groups import Rollouts
from atoll.rollout.pool import Lockstep, Pool
from atoll.rollout.worker import RolloutWorker
from atoll.run.critics import load_pretrained
from atoll.run.evaluation import run_evaluation
from atoll.run.learners import Learners
from atoll.run.publisher import Publisher
from atoll.run.run import Interrupted, Run, Watcher
from atoll.run.training import run_training
from atoll.sample.pool import SamplerPool
from atoll.store.checkpoints import Checkpoint
from atoll.store.files import write_file
from atoll.store.folder import FORMAT, RunFolder

Work = Callable[[Run], Awaitable[None]]


@dataclass
class Launch:
    plan: Plan
    folder: RunFolder
    checks: list[Check]
    watcher: Watcher
    stop: asyncio.Event
    precision: str | None = None  # of the run that this goes on with, or compares with

    async def train(self, resume: Checkpoint | None) -> None:
        """If the learner dies, as a rank on a cluster may, start again from the last checkpoint."""

        async def attempt() -> Death | None:
            nonlocal resume
            self.precision = self.folder.precision
            try:
                await self.run(partial(run_training, resume=resume), trains=True, resume=resume)
            except LearnerLost as lost:
                started_from = resume
                resume, _ = self.folder.resume_point(self.plan.recipe.steps)
                return Death(str(lost), made_progress=resume != started_from)
            return None

        def replaced(cause: str) -> None:
            self.watcher({"type": "replaced", "part": "learner", "index": 0, "cause": cause}, ())

        death = await keep_alive(attempt, replaced)
        if death:
            raise LearnerLost(death.cause)

    async def evaluate(
        self, checkpoint: Checkpoint | None, baseline: dict[str, Any] | None, precision: str | None
    ) -> None:
        self.precision = precision
        await self.run(partial(run_evaluation, checkpoint=checkpoint, baseline=baseline), trains=False)

    async def run(self, work: Work, trains: bool, resume: Checkpoint | None = None) -> None:
        """Load the models, start the other parts, and give them to `work`."""
        plan, recipe = self.plan, self.plan.recipe
        kind, model = _placement(recipe), model_settings(recipe, self.precision)
        with Compute() as compute:
            async with kind(plan, compute, self.folder.path / "logs", model, trains, self._record) as place:
                learners = await compute(Learners, recipe, place)
                if not resume or recipe.islands:  # an island measures changes from its first weights
                    await compute(load_pretrained, plan, learners.critic)
                self._begin(place, learners, trains, resume.step if resume else 0)
                await self._to_the_end(place, learners, work)

    async def _to_the_end(self, place: Placement, learners: Learners, work: Work) -> None:
        ending: dict[str, str] = {"reason": "finished"}
        try:
            async with self._parts(place, learners) as run:
                await work(run)
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            told = self.plan.recipe.redacted(str(error) if isinstance(error, RunError | UserError) else describe(error))
            ending = {"reason": "failed", "error": told}
            if isinstance(error, Interrupted):
                ending = {"reason": "interrupted"}
            if isinstance(error, RunError | UserError):
                error.args = (told,)
            raise error from error.__cause__
        finally:
            self._record("stop", **ending)

    def _record(self, kind: str, **fields: Any) -> None:
        if "cause" in fields:
            fields["cause"] = self.plan.recipe.redacted(fields["cause"])
        self.watcher(self.folder.log.append(kind, **fields), ())

    def _begin(self, place: Placement, learners: Learners, trains: bool, step: int) -> None:
        plan = self.plan
        undone = any(event.get("step", 0) > step for event in self.folder.log.live())
        signed = [name for name, env in zip(plan.recipe.env_names, plan.recipe.envs, strict=True) if env.signed]
        checks = {one.name: "; ".join(c.detail for c in self.checks if c.name == one.name) for one in self.checks}
        self._record(
            "start",
            format=FORMAT,
            atoll=importlib.metadata.version("atoll"),
            **vars(place.hardware),
            **place.facts,
            shares_prefixes=learners.actor.shares_prefixes,
            checks={name: redact(detail) for name, detail in checks.items()},
            notes=plan.notes(),
            leaks=plan.leaks(),
            env_names=plan.recipe.env_names,
            signed_envs=signed,
            identity=plan.identity(),
            made_for=plan.made_for,
            evaluation=plan.evaluation,
            resumed=step,
            trains=trains,
        )
        if undone:
            self._record("rollback", step=step)
        self.folder.tidy()
        write_file(self.folder.path / "recipe.toml", plan.recipe.toml().encode())
        if signed:
            self.folder.make_key()

    @asynccontextmanager
    async def _parts(self, place: Placement, learners: Learners) -> AsyncIterator[Run]:
        plan, recipe, folder, compute = self.plan, self.plan.recipe, self.folder, place.compute
        pools: dict[Split, Pool] = {}
        samplers: dict[Split, SamplerPool] = {}
        for split, settings in recipe.samplers.items():
            pools[split] = Pool(recipe.concurrency)
            samplers[split] = SamplerPool(split, settings.count, partial(place.server, split), self._record)
        kept: list[RolloutWorker | SamplerPool] = [*samplers.values()]
        pools.setdefault("eval", pools["train"])
        samplers.setdefault("eval", samplers["train"])
        publisher = Publisher(recipe, compute, learners, samplers)
        await publisher.make_room()
        lockstep = Lockstep(pools["train"]) if recipe.repeatable else None
        async with AsyncExitStack() as stack:
            player = await stack.enter_async_context(place.player(folder.key()))
            kept.append(player)
            for pool in pools.values():
                stack.push_async_callback(pool.close)
            # If a part fails for good, the group cancels the loop, and raises that cause.
            async with asyncio.TaskGroup() as group:
                services = [group.create_task(each.run()) for each in kept]
                rollouts = Rollouts(plan, player, samplers, lockstep)
                run = Run(plan, folder, compute, learners, publisher, pools, rollouts, group, self.stop, self.watcher)
                for each in kept:
                    await run.unless_stopped(each.ready())
                yield run
                for service in services:
                    service.cancel()


def _placement(recipe: Recipe) -> type[Placement]:
    """Each imports its own extra."""
    if recipe.cluster:
        from atoll.placement.cluster.placement import Cluster

        return Cluster
    if recipe.tinker:
        from atoll.placement.tinker.placement import Hosted

        return Hosted
    return Placement
