"""The processes of a sharded learner, and the communication between them.

The ranks form a grid of [data, context, tensor]. The `context × tensor` consecutive ranks with the same data index are
one model-parallel group, and compute one micro-batch together. Different groups take different micro-batches.
"""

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

    @classmethod
    def find(cls, settings: LearnerSettings, device: str) -> Self:
        """Describe the torch.distributed process group that this process has joined, if any."""
        joined = distributed.is_available() and distributed.is_initialized()
        size = distributed.get_world_size() if joined else 1
        rank = distributed.get_rank() if joined else 0
        if size > 1 and not hasattr(distributed, "all_gather_single"):
            raise UserError(f"several learner ranks need PyTorch 2.13 or later, and this is {torch.__version__}")
        ranks = cls(device, size, rank, settings.tensor_parallel, settings.context_parallel)
        if size % ranks.model_size:
            product = f"learner.tensor_parallel × learner.context_parallel is {ranks.model_size}"
            raise UserError(f"{product}, which does not divide the number of learner ranks ({size})")
        return ranks

    @property
    def model_size(self) -> int:
        """The number of ranks in one model-parallel group."""
        return self.tensor_size * self.context_size

    @property
    def data_size(self) -> int:
        """The number of model-parallel groups."""
        return self.size // self.model_size

    @property
    def data_rank(self) -> int:
        return self.rank // self.model_size

    @property
    def context_rank(self) -> int:
        return self.rank // self.tensor_size % self.context_size

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_size

    def mesh(self, *names: str, device: str | None = None) -> DeviceMesh:
        """Return the mesh with these dimensions.

        The dimensions are `tensor`, `context`, `model` (a model-parallel group), `all`, and `shard`. The last is the
        ranks that compute with the same tensor-parallel slices, over which FSDP shards those slices.
        """
        return _mesh(device or self.device, self.size, self.tensor_size, self.context_size, names)

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def all_reduce(self, tensor: Tensor, over: str) -> Tensor:
        """Sum over one dimension of the mesh. Each rank has a share of the loss, so the gradient is summed too."""
        return _AllReduce.apply(tensor, self.mesh(over).get_group())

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


# Making a mesh is a collective operation that creates process groups, so each is made only once.
@cache
def _mesh(device: str, size: int, tensor_size: int, context_size: int, names: tuple[str, ...]) -> DeviceMesh:
    grid = torch.arange(size).view(-1, context_size, tensor_size)
    views = {
        ("all",): grid.flatten(),
        ("data", "model"): grid.flatten(1),
        ("data", "context", "tensor"): grid,
        ("tensor", "shard"): grid.flatten(0, 1).T,
    }
    if names in views:
        return DeviceMesh(device, views[names], mesh_dim_names=names)
    parent = next(view for view in reversed(views) if names[0] in view)
    return _mesh(device, size, tensor_size, context_size, parent)[names]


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
