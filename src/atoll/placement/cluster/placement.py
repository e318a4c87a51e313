"""Place a run's parts on a Ray cluster. The loop, the event log and the run folder stay in the user's process."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import ray
from ray.exceptions import RayError

from atoll.config.recipe import Recipe
from atoll.core.errors import Lost, UserError
from atoll.core.records import Split
from atoll.learn.protocol import ActorProtocol, LearnerProtocol
from atoll.placement.cluster import transfer
from atoll.placement.cluster.host import Remote, start_actor
from atoll.placement.cluster.nodes import connected, on_node, round_robin, summarise_error, this_node, worker_nodes
from atoll.placement.cluster.ranks import Ranks, RemoteLearner, as_learner_lost
from atoll.placement.cluster.replicas import RemoteServer, choose_sender, open_replica
from atoll.placement.cluster.workers import RemoteWorker, WorkerPool, open_remote_worker
from atoll.placement.files import moved, moved_task, worker_files
from atoll.placement.local import Placement
from atoll.placement.models import make_actor, make_critic, make_teacher
from atoll.rollout.worker import RolloutWorker
from atoll.sample.server import Server
from atoll.sample.settings import SamplerSettings


class NodeFiles(NamedTuple):
    """Where one node has the run's files."""

    recipe: Recipe  # with its paths rewritten for that node
    model: Path
    root: Path  # of the user's files


