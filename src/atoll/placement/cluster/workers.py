"""Rollout workers: each plays whole episodes, with its own environments and gateway. They import no torch."""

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
class Worker:
    remote: Remote
    localise: Callable[[int, Task], Task]

    async def run(self) -> None:
        await self.remote.call("run")


class Workers(ReplicaPool[Worker]):
    async def play(self, env: int, task: Task, episode: Episode, sampler: Sampler) -> None:
        async with self.lease(episode.id) as worker:
            played = await worker.remote.call("play", env, worker.localise(env, task), episode, sampler)
        vars(episode).update(vars(played))


@dataclass(frozen=True)
class _Returning:
    player: LocalWorker

    async def run(self) -> None:
        await self.player.run()

    async def play(self, env: int, task: Task, episode: Episode, sampler: Sampler) -> Episode:
        await self.player.play(env, task, episode, sampler)
        return episode


@asynccontextmanager
async def open_remote_worker(recipe: Recipe, model: Path, limit: int, context: Context) -> AsyncIterator[_Returning]:
    plan = Plan(
        recipe,
        {"train": [], "eval": []},
        recipe.agent.build(),
        model,
        Renderer.load(model, recipe.chat, recipe.vision),
        limit,
    )
    context = replace(context, needs=recipe.agent.needs())
    if failed := [check for check in await asyncio.to_thread(plan.machine_checks, context) if not check.ok]:
        raise UserError(f"on {socket.gethostname()}, " + "; ".join(f"{c.name}: {c.detail}" for c in failed))
    async with open_worker(plan, context) as player:
        yield _Returning(player)
