"""Spread a model's weights over ranks with FSDP2. Each rank's fp32 shards are its master weights.

Each stage of a pipeline has some of the weights. There, a layer is first split over the tensor-parallel ranks and its
experts over the expert-parallel ranks, and each slice is then sharded over the ranks that compute with it. The weights
outside the layers (the embeddings, the last norm and the head) are sharded over all of the stage's ranks.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from atoll.learn import checkpoint
from atoll.learn.division import divide
from atoll.learn.ranks import Ranks
from atoll.learn.weight_store import WeightStore
from atoll.model.network import Network
from atoll.model.weights import Part

# These are the meshes of a weight that is only sharded, of one in a tensor-parallel layer, and of experts.
STAGE = ("stage",)
SLICES = ("tensor", "shard")
EXPERTS = ("expert", "expert_shard")


class _Layout(NamedTuple):
    """Where the parts of one weight are."""

    shape: torch.Size  # of the whole weight
    stages: list[int]  # the pipeline stages that have it
    mesh: tuple[str, ...]  # FSDP shards it over the last dimension. Any before that splits or copies it.
    split: int | None  # the weight's dimension that is split, or None if those ranks have copies


class ShardedWeightStore(WeightStore):
    def __init__(self, network: Network, names: Sequence[str], trains: bool, offload: bool, ranks: Ranks) -> None:
        self.ranks = ranks
        self._awake = True
        super().__init__(network, names, trains, offload)

    def _load(self, trained: Sequence[str], offload: bool) -> dict[str, Tensor]:
        network = self.network
        self._device = torch.device("cpu") if offload else network.device  # where the shards are
        self._layouts = self._split()
        self._own = {name for name, layout in self._layouts.items() if self.ranks.stage in layout.stages}

        trained_names = set(trained)
        for name, weight in network.parameters().items():
            weight.data = weight.data.to(torch.float32 if name in trained_names else network.dtype(name))
            weight.requires_grad_(name in trained_names)
            if name not in self._own:
                # Another stage's weight keeps its name and its type, and has no values.
                torch.utils.swap_tensors(weight, nn.Parameter(weight.new_empty(0, device=self._device), False))
        self._shard_model(offload)
        _allocate_parameters(network.model, self._device)

        self.parameters = network.parameters()
        self._shards = {name: _to_local(weight) for name, weight in self.parameters.items()}
        experts = [name for name, layout in self._layouts.items() if layout.mesh == EXPERTS and layout.split == 0]
        split = {name: self.ranks.mesh("expert", device="cpu") for name in experts}
        for part in network.initial_weights(split, skipped=self._layouts.keys() - self._own):
            self.write(part)
        return {name: self._shards[name] for name in trained if name in self._own}

    def _split(self) -> dict[str, _Layout]:
        """Shrink the unloaded layers to this rank's slices and experts. Return the layout of every weight."""
        network, ranks = self.network, self.ranks
        shapes = {name: weight.shape for name, weight in network.parameters().items()}
        stages, splits = divide(network, ranks)
        layer_mesh = SLICES if ranks.tensor_size > 1 else STAGE
        self._meshes: dict[nn.Module, tuple[str, ...]] = dict.fromkeys(network.layers(), layer_mesh)
        if ranks.expert_size > 1:
            self._meshes |= dict.fromkeys(network.expert_blocks(), EXPERTS)
        by_id = {id(weight): mesh for module, mesh in self._meshes.items() for weight in module.parameters()}
        return {
            name: _Layout(shapes[name], stages[name], by_id.get(id(weight), STAGE), splits.get(name))
            for name, weight in network.parameters().items()
        }

    def _shard_model(self, offload: bool) -> None:
        model, dtype = self.network.model, self.network.hardware.dtype
        absent: set[Any] = {weight for name, weight in self.network.parameters().items() if name not in self._own}
        # FSDP gathers the weights outside the layers when the root is called, so `run` calls it with our forward pass.
        model.forward = lambda forward: forward()
        for module, mesh in reversed(self._meshes.items()):  # experts come before the layers that they are in
            if absent.isdisjoint(module.parameters()):
                self._shard_module(module, mesh[-1], dtype, offload)
        if hasattr(model, "value_head") and self.ranks.is_last_stage:
            self._shard_module(model.value_head, "stage", torch.float32, offload)
        self._shard_module(model, "stage", dtype, offload, absent)

    def _shard_module(
        self, module: nn.Module, over: str, dtype: torch.dtype, offload: bool, ignored: set[Any] | None = None
    ) -> None:
        sharded: Any = fully_shard(
            module,
            mesh=self.ranks.mesh(over),
            reshard_after_forward=True,
            ignored_params=ignored,
            mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pin_memory=self.ranks.device == "cuda") if offload else OffloadPolicy(),
        )
        # The loss is already divided by the tokens of all ranks, so their gradients are summed and not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_reduce_scatter_unused_params(True)

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        for master in self.masters.values():
            master.grad = None  # frees the last update's gradient, since FSDP allocates its own
        return self.network.model(forward)

    def finish_gradients(self) -> Tensor:
        for name, master in self.masters.items():
            master.grad = _to_local(self.parameters[name].grad)
            self.parameters[name].grad = None
        squares = [torch.zeros((), device=self._device)]  # a stage may have nothing to train
        for name, master in self.masters.items():
            assert master.grad is not None
            copies = 1
            for mesh in self._copied_over(name):
                # Each copy of a weight has a share of its gradient.
                distributed.all_reduce(master.grad, group=mesh.get_group())
                copies *= mesh.size()
            squares.append(master.grad.norm().square() / copies)
        total = torch.stack(squares).sum()
        distributed.all_reduce(total)
        return total.sqrt()

    def _copied_over(self, name: str) -> list[DeviceMesh]:
        """Return the groups of ranks that have the same shard of this weight."""
        layout = self._layouts[name]
        dimensions = list(layout.mesh[:-1]) if layout.split is None else []
        if len(layout.stages) > 1:
            dimensions.append("ends")
        return [self.ranks.mesh(dimension) for dimension in dimensions]

    def refresh(self) -> None:
        """Do nothing, since FSDP gathers and casts the masters for each pass."""

    def local(self, name: str) -> Tensor:
        return self._shards[name]

    def full(self, name: str, master: bool) -> Tensor:
        device = self.ranks.device if self._awake else "cpu"
        shard = self._shards[name].to(device, None if master else self.network.dtype(name))
        layout = self._layouts[name]
        whole = self._as_dtensor(name, shard).full_tensor() if name in self._own else shard.new_empty(layout.shape)
        if self.ranks.pipeline_size > 1:
            whole = whole.contiguous()
            distributed.broadcast(whole, src=layout.stages[0] * self.ranks.stage_size)
        return whole

    def write(self, part: Part) -> None:
        for name, tensor in part.items():
            if name not in self._own:
                continue
            layout = self._layouts[name]
            if isinstance(tensor, DTensor):  # only this rank's experts were read
                tensor = tensor.to_local()
            elif layout.split is not None:
                splitters = self.ranks.mesh(layout.mesh[0])
                tensor = tensor.chunk(splitters.size(), layout.split)[splitters.get_local_rank()]
            mesh = self.ranks.mesh(layout.mesh[-1])
            rows = math.ceil(len(tensor) / mesh.size())
            start = mesh.get_local_rank() * rows
            self._shards[name].copy_(tensor[start : start + rows])

    def save(self, folder: Path, optimizer_state: Mapping[str, Tensor]) -> None:
        checkpoint.write(folder, self._on_host(self._local_trainable() | dict(optimizer_state)))

    def restore(self, folder: Path, optimizer_state: Mapping[str, Tensor]) -> None:
        shards = self._local_trainable() | dict(optimizer_state)
        loaded = self._on_host(shards)
        checkpoint.read(folder, loaded)
        for key, shard in shards.items():
            shard.copy_(_to_local(loaded[key]))

    def offload(self) -> None:
        # Nothing has to move. Sharing a GPU implies `offload_optimizer`, so between passes the shards are on the host.
        self._awake = False

    def wake(self) -> None:
        self._awake = True

    def _local_trainable(self) -> dict[str, Tensor]:
        return {name: self._shards[name] for name in self.shapes if name in self._own}

    def _on_host(self, shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the shards of a checkpoint as DTensors on the CPU. Adam's step counts stay plain scalars."""
        tensors: dict[str, Tensor] = {}
        for key, shard in shards.items():
            weight_name = key.split("/")[0]
            tensors[key] = self._as_dtensor(weight_name, shard.cpu()) if shard.ndim else shard.cpu()
        return tensors

    def _as_dtensor(self, name: str, shard: Tensor) -> DTensor:
        """Wrap `shard` as this rank's part of a tensor that is shaped and sharded like the weight `name`."""
        layout = self._layouts[name]
        mesh = self.ranks.mesh(*layout.mesh, device=shard.device.type)
        placements: list[Placement] = [Shard(0)]
        if mesh.ndim > 1:
            placements.insert(0, Replicate() if layout.split is None else Shard(layout.split))
        full = torch.empty(layout.shape, device="meta")
        return DTensor.from_local(shard, mesh, placements, shape=full.shape, stride=full.stride())


def _allocate_parameters(model: nn.Module, device: torch.device | str) -> None:
    """Give the parameters memory. `to_empty` alone would also discard the values of the buffers."""
    buffers = {module: dict(module._buffers) for module in model.modules()}
    model.to_empty(device=device)
    for module, values in buffers.items():
        module._buffers.update(values)


def _to_local(tensor: Any) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