class ClusterPlacement(Placement):
    async def __aenter__(self) -> Self:
        self._stack = ExitStack()
        self._ranks = Ranks()
        self._senders: dict[tuple[Split, int], int] = {}  # the rank that sends weights to each replica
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
        """Connect to the cluster, and start the learner's ranks."""
        plan, recipe = self.plan, self.plan.recipe
        assert recipe.cluster
        self.settings = recipe.cluster
        self._files = worker_files(recipe, plan.tasks["train"] + plan.tasks["eval"])
        self._variables = {name: os.environ[name] for name in recipe.forwarded_variables} | recipe.nccl_variables
        self._stack.enter_context(connected(self.settings))

        gpus = int(ray.cluster_resources().get("GPU", 0))
        uses_gpus = self.model.device == "cuda" or (self.model.device == "auto" and gpus > 0)
        # A running cluster may have an autoscaler, so only a local one is refused for its size.
        if uses_gpus and not self.settings.address and gpus < recipe.gpus_needed:
            raise UserError(f"the learner's ranks and the samplers need {recipe.gpus_needed} GPUs, but Ray has {gpus}")
        self._ranks.start(self.settings.learner_ranks, uses_gpus, self._variables)
        model = self.model.model_copy(update={"device": "cuda" if uses_gpus else "cpu"})
        self.hardware = self._ranks.join(self._threads_per_process(), model)
        self.start_fields = {"ranks": [{"host": rank.host, "pid": rank.pid} for rank in self._ranks.addresses]}

    def actor(self) -> ActorProtocol:
        return self._learner("actor", partial(make_actor, trains=self.trains), self.plan.model)

    def reference(self) -> ActorProtocol:
        return self._learner("reference", partial(make_actor, trains=False), self.plan.model)

    def teacher(self, folder: Path) -> ActorProtocol:
        return self._learner("teacher", make_teacher, folder)

    def critic(self) -> LearnerProtocol:
        return self._learner("critic", make_critic, self.plan.model)

    def _learner(self, name: str, make: Callable[..., Any], model: Path) -> Any:
        builders = {}
        with as_learner_lost():
            for node in set(self._ranks.nodes):
                files = self._send_files(node, model, with_weights=True)
                builders[node] = partial(make, files.recipe, files.model, self.hardware)
        return RemoteLearner(self._ranks, name, builders)

    @asynccontextmanager
    async def server(self, pool: Split, index: int) -> AsyncIterator[Server]:
        replica = self._replica_spec(pool, index)
        settings = replica.settings
        variables = dict(self._variables)
        options: dict[str, Any]
        if settings.urls:  # only this node is known to reach the servers and their folder
            options = {"scheduling_strategy": on_node(this_node())}
        elif settings.shares_gpu:
            ranks = [self._ranks.addresses[rank] for rank in _sharing_ranks(settings, index)]
            if len({rank.node for rank in ranks}) > 1:
                raise UserError(f"sampler.gpus = {settings.gpus} would spread a replica over two nodes: lower it")
            options = {"scheduling_strategy": on_node(ranks[0].node)}
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(rank.gpu for rank in ranks)
        elif self.hardware.device == "cuda":
            options = {"num_gpus": settings.gpus}
        else:
            options = {"scheduling_strategy": round_robin(index)}

        async with start_actor("sampler", variables, **options) as remote:
            files = await self._send_files_to_actor(remote, with_weights=True)
            replica = replace(replica, model=files.model)
            # A server listens beyond its own node only if it must, since an engine's control routes may have no key.
            if settings.transfer == "collective":
                replica = replace(replica, host=remote.address.host)
            await remote.open(partial(open_replica, files.recipe, replica, self._threads_per_process()))
            self._record_placed(remote, index, pool=pool)
            yield RemoteServer(remote, self._serving_ranks(pool, index, remote.address.node))

    def _serving_ranks(self, pool: Split, index: int, node: str) -> tuple[int, ...]:
        """Return the ranks that give weights to a replica on `node`."""
        settings = self.plan.recipe.samplers[pool]
        if settings.shares_gpu:
            return _sharing_ranks(settings, index)
        others = [rank for key, rank in self._senders.items() if key[0] == pool and key[1] != index]
        self._senders[pool, index] = choose_sender(self._ranks.nodes, node, others, must_be_near=bool(settings.urls))
        return (self._senders[pool, index],)

    @asynccontextmanager
    async def rollout_worker(self, key: bytes) -> AsyncIterator[RolloutWorker]:
        count = self.settings.rollout_workers
        context = self.plan.env_context(key)
        context = replace(context, concurrency=math.ceil(context.concurrency / count))

        @asynccontextmanager
        async def start(index: int) -> AsyncIterator[RemoteWorker]:
            async with start_actor("worker", self._variables, scheduling_strategy=round_robin(index)) as remote:
                files = await self._send_files_to_actor(remote, with_weights=False)
                await remote.open(partial(open_remote_worker, files.recipe, files.model, self.plan.context, context))
                self._record_placed(remote, index)
                yield RemoteWorker(remote, partial(moved_task, self.plan.recipe, paths=self._files, root=files.root))

        yield WorkerPool("worker", count, start, self.record, context.concurrency)

    def _threads_per_process(self) -> int:
        """Share a node's cores among its processes, since threads that spin on the same cores slow each other badly."""
        requested = os.environ.get("OMP_NUM_THREADS", "")
        if requested.isdecimal():
            return max(1, int(requested))
        recipe = self.plan.recipe
        ranks = self.settings.learner_ranks
        replicas = sum(sampler.count for sampler in recipe.samplers.values())
        busy_at_once = ranks + replicas if recipe.max_lag else max(ranks, replicas)
        cores = [node["Resources"].get("CPU", 1) for node in worker_nodes()]
        busy_per_node = math.ceil(busy_at_once / len(cores))
        return max(1, int(min(cores) // busy_per_node))

    def _send_files(self, node: str, model: Path, with_weights: bool) -> NodeFiles:
        """Copy the user's files and the model's to `node`."""
        model = model.absolute()
        model_files = [file for file in model.iterdir() if file.is_file()]
        if not with_weights:
            model_files = [file for file in model_files if file.suffix != ".safetensors"]
        root = transfer.send(node, sorted(self._files))
        model_root = transfer.send(node, sorted(model_files))
        return NodeFiles(moved(self.plan.recipe, self._files, root), transfer.under(model_root, model), root)

    async def _send_files_to_actor(self, remote: Remote, with_weights: bool) -> NodeFiles:
        try:
            return await asyncio.to_thread(self._send_files, remote.address.node, self.plan.model, with_weights)
        except RayError as error:
            raise Lost(remote.kind, summarise_error(error)) from None

    def _record_placed(self, remote: Remote, index: int, **fields: Any) -> None:
        address = remote.address
        self.record("placed", part=remote.kind, index=index, host=address.host, pid=address.pid, **fields)


def _sharing_ranks(settings: SamplerSettings, index: int) -> tuple[int, ...]:
    """Return the ranks on whose GPUs a replica runs."""
    return tuple(range(index * settings.gpus, (index + 1) * settings.gpus))
