"""Join or start a Ray cluster, and hear back from its processes."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from atoll.config.cluster import ClusterSettings
from atoll.core.errors import UserError, describe

# How long an autoscaler, or another job, is given to make room.
PLACE_SECONDS = 600


@contextmanager
def connected(settings: ClusterSettings) -> Iterator[None]:
    """A local cluster's processes die with the thread that enters this."""
    if ray.is_initialized():
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    local: dict[str, Any] = {} if settings.address else {"include_dashboard": False}
    try:
        ray.init(settings.address or "local", log_to_driver=False, logging_level=logging.ERROR, **local)
    except Exception as error:
        what = f"no Ray cluster answers at cluster.address = {settings.address!r}" if not local else "Ray did not start"
        raise UserError(f"{what}: {cause(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()


def here() -> str:
    return ray.get_runtime_context().get_node_id()


def on(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def working() -> list[dict[str, Any]]:
    """The nodes that take work. A head that was given no CPUs does not."""
    alive = sorted(
        (node for node in ray.nodes() if node["Alive"]), key=lambda n: (n["NodeManagerAddress"], n["NodeID"])
    )
    return [node for node in alive if node["Resources"].get("CPU")] or alive


def in_turn(index: int) -> NodeAffinitySchedulingStrategy:
    """An actor that reserves nothing lands on a random node, unless it is bound to one."""
    nodes = working()
    return on(nodes[index % len(nodes)]["NodeID"])


def whereabouts() -> dict[str, Any]:
    """Of the calling process."""
    return {"node": here(), "host": ray.util.get_node_ip_address(), "pid": os.getpid()}


def cause(error: BaseException) -> str:
    lines = [line.strip() for line in describe(error).splitlines() if line.strip()]
    return " ".join(dict.fromkeys([lines[0], lines[-1]]))[:400]


async def answer(reference: Any, lost: Callable[[str], Exception]) -> Any:
    """The result of a remote call, or the error that it raised, or `lost` if its process is gone."""
    try:
        return await reference
    except asyncio.CancelledError:
        ray.cancel(reference)
        raise
    except RayTaskError as error:
        if isinstance(error.cause, RayError):
            raise lost(cause(error.cause)) from None
        raise error.cause from None
    except RayError as error:
        raise lost(cause(error)) from None
