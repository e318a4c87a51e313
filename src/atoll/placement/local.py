"""Where a run's parts are. This is the plain case: all in this process, but for vLLM or SGLang servers."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from atoll.config.plan import Plan
from atoll.config.recipe import Recipe
from atoll.core.errors import UserError
from atoll.core.records import Split
from atoll.core.replicas import Record
from atoll.learn.actor import Actor
from atoll.learn.protocol import Acting, Learning
from atoll.model.compute import Compute
from atoll.model.hardware import DTYPES, Hardware, choose
from atoll.model.settings import ModelSettings
from atoll.placement.models import make_actor, make_critic, make_teacher
from atoll.placement.serving import open_server
from atoll.rollout.worker import RolloutWorker, open_worker
from atoll.sample.engine import Engine
from atoll.sample.server import ReplicaSpec, Server


def model_settings(recipe: Recipe, earlier: str | None) -> ModelSettings:
    """A repeatable run stays on the CPU. `auto` is decided by a timing, so an `earlier` precision takes its place."""
    changes = {"device": "cpu"} if recipe.repeatable else {}
    if recipe.model.precision == "auto" and earlier in DTYPES:
        changes["precision"] = earlier
    return recipe.model.model_copy(update=changes)


class Placement:
    """An async context manager. `actor` and `critic` block, so they are called on `compute`."""

    hardware: Hardware

    def __init__(
        self, plan: Plan, compute: Compute, logs: Path, model: ModelSettings, trains: bool, record: Record
    ) -> None:
        self.plan, self.compute, self.logs, self.model, self.trains = plan, compute, logs, model, trains
        self.record = record
        self.facts: dict[str, Any] = {}  # for the tape's start
        self._policy: Actor | None = None

    async def __aenter__(self) -> Self:
        self.hardware = await self.compute(choose, self.model)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._policy = None

    def actor(self) -> Acting:
        self._policy = make_actor(self.plan.recipe, self.plan.model, self.hardware, self.trains)
        return self._policy

    def reference(self) -> Acting:
        return make_actor(self.plan.recipe, self.plan.model, self.hardware, trains=False)

    def teacher(self, folder: Path) -> Acting:
        return make_teacher(self.plan.recipe, folder, self.hardware)

    def critic(self) -> Learning:
        return make_critic(self.plan.recipe, self.plan.model, self.hardware)

    @asynccontextmanager
    async def server(self, pool: Split, index: int) -> AsyncIterator[Server]:
        recipe = self.plan.recipe
        # With a lag, the sampler works while the learner does, so it needs its own thread and its own weights.
        takes_turns = pool == "train" and not (recipe.max_lag and self.trains)
        if self._policy and takes_turns and recipe.sampler.kind == "embedded":
            yield Engine(self._policy.network, self.compute, recipe.sampling.cache_mb)
        else:
            async with open_server(
                recipe, replace(self._replica(pool, index), devices=self._gpus(pool, index))
            ) as server:
                yield server

    def _replica(self, pool: Split, index: int) -> ReplicaSpec:
        plan, settings = self.plan, self.plan.recipe.samplers[pool]
        log, url = self.logs / f"sampler-{pool}-{index}.log", settings.urls[index] if settings.urls else None
        return ReplicaSpec(
            settings, plan.model, self.hardware, plan.recipe.lora, plan.context, log, url, layout=plan.renderer.layout
        )

    def _gpus(self, pool: Split, index: int) -> tuple[int, ...] | None:
        """The learner has the first GPU, and the replicas have the next, in order."""
        samplers = self.plan.recipe.samplers
        if self.hardware.device != "cuda" or not samplers[pool].gpus_needed:
            return None
        first = 0 if samplers["train"].shares_gpu else 1
        first += index * samplers[pool].gpus + (samplers["train"].gpus_needed if pool == "eval" else 0)
        if (end := first + samplers[pool].gpus) > torch.cuda.device_count():
            found = f"but this machine has {torch.cuda.device_count()}"
            raise UserError(f"the learner and the samplers need {end} GPUs or more, {found}: set sampler.shares_gpu")
        return tuple(range(first, end))

    def player(self, key: bytes) -> AbstractAsyncContextManager[RolloutWorker]:
        return open_worker(self.plan, self.plan.env_context(key))
