"""Start one replica of a recipe's sampler in this process, or start or connect to a vLLM or SGLang server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from atoll.config.recipe import Recipe
from atoll.model.compute import Compute
from atoll.placement.models import make_sampling_network
from atoll.sample.engine import Engine
from atoll.sample.server import ReplicaSpec, Server


@asynccontextmanager
async def open_server(recipe: Recipe, replica: ReplicaSpec) -> AsyncIterator[Server]:
    if not replica.settings.is_server:
        with Compute() as compute:
            network = await compute(make_sampling_network, recipe, replica.model, replica.hardware)
            yield await compute(Engine, network, compute, recipe.sampling.cache_mb, replica.routing_replay)
    else:
        from atoll.sample.external import connect

        async with connect(replica) as server:
            yield server
