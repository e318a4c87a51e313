"""Send a learner's weights to the samplers, a layer at a time, and hash them.

All ranks gather each layer together, and share the rest of the work:

- Each receiver is served by its own ranks, so that no rank sends the model more than once if there are enough of them.
- The ranks take turns to hash a layer, and merge their hashes at the end.
- Hashing and each receiver run in the background, while the next layer is gathered.

So a rank holds at most three layers: the one that it gathers, the one that it sends, and the one that it hashes.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from atoll.core.threads import in_thread
from atoll.learn.ranks import Ranks
from atoll.learn.weight_store import WeightStore
from atoll.model import saving
from atoll.model.base_files import BaseFiles
from atoll.model.loading import by_layer
from atoll.model.weights import Digest, OnRanks, Part, Receiver, SharedGpuReceiver, Weights

# A receiver is sent at most this much at once, unless a single tensor is larger.
PART_BYTES = 2**29
HASHING = -1  # the lane of the hash. Each receiver's lane is its index.

T = TypeVar("T")


def publish(
    store: WeightStore,
    ranks: Ranks,
    version: int,
    receivers: Sequence[Receiver],
    score_probe: Callable[[], list[float]],
) -> Weights:
    """Every rank calls this. Only the first needs `receivers`, unless one of them names other ranks."""
    routes = ranks.all_gather([_Route.of(receiver) for receiver in receivers])[0]
    publication = _Publication(store, ranks, routes, receivers)
    probe = score_probe() if publication.for_server else []  # a server reports no hash, and is checked with this
    if any(route.shares_gpu for route in routes):
        # The servers are about to put their weights on these GPUs. A sharded store already keeps its own on the host.
        if ranks.size == 1:
            store.offload()
        torch.cuda.empty_cache()
    content_hash = publication.run()
    adapter = store.network.adapter
    return Weights(version, content_hash, probe, adapter.config if adapter else None)


class _Route(NamedTuple):
    """What every rank knows of one receiver."""

    ranks: tuple[int, ...]  # those that serve it. The first of them calls it.
    as_saved: bool
    shares_gpu: bool

    @classmethod
    def of(cls, receiver: Receiver) -> "_Route":
        ranks = receiver.ranks if isinstance(receiver, OnRanks) else (0,)
        shares_gpu = isinstance(_unwrapped(receiver), SharedGpuReceiver)
        return cls(ranks if shares_gpu else ranks[:1], receiver.as_saved, shares_gpu)


def _unwrapped(receiver: Receiver) -> Any:
    return receiver.receiver if isinstance(receiver, OnRanks) else receiver


class _Publication:
    """One rank's share of one publication."""

    def __init__(self, store: WeightStore, ranks: Ranks, routes: list[_Route], receivers: Sequence[Receiver]) -> None:
        self.store = store
        self.network = store.network
        self.ranks = ranks
        self.routes = routes
        self.for_server = any(route.as_saved for route in routes)
        # These are the receivers that this rank serves, by their index in `routes`.
        self.ours = {n: _unwrapped(receivers[n]) for n, route in enumerate(routes) if ranks.rank in route.ranks}
        self.serves_server = any(routes[index].as_saved for index in self.ours)
        # A sampler in the learner's own process only copies tensors, so then there is nothing to wait for.
        self.lanes = _Lanes(self.network.device, in_background=self.for_server or ranks.size > 1)
        self.shared_copies: list[Part] = []  # those that servers may be reading now

    def run(self) -> str:
        """Send all weights, and return the hash of the trainable ones."""
        digest = Digest()
        try:
            if self.for_server and not self.network.adapter:
                self._send_checkpoint(digest)
            else:
                self._send_layers(list(self.store.shapes), digest, self._as_saved)
        finally:
            self.lanes.wait()  # the weights may change as soon as this returns
        # This also waits for the other ranks, whose servers may be reading our last copies.
        for other in self.ranks.all_gather(digest):
            digest.merge(other)
        if self.shared_copies:
            self.shared_copies = []
            if self.network.device.type == "cuda":
                torch.cuda.ipc_collect()
        if self.lanes.error:
            raise self.lanes.error
        return digest.hex()

    def _send_checkpoint(self, digest: Digest) -> None:
        """Send all that the model's files have, since vLLM refuses an update that lacks any weight that it loaded."""
        network = self.network
        files = self.lanes.attempt(partial(BaseFiles, network)) if self.serves_server else None
        names = [*self.store.shapes, *network.saved_buffers(), *sorted(network.frozen)]
        self._send_layers(names, digest, files.as_saved if files else self._as_saved)
        # Only the ranks that serve a server know these names, but all must take part in sharing each layer.
        by_rank = self.ranks.all_gather(files.unsent() if files and not self.lanes.error else [])
        unsent = sorted({name for names in by_rank for name in names})
        for layer in by_layer(unsent):
            saved = self.lanes.attempt(partial(files.read, layer)) if files else None
            self._deliver({}, saved or {})

    def _as_saved(self, layer: Part) -> Part:
        return saving.as_saved(self.network, layer)

    def _send_layers(self, names: list[str], digest: Digest, as_saved: Callable[[Part], Part]) -> None:
        buffers = self.network.saved_buffers()
        is_whole = self.ranks.size == 1
        if is_whole:  # nothing has to be gathered, and one call keeps all the hashing threads busy
            weights = {name: self.store.parameters[name] for name in self.store.shapes}
            self.lanes.start(HASHING, partial(digest.add, weights))
        for number, group in enumerate(by_layer(names)):
            layer = {name: buffers[name] if name in buffers else self.store.full(name, False) for name in group}
            trainable = {name: tensor for name, tensor in layer.items() if name in self.store.shapes}
            if not is_whole and number % self.ranks.size == self.ranks.rank:
                self.lanes.start(HASHING, partial(digest.add, trainable))
            saved = self.lanes.attempt(partial(as_saved, layer)) if self.serves_server else None
            self._deliver(trainable, saved or {})
            del layer, trainable, saved  # or they would be held while the next layer is gathered

    def _deliver(self, trainable: Part, saved: Part) -> None:
        for index, receiver in self.ours.items():
            route = self.routes[index]
            if not route.shares_gpu:
                self.lanes.start(index, partial(_send_in_parts, receiver, saved if route.as_saved else trainable))
        if any(route.shares_gpu for route in self.routes):
            self._share(saved)

    def _share(self, saved: Part) -> None:
        """Let each server on the learner's GPUs read a layer. Only handles travel between the ranks."""
        sharing = {index: receiver for index, receiver in self.ours.items() if self.routes[index].shares_gpu}
        copies, handles = [], {}
        for index, receiver in sharing.items():
            shared = self.lanes.attempt(partial(receiver.share, saved))
            if shared:
                copies.append(shared[0])
                handles[index] = shared[1]
            self.lanes.wait(index)
        by_rank = self.ranks.all_gather(handles)
        # Every rank has waited for its servers, so they have read the previous copies, which can now be freed.
        self.shared_copies = copies
        for index, receiver in sharing.items():
            ranks = self.routes[index].ranks
            if self.ranks.rank == ranks[0] and all(index in by_rank[rank] for rank in ranks):
                self.lanes.start(index, partial(receiver.load, [by_rank[rank][index] for rank in ranks]))


