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
from atoll.core.errors import Interrupted, LearnerLost, RunError, UserError, describe
from atoll.core.records import Check, Split
from atoll.core.restarts import Death, keep_alive
from atoll.model import fla
from atoll.model.compute import Compute
from atoll.placement.local import Placement, model_settings
from atoll.rollout.groups import Rollouts
from atoll.rollout.judging import open_judges
from atoll.rollout.pool import Lockstep, Pool
from atoll.rollout.worker import RolloutWorker
from atoll.run.critics import load_pretrained
from atoll.run.evaluation import run_evaluation
from atoll.run.learners import Learners
from atoll.run.publisher import Publisher
from atoll.run.run import Run, Watcher
from atoll.run.seen_tasks import parent_summary
from atoll.run.training import run_training
from atoll.sample.pool import SamplerPool
from atoll.store.checkpoints import Checkpoint
from atoll.store.events import UNFINISHED
from atoll.store.files import write_file
from atoll.store.folder import FORMAT, RunFolder

RunBody = Callable[[Run], Awaitable[None]]  # what is done once the parts have started: training, an evaluation, a probe


@dataclass
class Launch:
    plan: Plan
    folder: RunFolder
    checks: list[Check]
    watcher: Watcher
    stop: asyncio.Event
    precision: str | None = None  # of the earlier run that this one resumes or evaluates

    async def train(self, resume: Checkpoint | None) -> None:
        """Train. If the learner dies, as a rank on a cluster may, start again from the last checkpoint."""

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

        def on_restart(cause: str) -> None:
            self.watcher({"type": "replaced", "part": "learner", "index": 0, "cause": cause}, ())

        death = await keep_alive(attempt, on_restart)
        if death:
            raise LearnerLost(death.cause)

    async def evaluate(
        self, checkpoint: Checkpoint | None, baseline: dict[str, Any] | None, precision: str | None
    ) -> None:
        self.precision = precision
        await self.run(partial(run_evaluation, checkpoint=checkpoint, baseline=baseline), trains=False)

    async def run(self, body: RunBody, trains: bool, resume: Checkpoint | None = None) -> None:
        """Load the models, start the other parts, and call `body` with them."""
        plan, recipe = self.plan, self.plan.recipe
        placement_class = _placement_class(recipe)
        model = model_settings(recipe, self.precision)
        logs = self.folder.path / "logs"
        with Compute() as compute:
            async with placement_class(plan, compute, logs, model, trains, self._record) as placement:
                learners = await compute(Learners, recipe, placement)
                if not resume or recipe.islands:  # an island measures changes from its first weights
                    await compute(load_pretrained, plan, learners.critic)
                self._record_start(placement, learners, trains, resume.step if resume else 0)
                await self._run_and_record_stop(placement, learners, body)

    def _record_start(self, placement: Placement, learners: Learners, trains: bool, step: int) -> None:
        plan, recipe = self.plan, self.plan.recipe
        finished = [event for event in self.folder.log.live() if event["type"] != UNFINISHED]
        has_later_steps = any(event.get("step", 0) > step for event in finished)
        signed_envs = [name for name, env in zip(recipe.env_names, recipe.envs, strict=True) if env.signed]
        check_details: dict[str, list[str]] = {}
        for check in self.checks + fla.checks(plan.model, placement.hardware.device):
            check_details.setdefault(check.name, []).append(check.detail)
        self._record(
            "start",
            format=FORMAT,
            atoll=importlib.metadata.version("atoll"),
            **vars(placement.hardware),
            **placement.start_fields,
            shares_prefixes=learners.actor.shares_prefixes,
            checks={name: redact("; ".join(details)) for name, details in check_details.items()},
            notes=plan.notes(),
            leaks=plan.leaks(),
            env_names=recipe.env_names,
            signed_envs=signed_envs,
            identity=plan.identity(),
            made_for=plan.made_for,
            evaluation=plan.evaluation_hash,
            grading=plan.grading_hash,
            parent=parent_summary(plan),
            resumed=step,
            trains=trains,
        )
        if has_later_steps:  # they were never saved, and will be trained again
            self._record("rollback", step=step)
        self.folder.tidy()
        write_file(self.folder.path / "recipe.toml", recipe.toml().encode())
        if signed_envs:
            self.folder.make_key()

    async def _run_and_record_stop(self, placement: Placement, learners: Learners, body: RunBody) -> None:
        ending = {"reason": "finished"}
        try:
            async with self._start_parts(placement, learners) as run:
                await body(run)
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):  # the first exception is the cause of any others
                error = error.exceptions[0]
            if isinstance(error, Interrupted):
                ending = {"reason": "interrupted"}
            elif isinstance(error, RunError | UserError):
                message = self.plan.recipe.redacted(str(error))
                error.args = (message,)
                ending = {"reason": "failed", "error": message}
            else:
                ending = {"reason": "failed", "error": self.plan.recipe.redacted(describe(error))}
            raise error from error.__cause__
        finally:
            self._record("stop", **ending)

    @asynccontextmanager
    async def _start_parts(self, placement: Placement, learners: Learners) -> AsyncIterator[Run]:
        """Start the samplers and the rollout workers, and yield the run once they are ready."""
        plan, recipe = self.plan, self.plan.recipe
        compute = placement.compute
        pools: dict[Split, Pool] = {}
        samplers: dict[Split, SamplerPool] = {}
        for split, settings in recipe.samplers.items():
            pools[split] = Pool(recipe.concurrency)
            samplers[split] = SamplerPool(split, settings.count, partial(placement.server, split), self._record)
        services: list[RolloutWorker | SamplerPool] = list(samplers.values())
        # Without `[eval.sampler]`, evaluation uses those of training.
        pools.setdefault("eval", pools["train"])
        samplers.setdefault("eval", samplers["train"])
        publisher = Publisher(recipe, compute, learners, samplers)
        await publisher.make_room()
        lockstep = Lockstep(pools["train"]) if recipe.repeatable else None
        async with AsyncExitStack() as stack:
            worker = await stack.enter_async_context(placement.rollout_worker(self.folder.key()))
            services.append(worker)
            judges = await stack.enter_async_context(open_judges(plan))
            for pool in pools.values():
                stack.push_async_callback(pool.close)
            # If a service fails for good, the task group cancels the loop, and raises that cause.
            async with asyncio.TaskGroup() as tasks:
                service_tasks = [tasks.create_task(service.run()) for service in services]
                run = Run(
                    plan=plan,
                    folder=self.folder,
                    compute=compute,
                    learners=learners,
                    publisher=publisher,
                    pools=pools,
                    rollouts=Rollouts(plan, worker, samplers, lockstep, judges),
                    tasks=tasks,
                    stop=self.stop,
                    watcher=self.watcher,
                )
                for service in services:
                    await run.unless_stopped(service.ready())
                yield run
                for task in service_tasks:
                    task.cancel()

    def _record(self, kind: str, **fields: Any) -> None:
        if "cause" in fields:
            fields["cause"] = self.plan.recipe.redacted(fields["cause"])
        self.watcher(self.folder.log.append(kind, **fields), ())


def _placement_class(recipe: Recipe) -> type[Placement]:
    # These are imported only when they are used, since each needs an optional package.
    if recipe.cluster:
        from atoll.placement.cluster.placement import ClusterPlacement

        return ClusterPlacement
    if recipe.tinker:
        from atoll.placement.tinker.placement import TinkerPlacement

        return TinkerPlacement
    return Placement
