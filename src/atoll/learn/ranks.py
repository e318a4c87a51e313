"""The processes that learn together, and what each computes.

Neighbouring ranks form a team of `tensor × context` that works on one pack. Different teams take different packs.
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
    """By default, one process alone."""

    device: str = "cpu"
    size: int = 1
    rank: int = 0
    tensor: int = 1
    context: int = 1

    @classmethod
    def find(cls, settings: LearnerSettings, device: str) -> Self:
        joined = distributed.is_available() and distributed.is_initialized()
        size, rank = (distributed.get_world_size(), distributed.get_rank()) if joined else (1, 0)
        tensor, context = settings.tensor_parallel, settings.context_parallel
        if size > 1 and not hasattr(distributed, "all_gather_single"):
            raise UserError(f"several learner ranks need PyTorch 2.13 or later, and this is {torch.__version__}")
        if size % (tensor * context):
            product = f"learner.tensor_parallel × learner.context_parallel is {tensor * context}"
            raise UserError(f"{product}, which does not divide the number of learner ranks ({size})")
        return cls(device, size, rank, tensor, context)

    @property
    def team_size(self) -> int:
        return self.tensor * self.context

    def mesh(self, *names: str, device: str | None = None) -> DeviceMesh:
        """`tensor`, `context`, `team`, `all`, or `shard`: the ranks with the same slices of the matrices."""
        return _mesh(device or self.device, self.size, self.tensor, self.context, names)

    def collect(self, value: T) -> list[T]:
        """Every rank's `value`."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def total(self, tensor: Tensor, over: str) -> Tensor:
        """The sum over those ranks. Each rank has a share of the loss, so the gradient is such a sum too."""
        return _Total.apply(tensor, self.mesh(over).get_group())

    def spans(self, length: int) -> list[Spans]:
        """The tokens of each context rank: an early piece and a late one, since late tokens attend to more."""
        count = 2 * self.context
        pieces = [range(n * length // count, (n + 1) * length // count) for n in range(count)]
        return [[pieces[n], pieces[-1 - n]] for n in range(self.context)]

    def with_all_keys(self, attend: Attend, order: Tensor) -> Attend:
        """`order` gives each token's place among those of all context ranks, laid one after another."""

        def gathered(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
            own = torch.cat([key, value], dim=-1).transpose(0, 1)
            both = _Gather.apply(own, self.mesh("context").get_group()).index_select(0, order).transpose(0, 1)
            key, value = both.split([key.shape[-1], value.shape[-1]], dim=-1)
            return attend(layer, query, key, value, scale, window)

        return gathered


@cache
def _mesh(device: str, size: int, tensor: int, context: int, names: tuple[str, ...]) -> DeviceMesh:
    """Views of one grid, [teams, context, tensor]. Making one is a collective, and its groups are made once."""
    grid = torch.arange(size).view(-1, context, tensor)
    views = {
        ("all",): grid.flatten(),
        ("teams", "team"): grid.flatten(1),
        ("teams", "context", "tensor"): grid,
        ("tensor", "shard"): grid.flatten(0, 1).T,
    }
    if names in views:
        return DeviceMesh(device, views[names], mesh_dim_names=names)
    return _mesh(device, size, tensor, context, next(view for view in reversed(views) if names[0] in view))[names]


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, tensor = group, tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(tensor, group=group)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(gradient, ctx.group), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, whole = group, tensor.new_empty(group.size() * len(tensor), *tensor.shape[1:])
        distributed.all_gather_single(whole, tensor.contiguous(), group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        own = gradient.new_empty(len(gradient) // ctx.group.size(), *gradient.shape[1:])
        distributed.reduce_scatter_single(own, gradient.contiguous(), group=ctx.group)
        return own, None
