"""Run each of the learner's ranks as a Ray actor. To the run, they look like one process."""

import datetime
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from atoll.core.errors import LearnerLost, RunError
from atoll.model.hardware import Hardware, choose
from atoll.model.settings import ModelSettings
from atoll.placement.cluster import transfer
from atoll.placement.cluster.nodes import SCHEDULING_SECONDS, round_robin, summarise_error, this_process

# A rank waits this long for the others. The first may be busy for many minutes, writing a large model.
COLLECTIVE_TIMEOUT = datetime.timedelta(hours=1)


class RankAddress(NamedTuple):
    node: str
    host: str
    pid: int
    gpu: str  # its value of CUDA_VISIBLE_DEVICES, or "" on a CPU
    free_port: int  # the other ranks meet the first one there


@ray.remote(num_cpus=0)
class _Rank:
    """The actor of one rank. It holds its shard of each named model."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        self.models: dict[str, Any] = {}

    def address(self) -> RankAddress:
        gpu = os.environ["CUDA_VISIBLE_DEVICES"] if ray.get_gpu_ids() else ""
        with socket.socket() as unused:
            unused.bind(("", 0))
            return RankAddress(*this_process(), gpu, unused.getsockname()[1])

    def join(self, first: RankAddress, rank: int, size: int, threads: int, model: ModelSettings) -> Hardware:
        import torch

        torch.set_num_threads(threads)
        hardware = choose(model)
        if size > 1:
            _choose_gloo_interface()
            backend = "cpu:gloo,cuda:nccl" if hardware.device == "cuda" else "gloo"
            address = f"tcp://{first.host}:{first.free_port}"
            torch.distributed.init_process_group(backend, address, COLLECTIVE_TIMEOUT, size, rank)
        return hardware

    def load_model(self, name: str, build: Callable[[], Any]) -> bool:
        """Build a model, and return whether it computes shared prefixes once."""
        self.models[name] = build()
        return getattr(self.models[name], "shares_prefixes", False)

    def call(self, name: str, method: str, returns_result: bool, *arguments: Any) -> Any:
        result = getattr(self.models[name], method)(*arguments)
        return result if returns_result else None


def _choose_gloo_interface() -> None:
    """Have gloo use the network that Ray uses. It would take the host name's address, which is often a loopback one."""
    ours = re.sub(r"^127\..*", "127.0.0.1", ray.util.get_node_ip_address())
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == ours for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


class Ranks:
    """The actors of all ranks. Every method blocks, and raises `LearnerLost` if a rank has died."""

    def __init__(self) -> None:
        self.handles: list[Any] = []
        self.addresses: list[RankAddress] = []
        self._group: Any = None

    def start(self, size: int, gpus: bool, variables: Mapping[str, str]) -> None:
        strategies: list[Any]
        if gpus:
            self._group = placement_group([{"GPU": 1}] * size, "PACK")
            strategies = [PlacementGroupSchedulingStrategy(self._group, index) for index in range(size)]
            if not self._group.wait(SCHEDULING_SECONDS):
                raise RunError(f"in {SCHEDULING_SECONDS} s, Ray found no {size} free GPUs for cluster.learner_ranks")
        else:
            strategies = [round_robin(index) for index in range(size)]
        options = partial(_Rank.options, num_gpus=int(gpus))  # type: ignore[attr-defined]
        self.handles = [options(scheduling_strategy=strategy).remote(variables) for strategy in strategies]
        addresses: list[RankAddress] = self.results([handle.address.remote() for handle in self.handles])
        # Adjacent ranks exchange the most data, so those of a node are numbered together.
        order = sorted(range(size), key=lambda n: (addresses[n].host, addresses[n].node, addresses[n].gpu))
        self.handles = [self.handles[index] for index in order]
        self.addresses = [addresses[index] for index in order]

    def join(self, threads: int, model: ModelSettings) -> Hardware:
        """Join the ranks into one process group, and return the hardware that they chose."""
        first = self.addresses[0]
        size = len(self.handles)
        calls = [handle.join.remote(first, rank, size, threads, model) for rank, handle in enumerate(self.handles)]
        return self.results(calls)[0]

    def stop(self) -> None:
        for handle in self.handles:
            ray.kill(handle)
        if self._group:
            remove_placement_group(self._group)

    @property
    def nodes(self) -> list[str]:
        """The node of each rank."""
        return [address.node for address in self.addresses]

    def results(self, references: list[Any]) -> list[Any]:
        """Wait for a call on each rank. The first error is raised, since the others may wait for that rank for ever."""
        pending = references
        while pending:
            done, pending = ray.wait(pending)
            try:
                ray.get(done)
            except RayTaskError as error:
                # A rank whose peer died fails too, and may be the first to say so.
                if pending:
                    ended, _ = ray.wait(pending, num_returns=len(pending), timeout=15)
                    for reference in ended:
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
        raise LearnerLost(f"a learner rank died: {summarise_error(error)}") from None


class RemoteLearner:
    """One named model, sharded over the ranks. A call of any method goes to all, and returns the first one's result.

    `builders` has, for each node, the function that loads the model there.
    """

    def __init__(self, ranks: Ranks, name: str, builders: Mapping[str, Callable[[], Any]]) -> None:
        self._ranks = ranks
        self._name = name
        pairs = zip(ranks.handles, ranks.nodes, strict=True)
        calls = [handle.load_model.remote(name, builders[node]) for handle, node in pairs]
        self.shares_prefixes: bool = ranks.results(calls)[0]

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def save(self, folder: Path) -> None:
        self._call_and_collect("save", folder)

    def export(self, folder: Path, merged: bool = False) -> None:
        self._call_and_collect("export", folder, merged)

    def load(self, folder: Path, weights_only: bool = False) -> None:
        folder = folder.absolute()
        with as_learner_lost(), ExitStack() as stack:
            copies = {}
            for node in set(self._ranks.nodes):
                root = transfer.send(node, folder.rglob("*"))
                stack.callback(transfer.remove, node, root)
                copies[node] = transfer.under(root, folder)
            self._call("load", weights_only, folders=[copies[node] for node in self._ranks.nodes])

    def _call_and_collect(self, method: str, folder: Path, *arguments: Any) -> None:
        """Call a method that writes to a folder on each rank's node, and collect all their files in `folder`."""
        with as_learner_lost(), ExitStack() as stack:
            outputs = {node: stack.enter_context(transfer.collected(node, folder)) for node in set(self._ranks.nodes)}
            self._call(method, *arguments, folders=[outputs[node] for node in self._ranks.nodes])

    def _call(self, method: str, *arguments: Any, folders: Sequence[Path] = ()) -> Any:
        """With `folders`, each rank gets its own folder as the first argument."""
        shared = [ray.put(argument) for argument in arguments]
        calls = []
        for rank, handle in enumerate(self._ranks.handles):
            rank_arguments = [folders[rank], *shared] if folders else shared
            calls.append(handle.call.remote(self._name, method, rank == 0, *rank_arguments))
        return self._ranks.results(calls)[0]


@contextmanager
def as_learner_lost() -> Iterator[None]:
    """Raise `LearnerLost` if a node disappears while the block copies files to or from it."""
    try:
        yield
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise LearnerLost(f"a learner's node is gone: {summarise_error(error)}") from None
