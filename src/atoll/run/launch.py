"""Start a run's parts, run the loop among them, and stop them however it ends."""

import asyncio
import importlib.metadata
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file

from atoll.core.errors import RunError, UserError, describe
from atoll.core.records import Check
from atoll.core.sampling import Sampler
from atoll.gateway.gateway import Gateway
from atoll.model.compute import Compute
from atoll.model.hardware import Hardware, choose
from atoll.model.network import Network
from atoll.model.weights import Weights, content_hash
from atoll.run import loop
from atoll.run.checkpoints import Checkpoint
from atoll.run.critics import load_pretrained
from atoll.run.files import write_file
from atoll.run.folder import FORMAT, RunFolder
from atoll.run.plan import Plan
from atoll.run.pool import Lockstep, Pool
from atoll.run.rollout import Rollouts
from atoll.run.run import Interrupted, Run, Watcher
from atoll.run.update import Learners
from atoll.sample.engine import Engine


@dataclass
class Launch:
    plan: Plan
    folder: RunFolder
    checks: list[Check]
    watcher: Watcher
    stop: asyncio.Event

    async def train(self, resume: Checkpoint | None) -> None:
        recipe = self.plan.recipe
        with Compute() as compute, Compute() as beside:
            hardware = await compute(self._hardware)
            learners = await compute(Learners, self.plan, hardware)
            if not resume:
                await compute(load_pretrained, self.plan, learners.critic)
            # With a lag, the sampler works while the learner does, so it needs its own thread and its own weights.
            if recipe.max_lag:
                engine = Engine(
                    await beside(Network.for_sampling, self.plan.model, hardware), beside, recipe.sampling.cache_mb
                )
            else:
                engine = Engine(learners.actor.network, compute, recipe.sampling.cache_mb)
            await self._run(
                compute, engine, resume.step if resume else 0, lambda run: loop.train(run, learners, resume)
            )

    async def evaluate(self, checkpoint: Checkpoint | None, baseline: dict[str, Any] | None) -> None:
        with Compute() as compute:
            network = await compute(Network.for_sampling, self.plan.model, await compute(self._hardware))

            async def serve_and_evaluate(run: Run, saved: Checkpoint | None) -> None:
                await run.publish(weights := await compute(_weights, network, saved))
                await run.evaluate(weights.version, again=True)

            async def measure(run: Run) -> None:
                if baseline:
                    run.record("eval", **baseline)
                else:
                    await serve_and_evaluate(run, None)
                if checkpoint:
                    await serve_and_evaluate(run, checkpoint)

            await self._run(compute, Engine(network, compute, self.plan.recipe.sampling.cache_mb), 0, measure)

    def _hardware(self) -> Hardware:
        settings, start = self.plan.recipe.model, self.folder.last("start")
        if self.plan.recipe.repeatable:
            # The probe is a race, which a resume must not run again.
            earlier = {"precision": start["precision"]} if start and self.folder.has_trained else {}
            settings = settings.model_copy(update={"device": "cpu", **earlier})
        return choose(settings)

    async def _run(self, compute: Compute, engine: Engine, step: int, work: Callable[[Run], Awaitable[None]]) -> None:
        self._begin(engine.network, step)
        ending: dict[str, str] = {"reason": "finished"}
        try:
            async with self._parts(compute, engine) as run:
                await work(run)
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            told = str(error) if isinstance(error, RunError | UserError) else describe(error)
            ending = (
                {"reason": "interrupted"} if isinstance(error, Interrupted) else {"reason": "failed", "error": told}
            )
            raise error from error.__cause__
        finally:
            self.watcher(self.folder.tape.append("stop", **ending), ())

    def _begin(self, network: Network, step: int) -> None:
        plan, tape = self.plan, self.folder.tape
        undone = any(event.get("step", 0) > step for event in tape.live())
        start = tape.append(
            "start",
            format=FORMAT,
            atoll=importlib.metadata.version("atoll"),
            **vars(network.hardware),
            shares_prefixes=network.shares_prefixes,
            checks={check.name: check.detail for check in self.checks},
            notes=plan.notes(),
            signed_envs=[name for name, env in zip(plan.recipe.env_names, plan.recipe.envs, strict=True) if env.signed],
            identity=plan.identity(),
            made_for=plan.made_for,
            evaluation=plan.evaluation,
            resumed=step,
        )
        self.watcher(start, ())
        if undone:
            self.watcher(tape.append("rollback", step=step), ())
        self.folder.tidy()
        write_file(self.folder.path / "recipe.toml", plan.recipe.toml().encode())
        if start["signed_envs"]:
            self.folder.make_key()

    @asynccontextmanager
    async def _parts(self, compute: Compute, engine: Engine) -> AsyncIterator[Run]:
        plan, recipe, key = self.plan, self.plan.recipe, self.folder.key()
        pool = Pool(recipe.concurrency)
        sampler: Sampler = Lockstep(engine, pool) if recipe.repeatable else engine
        async with AsyncExitStack() as stack:
            environments = [await stack.enter_async_context(env.start(plan.env_context(key))) for env in recipe.envs]
            gateway = Gateway(plan.renderer, sampler, recipe.gateway if recipe.agent.uses_gateway else None)
            await stack.enter_async_context(gateway)
            stack.push_async_callback(pool.close)
            # If the sampler or a worker fails, the group cancels the loop, and raises that cause.
            async with asyncio.TaskGroup() as group:
                services = [group.create_task(engine.run()), group.create_task(gateway.watch())]
                rollouts = Rollouts(plan, environments, gateway, key)
                yield Run(plan, self.folder, compute, engine, pool, rollouts, self.stop, self.watcher)
                for service in services:
                    service.cancel()


def _weights(network: Network, checkpoint: Checkpoint | None) -> Weights:
    tensors = network.parameters()
    if checkpoint:
        saved = load_file(checkpoint.path / "actor.safetensors")
        if {name: t.shape for name, t in saved.items()} != {name: t.shape for name, t in tensors.items()}:
            raise UserError(f"{checkpoint.path} holds another kind of model than the recipe's")
        tensors = {name: saved[name].to(tensor.dtype) for name, tensor in tensors.items()}
    return Weights(checkpoint.step if checkpoint else 0, tensors, content_hash(tensors))
