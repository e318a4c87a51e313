"""A run's parts as Ray actors. The loop, the tape and the run folder stay in the process that was started."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import ray
from ray.exceptions import RayError

from atoll.config.recipe import Recipe
from atoll.core.errors import Lost, UserError
from atoll.core.records import Split
from atoll.learn.protocol import Acting, Learning
from atoll.placement.cluster import transfer
from atoll.placement.cluster.host import Remote, host
from atoll.placement.cluster.nodes import cause, connected, here, in_turn, on, working
from atoll.placement.cluster.ranks import Ranks, RemoteLearner, lost_with_its_node
from atoll.placement.cluster.replicas import RemoteServer, open_replica
from atoll.placement.cluster.workers import Worker, Workers, open_remote_worker
from atoll.placement.files import moved, moved_task, worker_files
from atoll.placement.local import Placement
from atoll.placement.models import make_actor, make_critic, make_teacher
from atoll.rollout.worker import RolloutWorker
from atoll.sample.server import Server


class Cluster(Placement):
    async def __aenter__(self) -> Self:
        self._stack, self._ranks = ExitStack(), Ranks()
        try:
            await self.compute(self._start)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._ranks.stop()  # first, since `compute` may be waiting for them
        await self.compute(self._stack.close)

    def _start(self) -> None:
        plan, recipe, settings = self.plan, self.plan.recipe, self.plan.recipe.cluster
        assert settings
        self.settings = settings
        self._files = worker_files(recipe, [*plan.tasks["train"], *plan.tasks["eval"]])
        self._variables = {name: os.environ[name] for name in recipe.passed_on}
        self._stack.enter_context(connected(settings))
        found = int(ray.cluster_resources().get("GPU", 0))
        device = "cuda" if self.model.device == "cuda" or (self.model.device == "auto" and found) else "cpu"
        if device == "cuda" and not settings.address and found < recipe.gpus_needed:
            raise UserError(f"the learner's ranks and the samplers need {recipe.gpus_needed} GPUs, but Ray has {found}")
        self._ranks.start(settings.learner_ranks, device == "cuda", self._variables)
        self.hardware = self._ranks.join(self._threads(), self.model.model_copy(update={"device": device}))
        self.facts = {"ranks": [{key: place[key] for key in ("host", "pid")} for place in self._ranks.places]}

    def _threads(self) -> int:
        """For each process that computes: those that spin on the same cores slow each other many times over."""
        if (told := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            return max(1, int(told))
        recipe = self.plan.recipe
        ranks, replicas = self.settings.learner_ranks, sum(each.count for each in recipe.samplers.values())
        at_once = ranks + replicas if recipe.max_lag else max(ranks, replicas)
        cores = [node["Resources"].get("CPU", 1) for node in working()]
        return max(1, int(min(cores) // math.ceil(at_once / len(cores))))

    def _bring(self, node: str, weights: bool, model: Path | None = None) -> tuple[Recipe, Path, Path]:
        """The recipe and the model's folder as `node` has them, and the root of the user's files there."""
        model = (model or self.plan.model).absolute()
        files = [file for file in model.iterdir() if file.is_file() and (weights or file.suffix != ".safetensors")]
        root = transfer.send(node, sorted(self._files))
        return (
            moved(self.plan.recipe, self._files, root),
            transfer.under(transfer.send(node, sorted(files)), model),
            root,
        )

    def _learner(self, name: str, make: Callable[..., Any], *more: Any, model: Path | None = None) -> Any:
        with lost_with_its_node():
            brought = {node: self._bring(node, True, model)[:2] for node in set(self._ranks.nodes)}
        builds = {node: partial(make, *there, self.hardware, *more) for node, there in brought.items()}
        return RemoteLearner(self._ranks, name, builds)

    def actor(self) -> Acting:
        return self._learner("actor", make_actor, self.trains)

    def reference(self) -> Acting:
        return self._learner("reference", make_actor, False)

    def teacher(self, folder: Path) -> Acting:
        return self._learner("teacher", make_teacher, model=folder)

    def critic(self) -> Learning:
        return self._learner("critic", make_critic)

    async def _settle(self, remote: Remote, weights: bool) -> tuple[Recipe, Path, Path]:
        try:
            return await asyncio.to_thread(self._bring, remote.where["node"], weights)
        except RayError as error:
            raise Lost(remote.kind, cause(error)) from None

    def _placed(self, remote: Remote, index: int, **more: Any) -> None:
        self.record("placed", part=remote.kind, index=index, host=remote.where["host"], pid=remote.where["pid"], **more)

    @asynccontextmanager
    async def server(self, pool: Split, index: int) -> AsyncIterator[Server]:
        replica, variables = self._replica(pool, index), self._variables
        settings, options = replica.settings, dict[str, Any](scheduling_strategy=in_turn(index))
        if settings.urls:  # this node is the one known to reach them, and their folder
            options = {"scheduling_strategy": on(here())}
        elif settings.shares_gpu:
            hosts = self._ranks.places[index * settings.gpus : (index + 1) * settings.gpus]
            if len({place["node"] for place in hosts}) > 1:
                raise UserError(f"sampler.gpus = {settings.gpus} would spread a replica over two nodes: lower it")
            options = {"scheduling_strategy": on(hosts[0]["node"])}
            variables = variables | {"CUDA_VISIBLE_DEVICES": ",".join(place["gpu"] or "" for place in hosts)}
        elif self.hardware.device == "cuda":
            options = {"num_gpus": settings.gpus}
        async with host("sampler", variables, **options) as remote:
            recipe, model, _ = await self._settle(remote, True)
            if settings.transfer == "collective":  # only then, since an engine's control routes may have no key
                replica = replace(replica, host=remote.where["host"])
            await remote.open(partial(open_replica, recipe, replace(replica, model=model), self._threads()))
            self._placed(remote, index, pool=pool)
            yield RemoteServer(remote)

    @asynccontextmanager
    async def player(self, key: bytes) -> AsyncIterator[RolloutWorker]:
        count, context = self.settings.rollout_workers, self.plan.env_context(key)
        context = replace(context, concurrency=math.ceil(context.concurrency / count))

        @asynccontextmanager
        async def start(index: int) -> AsyncIterator[Worker]:
            async with host("worker", self._variables, scheduling_strategy=in_turn(index)) as remote:
                recipe, model, root = await self._settle(remote, False)
                await remote.open(partial(open_remote_worker, recipe, model, self.plan.context, context))
                self._placed(remote, index)
                yield Worker(remote, partial(moved_task, self.plan.recipe, paths=self._files, root=root))

        yield Workers("worker", count, start, self.record, context.concurrency)
