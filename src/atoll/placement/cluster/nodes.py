"""Join or start a Ray cluster, choose nodes in it, and wait for remote calls."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from atoll.config.cluster import ClusterSettings
from atoll.core.errors import UserError, describe

# An autoscaler, or another job, is given this long to make room for an actor.
SCHEDULING_SECONDS = 600


class ProcessAddress(NamedTuple):
    node: str  # Ray's id for it
    host: str  # the node's IP address
    pid: int


@contextmanager
def connected(settings: ClusterSettings) -> Iterator[None]:
    """Connect to the cluster, or start a local one, whose processes die with the thread that enters this."""
    if ray.is_initialized():
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    options: dict[str, Any] = {} if settings.address else {"include_dashboard": False}
    try:
        ray.init(settings.address or "local", log_to_driver=False, logging_level=logging.ERROR, **options)
    except Exception as error:
        problem = "Ray did not start"
        if settings.address:
            problem = f"no Ray cluster answers at cluster.address = {settings.address!r}"
        raise UserError(f"{problem}: {summarise_error(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def this_process() -> ProcessAddress:
    return ProcessAddress(this_node(), ray.util.get_node_ip_address(), os.getpid())


def worker_nodes() -> list[dict[str, Any]]:
    """Return the nodes that take work, in a fixed order. A head that was given no CPUs takes none."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    alive.sort(key=lambda node: (node["NodeManagerAddress"], node["NodeID"]))
    return [node for node in alive if node["Resources"].get("CPU")] or alive


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def round_robin(index: int) -> NodeAffinitySchedulingStrategy:
    """Spread actors over the nodes by their index. Otherwise one that reserves nothing lands on a random node."""
    nodes = worker_nodes()
    return on_node(nodes[index % len(nodes)]["NodeID"])


def summarise_error(error: BaseException) -> str:
    """Return the first and last lines of an error, since Ray's are long."""
    lines = [line.strip() for line in describe(error).splitlines() if line.strip()]
    return " ".join(dict.fromkeys([lines[0], lines[-1]]))[:400]


async def result_of(reference: Any, lost: Callable[[str], Exception]) -> Any:
    """Return the result of a remote call, or raise what it raised. If its process is gone, raise `lost(cause)`."""
    try:
        return await reference
    except asyncio.CancelledError:
        ray.cancel(reference)
        raise
    except RayTaskError as error:
        if isinstance(error.cause, RayError):
            raise lost(summarise_error(error.cause)) from None
        raise error.cause from None
    except RayError as error:
        raise lost(summarise_error(error)) from None
