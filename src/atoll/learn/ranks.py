"""The processes of a sharded learner, and the communication between them.

The ranks form a grid of [pipeline, data, context, tensor]. The first index is the stage, which has some of the layers.
In a stage, the `context × tensor` consecutive ranks with the same data index are one model-parallel group, and compute
one micro-batch together. Different groups take different micro-batches.

For a mixture's experts, a stage's ranks form a second grid, of [expert_shard, expert].
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh

from atoll.core.errors import UserError
from atoll.learn.settings import LearnerSettings
from atoll.model.attention import Attend, Spans

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """The shape of the grid, and this process's place in it. The defaults describe a single process."""

    device: str = "cpu"
    size: int = 1
    rank: int = 0
    tensor_size: int = 1
    context_size: int = 1
    expert_size: int = 1
    pipeline_size: int = 1

    @classmethod
    def of(cls, settings: LearnerSettings, device: str, size: int, rank: int = 0) -> Self:
        sizes = (settings.tensor_parallel, settings.context_parallel)
        return cls(device, size, rank, *sizes, settings.expert_parallel or 1, settings.pipeline_parallel or 1)

    @classmethod
    def find(cls, settings: LearnerSettings, device: str) -> Self:
        """Describe the torch.distributed process group that this process has joined, if any."""
        joined = distributed.is_available() and distributed.is_initialized()
        size = distributed.get_world_size() if joined else 1
        rank = distributed.get_rank() if joined else 0
        if size > 1 and not hasattr(distributed, "all_gather_single"):
            raise UserError(f"several learner ranks need PyTorch 2.13 or later, and this is {torch.__version__}")
        problem = settings.layout_problem(size)
        if problem:
            raise UserError(problem)
        ranks = cls.of(settings, device, size, rank)
        if size > 1:
            # All ranks must make a mesh together, and from here on those of different stages do different things.
            _meshes(ranks, device)
            _meshes(ranks, "cpu")
        return ranks

    @property
    def stage_size(self) -> int:
        """The number of ranks in one stage."""
        return self.size // self.pipeline_size

    @property
    def stage(self) -> int:
        return self.rank // self.stage_size

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.pipeline_size - 1

    @property
    def model_size(self) -> int:
        """The number of ranks in one model-parallel group."""
        return self.tensor_size * self.context_size

    @property
    def data_size(self) -> int:
        """The number of model-parallel groups in one stage."""
        return self.stage_size // self.model_size

    @property
    def data_rank(self) -> int:
        return self.rank % self.stage_size // self.model_size

    @property
    def context_rank(self) -> int:
        return self.rank // self.tensor_size % self.context_size

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_size

    @property
    def expert_rank(self) -> int:
        return self.rank % self.expert_size

    def mesh(self, *names: str, device: str | None = None) -> DeviceMesh:
        """Return the mesh with these dimensions.

        The dimensions are `tensor`, `context`, `expert`, `pipeline`, `model` (a model-parallel group) and `stage` (all
        ranks of this stage). `shard` is the ranks that compute with the same tensor-parallel slices, over which FSDP
        shards those slices, and `expert_shard` is the same for experts. `ends` is the first and last of `pipeline`.
        """
        return _mesh(self, device or self.device, names)

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def all_reduce(self, tensor: Tensor, over: str) -> Tensor:
        """Sum over one dimension of the mesh. Each rank has a share of the loss, so the gradient is summed too."""
        return _AllReduce.apply(tensor, self.mesh(over).get_group())

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Exchange rows with the expert-parallel ranks. The lists say how many go to each, and come from each."""
        return _AllToAll.apply(rows, sent, received, self.mesh("expert").get_group())

    def context_tokens(self, length: int) -> int:
        """Return how many of a pack's tokens each context rank computes. That includes padding, to give equal spans."""
        return length if self.context_size == 1 else 2 * math.ceil(length / (2 * self.context_size))

    def context_spans(self, length: int) -> list[Spans]:
        """Return the tokens of each context rank. Late tokens attend to more, so each gets an early and a late span."""
        count = 2 * self.context_size
        spans = [range(n * length // count, (n + 1) * length // count) for n in range(count)]
        return [[spans[n], spans[-1 - n]] for n in range(self.context_size)]

    def with_gathered_keys(self, attend: Attend, order: Tensor) -> Attend:
        """Wrap `attend`, so that it gets the keys and values of all context ranks.

        `order` gives each token's index in the concatenation of the ranks' tokens.
        """

        def gathered(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
            local = torch.cat([key, value], dim=-1).transpose(0, 1)  # [local tokens, heads, key size + value size]
            both = _AllGather.apply(local, self.mesh("context").get_group()).index_select(0, order).transpose(0, 1)
            key, value = both.split([key.shape[-1], value.shape[-1]], dim=-1)
            return attend(layer, query, key, value, scale, window)

        return gathered


@cache
def _mesh(ranks: Ranks, device: str, names: tuple[str, ...]) -> DeviceMesh:
    parent = next(mesh for mesh in _meshes(ranks, device) if set(names) <= set(mesh.mesh_dim_names or ()))
    return parent[names]


# Making a mesh is a collective operation that creates process groups, so each is made only once.
@cache
def _meshes(ranks: Ranks, device: str) -> list[DeviceMesh]:
    stages = torch.arange(ranks.size).view(ranks.pipeline_size, -1)

    def in_groups_of(*sizes: int) -> Tensor:
        return stages.unflatten(1, (-1, *sizes))

    views: dict[tuple[str, ...], Tensor] = {("pipeline", "stage"): stages}
    if ranks.model_size > 1:
        views["data", "model"] = stages.view(-1, ranks.model_size)
    if ranks.context_size > 1:
        views["data", "context", "tensor"] = stages.view(-1, ranks.context_size, ranks.tensor_size)
    if ranks.tensor_size > 1:
        views["pipeline", "tensor", "shard"] = in_groups_of(ranks.tensor_size).mT
    if ranks.expert_size > 1:
        views["pipeline", "expert", "expert_shard"] = in_groups_of(ranks.expert_size).mT
    if ranks.pipeline_size > 1:
        views["ends", "stage"] = stages[[0, -1]]
    return [DeviceMesh(device, view, mesh_dim_names=names) for names, view in views.items()]


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        gathered = tensor.new_empty(group.size() * len(tensor), *tensor.shape[1:])
        distributed.all_gather_single(gathered, tensor.contiguous(), group=group)
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        local = gradient.new_empty(len(gradient) // ctx.group.size(), *gradient.shape[1:])
        distributed.reduce_scatter_single(local, gradient.contiguous(), group=ctx.group)
        return local, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = (received, sent, group)
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        distributed.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None
