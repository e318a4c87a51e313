"""Run a sampler replica on a node of the cluster."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import ray
from ray.exceptions import RayActorError, RayTaskError

from atoll.config.recipe import Recipe
from atoll.core.sampling import Completion, Request
from atoll.placement.cluster.host import Remote
from atoll.store.events import EVENT_LOG
from atoll.store.objects import cache

if TYPE_CHECKING:  # a rollout worker imports this file, and no torch
    from atoll.model.weights import Part, Receiver, Weights
    from atoll.sample.server import ReplicaSpec, Server


@dataclass(frozen=True)
class RemoteServer:
    """A handle to a replica, through which the run, the rollout workers and the learner call it."""

    remote: Remote
    ranks: tuple[int, ...]  # the learner's ranks that give it weights, as in `OnRanks`

    async def generate(self, request: Request) -> Completion:
        return await self.remote.call("generate", request)

    async def begin(self) -> "Receiver":
        from atoll.model.weights import OnRanks

        direct_receiver, as_saved = await self.remote.call("begin")
        return OnRanks(direct_receiver or _Relay(self.remote.handle, as_saved), self.ranks)

    async def commit(self, weights: "Weights") -> str:
        return await self.remote.call("commit", weights)

    async def forget(self) -> None:
        await self.remote.call("forget")

    async def sleep(self) -> None:
        await self.remote.call("sleep")

    async def run(self) -> NoReturn:
        await self.remote.call("run")
        raise AssertionError("a server runs until it is cancelled")


def choose_sender(nodes: Sequence[str], node: str, taken: Collection[int], must_be_near: bool) -> int:
    """Return the rank that is to send weights to a replica on `node`: the least busy, and if possible one of that node.

    `nodes` has the node of each rank, and `taken` has the sender of each other replica.
    """
    ranks = list(range(len(nodes)))
    if must_be_near and node in nodes:
        ranks = [rank for rank in ranks if nodes[rank] == node]
    load = Counter(taken)
    return min(ranks, key=lambda rank: (load[rank], nodes[rank] != node))


@dataclass
class _Relay:
    """A receiver that sends weights from one of the learner's ranks to the replica, through Ray's object store."""

    handle: Any
    as_saved: bool

    def __call__(self, part: "Part") -> None:
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in part.items()}
        try:
            with suppress(RayActorError):  # `commit` will find that it died, and the other replicas go on
                ray.get(self.handle.call.remote("receive", copies))
        except RayTaskError as error:
            raise error.cause from None


class _ServerInActor:
    """A server as its actor holds it. It can also receive weights from a `_Relay`."""

    def __init__(self, server: "Server", is_direct: bool) -> None:
        self.server = server
        self.is_direct = is_direct

    def __getattr__(self, method: str) -> Any:
        return getattr(self.server, method)

    async def begin(self) -> tuple["Receiver | None", bool]:
        """Begin a weight update. Only a receiver that reaches the server directly is sent to the learner."""
        self.receiver = await self.server.begin()
        direct_receiver = self.receiver if self.is_direct else None
        return direct_receiver, self.receiver.as_saved

    async def receive(self, part: "Part") -> None:
        await asyncio.to_thread(self.receiver, part)


@asynccontextmanager
async def open_replica(recipe: Recipe, replica: "ReplicaSpec", threads: int) -> AsyncIterator[_ServerInActor]:
    import torch

    from atoll.placement.serving import open_server

    torch.set_num_threads(threads)
    if not (replica.log.parents[1] / EVENT_LOG).exists():  # this node does not see the run folder
        replica = replace(replica, log=cache("logs", recipe.out) / replica.log.name)
    async with open_server(recipe, replica) as server:
        yield _ServerInActor(server, is_direct=replica.transfer != "disk")
