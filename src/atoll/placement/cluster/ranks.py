"""The learner's ranks, one Ray actor each. To the run they look like one process."""

import datetime
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from atoll.core.errors import LearnerLost, RunError
from atoll.model.hardware import Hardware, choose
from atoll.model.settings import ModelSettings
from atoll.placement.cluster import transfer
from atoll.placement.cluster.nodes import PLACE_SECONDS, cause, in_turn, whereabouts

# A rank waits this long for the others. The first may be busy for many minutes, writing a large model.
PATIENCE = datetime.timedelta(hours=1)


@ray.remote(num_cpus=0)
class _Rank:
    def __init__(self, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        self.models: dict[str, Any] = {}

    def where(self) -> dict[str, Any]:
        with socket.socket() as probe:
            probe.bind(("", 0))
            gpu = os.environ["CUDA_VISIBLE_DEVICES"] if ray.get_gpu_ids() else None
            return whereabouts() | {"gpu": gpu, "port": probe.getsockname()[1]}

    def join(self, first: dict[str, Any], rank: int, size: int, threads: int, model: ModelSettings) -> Hardware:
        import torch

        torch.set_num_threads(threads)
        hardware = choose(model)
        if size > 1:
            # Left alone, gloo takes the host name's address, which is often a loopback one.
            own = re.sub(r"^127\..*", "127.0.0.1", ray.util.get_node_ip_address())
            for interface, addresses in psutil.net_if_addrs().items():
                if any(each.address == own for each in addresses):
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            backend = "cpu:gloo,cuda:nccl" if hardware.device == "cuda" else "gloo"
            address = f"tcp://{first['host']}:{first['port']}"
            torch.distributed.init_process_group(backend, address, PATIENCE, size, rank)
        return hardware

    def make(self, name: str, build: Callable[[], Any]) -> bool:
        self.models[name] = build()
        return getattr(self.models[name], "shares_prefixes", False)

    def call(self, name: str, method: str, answers: bool, *arguments: Any) -> Any:
        result = getattr(self.models[name], method)(*arguments)
        return result if answers else None


class Ranks:
    """Every method blocks, and raises `LearnerLost` if a rank has died."""

    def __init__(self) -> None:
        self.handles: list[Any] = []
        self.places: list[dict[str, Any]] = []
        self._group: Any = None

    def start(self, size: int, gpus: bool, variables: Mapping[str, str]) -> None:
        strategies: list[Any] = [*map(in_turn, range(size))]
        if gpus:
            self._group = placement_group([{"GPU": 1}] * size, "PACK")
            strategies = [PlacementGroupSchedulingStrategy(self._group, n) for n in range(size)]
            if not self._group.wait(PLACE_SECONDS):
                raise RunError(f"in {PLACE_SECONDS} s, Ray found no {size} free GPUs for cluster.learner_ranks")
        options = partial(_Rank.options, num_gpus=int(gpus))  # type: ignore[attr-defined]
        self.handles = [options(scheduling_strategy=each).remote(variables) for each in strategies]
        places = self.results([handle.where.remote() for handle in self.handles])
        # Neighbouring ranks exchange the most, so those of a node stay together.
        order = sorted(range(size), key=lambda n: (places[n]["host"], places[n]["node"], places[n]["gpu"] or ""))
        self.handles, self.places = [self.handles[n] for n in order], [places[n] for n in order]

    def join(self, threads: int, model: ModelSettings) -> Hardware:
        first, size = self.places[0], len(self.handles)
        calls = [handle.join.remote(first, rank, size, threads, model) for rank, handle in enumerate(self.handles)]
        return self.results(calls)[0]

    def stop(self) -> None:
        for handle in self.handles:
            ray.kill(handle)
        if self._group:
            remove_placement_group(self._group)

    @property
    def nodes(self) -> list[str]:
        return [place["node"] for place in self.places]

    def results(self, references: list[Any]) -> list[Any]:
        """Stops at the first error, since the other ranks may wait for the failed one for ever."""
        pending = references
        while pending:
            done, pending = ray.wait(pending)
            try:
                ray.get(done)
            except RayTaskError as error:
                # A rank whose peer died fails too, and may be the first to say so.
                for reference in ray.wait(pending, num_returns=len(pending), timeout=15)[0] if pending else ():
                    _raise_if_lost(reference)
                raise error.cause from None
            except RayError:
                _raise_if_lost(done[0])
        return ray.get(references)


def _raise_if_lost(reference: Any) -> None:
    try:
        ray.get(reference)
    except RayTaskError:
        pass
    except RayError as error:
        raise LearnerLost(f"a learner rank died: {cause(error)}") from None


class RemoteLearner:
    """One named model on all ranks. `builds` makes it, for each node."""

    def __init__(self, ranks: Ranks, name: str, builds: Mapping[str, Callable[[], Any]]) -> None:
        self._ranks, self._name = ranks, name
        calls = [h.make.remote(name, builds[node]) for h, node in zip(ranks.handles, ranks.nodes, strict=True)]
        self.shares_prefixes: bool = ranks.results(calls)[0]

    def _call(self, method: str, *arguments: Any, folders: Sequence[Path] = ()) -> Any:
        stored = [ray.put(argument) for argument in arguments]
        calls = [
            handle.call.remote(self._name, method, rank == 0, *folders[rank : rank + 1], *stored)
            for rank, handle in enumerate(self._ranks.handles)
        ]
        return self._ranks.results(calls)[0]

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._writing if method in ("save", "export") else self._call, method)

    def _writing(self, method: str, folder: Path, *arguments: Any) -> None:
        with lost_with_its_node(), ExitStack() as stack:
            there = {node: stack.enter_context(transfer.gathered(node, folder)) for node in set(self._ranks.nodes)}
            self._call(method, *arguments, folders=[there[node] for node in self._ranks.nodes])

    def load(self, folder: Path, weights_only: bool = False) -> None:
        with lost_with_its_node(), ExitStack() as stack:
            roots = {}
            for node in set(self._ranks.nodes):
                roots[node] = transfer.send(node, folder.absolute().rglob("*"))
                stack.callback(transfer.drop, node, roots[node])
            folders = [transfer.under(roots[node], folder.absolute()) for node in self._ranks.nodes]
            self._call("load", weights_only, folders=folders)


@contextmanager
def lost_with_its_node() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise LearnerLost(f"a learner's node is gone: {cause(error)}") from None
