"""Record a forward pass as a CUDA graph, so that the host launches its thousand kernels with one call."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from atoll.sample.paged import differs

logger = logging.getLogger(__name__)

Forward = Callable[[], Tensor]
# This is called before a pass, and returns a function that undoes the pass, so that it can be run again.
Snapshot = Callable[[], Callable[[], None]]
# These read a value from the device, or make a tensor from the host's data. A graph can do neither.
HOST_OPERATORS = {"item", "is_nonzero", "lift_fresh"}
HOST_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING = {"index", "index_put", "index_put_"}  # these read a value only if they are given a mask
_capture_lock = threading.Lock()  # PyTorch allows one capture at a time in a process


@dataclass
class Graph:
    replay: Callable[[], None]
    output: Tensor  # each replay overwrites it, and so may a replay of another graph
    is_checked: bool = False


class Recorder:
    """Captures graphs that share their working memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, forward: Forward) -> Graph:
        """Record `forward` as a graph. As a warm-up, this also runs it once for real."""
        graph = torch.cuda.CUDAGraph()
        current = torch.cuda.current_stream()
        # `torch.cuda.graph` would wait for the whole device and empty the allocator's cache, which a learner shares.
        with _capture_lock, torch.cuda.stream(_capture_stream()):
            _capture_stream().wait_stream(current)
            forward()  # cuBLAS allocates a workspace when it first meets a stream
            _capture_stream().synchronize()
            # With a lag, the learner uses the GPU from another thread meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = forward()
            finally:
                graph.capture_end()
        return Graph(graph.replay, output)


@cache
def _capture_stream() -> torch.cuda.Stream:
    """The default stream cannot be captured. One other serves all graphs, since each stream keeps memory of its own."""
    return torch.cuda.Stream()


class Graphs:
    """One graph for each size of batch.

    The first pass of a size runs plainly, and compiles its kernels. The second is captured. The third is replayed, on
    other inputs than were captured, and is compared with the plain pass. If that fails, all later passes are plain.
    """

    def __init__(self) -> None:
        self.is_enabled = True
        self.clear()

    def clear(self) -> None:
        """Drop the graphs. Call this whenever a tensor that they use has moved."""
        self._seen: set[int] = set()
        self._graphs: dict[int, Graph] = {}
        self._recorder: Recorder | None = None

    def run(self, size: int, forward: Forward, snapshot: Snapshot) -> Tensor:
        """Return `forward()`. It must read its inputs from the same tensors each time."""
        if size in self._graphs:
            return self._replay(self._graphs[size], forward, snapshot)
        if self.is_enabled and size in self._seen:
            return self._capture(size, forward, snapshot)
        self._seen.add(size)
        return forward()

    def _capture(self, size: int, forward: Forward, snapshot: Snapshot) -> Tensor:
        undo = snapshot()
        # PyTorch does not recover from a capture that fails, so a pass that would fail is found beforehand.
        with _HostWatch() as watch:
            output = forward()
        if watch.found:
            self._disable(f"the model calls {watch.found}, which needs the host")
        else:
            undo()
            self._recorder = self._recorder or Recorder()
            self._graphs[size] = self._recorder.capture(forward)
        return output

    def _replay(self, graph: Graph, forward: Forward, snapshot: Snapshot) -> Tensor:
        if graph.is_checked:
            graph.replay()
            return graph.output
        undo = snapshot()
        graph.replay()
        undo()
        expected = forward()  # this also writes over whatever the graph put in the cache
        graph.is_checked = True
        if differs(graph.output, expected):
            self._disable("a graph's result is wrong")
        return expected

    def _disable(self, reason: str) -> None:
        logger.warning("the sampler goes on without CUDA graphs, and is slower: %s", reason)
        self.is_enabled = False
        self.clear()


class _HostWatch(TorchDispatchMode):
    """Notes an operator that needs the host, or that copies between the host and the device."""

    found: str | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        devices = {each.device for each in (*args, result) if isinstance(each, Tensor)}
        if name in INDEXING:
            reads_values = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads_values = name in HOST_OPERATORS or not HOST_TAGS.isdisjoint(operator.tags)
        if reads_values or len(devices) > 1:
            self.found = name
        return result
