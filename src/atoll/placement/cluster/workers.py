"""Rollout workers on a cluster. Each has its own environments and gateway, runs whole episodes, and needs no torch."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from atoll.config.plan import Plan
from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.core.records import Episode, Task
from atoll.core.replicas import ReplicaPool
from atoll.core.sampling import Sampler
from atoll.envs.base import Context
from atoll.gateway.render import Renderer
from atoll.placement.cluster.host import Remote
from atoll.rollout.worker import LocalWorker, open_worker


@dataclass(frozen=True)
class RemoteWorker:
    """The run's handle to one rollout worker."""

    remote: Remote
    move_task: Callable[[int, Task], Task]  # rewrites a task's paths for the worker's node

    async def run(self) -> None:
        await self.remote.call("run")


class WorkerPool(ReplicaPool[RemoteWorker]):
    """All the rollout workers, which the run uses as if they were one."""

    async def run_episode(self, env: int, task: Task, episode: Episode, sampler: Sampler) -> None:
        async with self.lease(episode.id) as worker:
            finished = await worker.remote.call("run_episode", env, worker.move_task(env, task), episode, sampler)
        vars(episode).update(vars(finished))


@dataclass(frozen=True)
class _WorkerInActor:
    """A worker as its actor holds it. It gets a copy of each episode, so it has to send that back."""

    worker: LocalWorker

    async def run(self) -> None:
        await self.worker.run()

    async def run_episode(self, env: int, task: Task, episode: Episode, sampler: Sampler) -> Episode:
        await self.worker.run_episode(env, task, episode, sampler)
        return episode


@asynccontextmanager
async def open_remote_worker(
    recipe: Recipe, model: Path, context_tokens: int, context: Context
) -> AsyncIterator[_WorkerInActor]:
    """Check this node, and start a worker on it. Its plan has no tasks, since it is sent one at a time."""
    agent = recipe.agent.build()
    renderer = Renderer.load(model, recipe.chat, recipe.vision)
    plan = Plan(recipe, {"train": [], "eval": []}, agent, model, renderer, context_tokens)
    context = replace(context, needs=recipe.agent.needs())
    checks = await asyncio.to_thread(plan.machine_checks, context)
    problems = [f"{check.name}: {check.detail}" for check in checks if not check.ok]
    if problems:
        raise UserError(f"on {socket.gethostname()}, {'; '.join(problems)}")
    async with open_worker(plan, context) as worker:
        yield _WorkerInActor(worker)
