"""A placement decides where a run's learners, samplers and rollout workers are, and starts them there.

This is the default one: everything is in this process, apart from any vLLM or SGLang servers. `cluster/` and `tinker/`
have its subclasses.
"""

import os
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
from atoll.learn.protocol import ActorProtocol, LearnerProtocol
from atoll.model.compute import Compute
from atoll.model.hardware import DTYPES, Hardware, choose
from atoll.model.settings import ModelSettings
from atoll.placement.models import make_actor, make_critic, make_teacher
from atoll.placement.serving import open_server
from atoll.rollout.worker import RolloutWorker, open_worker
from atoll.sample.engine import Engine
from atoll.sample.server import ReplicaSpec, Server


def model_settings(recipe: Recipe, earlier_precision: str | None) -> ModelSettings:
    """Return the model's settings for this start of the run.

    A repeatable run stays on the CPU. The precision `auto` is decided by a timing, which may come out differently, so
    a run that has trained keeps the precision that it had.
    """
    changes = {"device": "cpu"} if recipe.repeatable else {}
    if recipe.model.precision == "auto" and earlier_precision in DTYPES:
        changes["precision"] = earlier_precision
    return recipe.model.model_copy(update=changes)


class Placement:
    """Use it as an async context manager. The methods that load a model block, so they are called on `compute`."""

    hardware: Hardware

    def __init__(
        self, plan: Plan, compute: Compute, logs: Path, model: ModelSettings, trains: bool, record: Record
    ) -> None:
        self.plan = plan
        self.compute = compute
        self.logs = logs  # the folder for the servers' output
        self.model = model
        self.trains = trains  # False in an evaluation
        self.record = record  # appends an event to the run's log
        self.start_fields: dict[str, Any] = {}  # more fields for the run's `start` event
        self._policy: Actor | None = None

    async def __aenter__(self) -> Self:
        os.environ.update(self.plan.recipe.nccl_variables)
        self.hardware = await self.compute(choose, self.model)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._policy = None

    def actor(self) -> ActorProtocol:
        self._policy = make_actor(self.plan.recipe, self.plan.model, self.hardware, self.trains)
        return self._policy

    def reference(self) -> ActorProtocol:
        return make_actor(self.plan.recipe, self.plan.model, self.hardware, trains=False)

    def teacher(self, folder: Path) -> ActorProtocol:
        return make_teacher(self.plan.recipe, folder, self.hardware)

    def critic(self) -> LearnerProtocol:
        return make_critic(self.plan.recipe, self.plan.model, self.hardware)

    @asynccontextmanager
    async def server(self, pool: Split, index: int) -> AsyncIterator[Server]:
        """Start replica number `index` of the training or the evaluation sampler."""
        recipe = self.plan.recipe
        # With a lag, the sampler works while the learner does, so it needs its own thread and its own weights.
        takes_turns = pool == "train" and not (recipe.max_lag and self.trains)
        if self._policy and takes_turns and not recipe.sampler.is_server:
            cache_mb, replay = recipe.sampling.cache_mb, self._routing_replay(pool)
            yield await self.compute(Engine, self._policy.network, self.compute, cache_mb, replay)
        else:
            replica = replace(self._replica_spec(pool, index), devices=self._gpus(pool, index))
            async with open_server(recipe, replica) as server:
                yield server

    def _replica_spec(self, pool: Split, index: int) -> ReplicaSpec:
        plan = self.plan
        settings = plan.recipe.samplers[pool]
        log = self.logs / f"sampler-{pool}-{index}.log"
        url = settings.urls[index] if settings.urls else None
        return ReplicaSpec(
            settings,
            plan.model,
            self.hardware,
            plan.recipe.lora,
            plan.context,
            log,
            url,
            layout=plan.renderer.layout,
            routing_replay=self._routing_replay(pool),
        )

    def _routing_replay(self, pool: Split) -> bool | None:
        """Only a sampler whose episodes are trained on gives its experts, and never in a run that trains on files."""
        recipe = self.plan.recipe
        is_trained = pool == "train" and self.trains and not recipe.algorithm.offline
        return recipe.sampling.routing_replay if is_trained else False

    def _gpus(self, pool: Split, index: int) -> tuple[int, ...] | None:
        """Return a replica's GPUs. The learner has the first, then come training's replicas, then evaluation's."""
        samplers = self.plan.recipe.samplers
        if self.hardware.device != "cuda" or not samplers[pool].gpus_needed:
            return None
        first = 0 if samplers["train"].shares_gpu else 1
        if pool == "eval":
            first += samplers["train"].gpus_needed
        first += index * samplers[pool].gpus
        end = first + samplers[pool].gpus
        if end > torch.cuda.device_count():
            found = f"but this machine has {torch.cuda.device_count()}"
            raise UserError(f"the learner and the samplers need {end} GPUs or more, {found}: set sampler.shares_gpu")
        return tuple(range(first, end))

    def rollout_worker(self, key: bytes) -> AbstractAsyncContextManager[RolloutWorker]:
        """Start what runs the episodes. Verifiers sign their evidence with `key`."""
        return open_worker(self.plan, self.plan.env_context(key))