def _send_in_parts(receiver: Receiver, tensors: Part) -> None:
    for part in saving.split_by_size(tensors.items(), PART_BYTES):
        receiver(part)


class _Lanes:
    """Runs jobs in the background, one at a time in each lane.

    The first error is kept, and all later jobs are skipped. It is not raised, because a rank that has failed must go on
    gathering, or the others would wait for it for ever.
    """

    def __init__(self, device: torch.device, in_background: bool) -> None:
        self.error: Exception | None = None
        self._in_background = in_background
        self._gpu = torch.cuda.current_device() if device.type == "cuda" else None
        self._running: dict[int, Future[None]] = {}

    def attempt(self, job: Callable[[], T]) -> T | None:
        """Run a job in this thread. Return None if it fails, or if an earlier one has."""
        if self.error:
            return None
        try:
            with nullcontext() if self._gpu is None else torch.cuda.device(self._gpu):
                return job()
        except Exception as error:
            self.error = self.error or error
            return None

    def start(self, lane: int, job: Callable[[], object]) -> None:
        """Wait until the lane is free, and start the job in it."""
        if not self._in_background:
            self.attempt(job)
            return
        self.wait(lane)
        jobs = [job]  # the thread takes it out, so that its tensors are freed before the lane is

        def run() -> None:
            self.attempt(jobs.pop())

        self._running[lane] = in_thread(run)

    def wait(self, lane: int | None = None) -> None:
        """Wait until a lane is free, or with None until all are."""
        wait([future for key, future in self._running.items() if lane in (None, key)])
