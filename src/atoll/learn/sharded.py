"""Spread a model's weights over ranks with FSDP2. Each rank's fp32 shards are its master weights.

A layer is first split over the tensor-parallel ranks, and each slice is then sharded over the ranks that compute with
it. The weights outside the layers (the embeddings, the last norm and the head) are sharded over all ranks.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from atoll.core.errors import UserError
from atoll.learn import checkpoint
from atoll.learn.ranks import Ranks
from atoll.learn.tensor_parallel import split_layers
from atoll.learn.weight_store import WeightStore
from atoll.model.network import Network
from atoll.model.weights import Part


class ShardedWeightStore(WeightStore):
    def __init__(self, network: Network, names: Sequence[str], trains: bool, offload: bool, ranks: Ranks) -> None:
        self.ranks = ranks
        self._awake = True
        super().__init__(network, names, trains, offload)

    def _load(self, trained: Sequence[str], offload: bool) -> dict[str, Tensor]:
        network = self.network
        if not network.layers():
            raise UserError(f"model {network.folder}: its layers cannot be found, so it cannot be sharded")
        self._full_shapes = {name: weight.shape for name, weight in network.parameters().items()}
        self._split_dimensions = split_layers(network, self.ranks) if self.ranks.tensor_size > 1 else {}
        layer_weights = {id(weight) for layer in network.layers() for weight in layer.parameters()}
        self._in_layers = {name for name, weight in network.parameters().items() if id(weight) in layer_weights}

        trained_names = set(trained)
        for name, weight in network.parameters().items():
            weight.data = weight.data.to(torch.float32 if name in trained_names else network.dtype(name))
            weight.requires_grad_(name in trained_names)
        self._shard_model(offload)
        _allocate_parameters(network.model, "cpu" if offload else network.device)

        self.parameters = network.parameters()
        self._shards = {name: _to_local(weight) for name, weight in self.parameters.items()}
        for part in network.initial_weights():
            self.write(part)
        return {name: self._shards[name] for name in trained}

    def _shard_model(self, offload: bool) -> None:
        model, dtype = self.network.model, self.network.hardware.dtype
        # FSDP gathers the weights outside the layers when the root is called, so `run` calls it with our forward pass.
        model.forward = lambda forward: forward()
        for layer in self.network.layers():
            self._shard_module(layer, "shard", dtype, offload)
        if hasattr(model, "value_head"):
            self._shard_module(model.value_head, "all", torch.float32, offload)
        self._shard_module(model, "all", dtype, offload)

    def _shard_module(self, module: nn.Module, over: str, dtype: torch.dtype, offload: bool) -> None:
        sharded: Any = fully_shard(
            module,
            mesh=self.ranks.mesh(over),
            reshard_after_forward=True,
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
        # Every tensor-parallel rank has a copy of a layer's unsplit weights, and a share of their gradient.
        replicated = self._in_layers - self._split_dimensions.keys() if self.ranks.tensor_size > 1 else set()
        squares = []
        for name, master in self.masters.items():
            assert master.grad is not None
            copies = 1
            if name in replicated:
                distributed.all_reduce(master.grad, group=self.ranks.mesh("tensor").get_group())
                copies = self.ranks.tensor_size
            squares.append(master.grad.norm().square() / copies)
        total = torch.stack(squares).sum()
        distributed.all_reduce(total)
        return total.sqrt()

    def refresh(self) -> None:
        """Do nothing, since FSDP gathers and casts the masters for each pass."""

    def local(self, name: str) -> Tensor:
        return self._shards[name]

    def full(self, name: str, master: bool) -> Tensor:
        device = self.ranks.device if self._awake else "cpu"
        shard = self._shards[name].to(device, None if master else self.network.dtype(name))
        return self._as_dtensor(name, shard).full_tensor()

    def write(self, part: Part) -> None:
        for name, tensor in part.items():
            if name in self._split_dimensions:
                tensor = tensor.chunk(self.ranks.tensor_size, self._split_dimensions[name])[self.ranks.tensor_rank]
            mesh = self.ranks.mesh("shard" if name in self._in_layers else "all")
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

    def _on_host(self, shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the shards of a checkpoint as DTensors on the CPU. Adam's step counts stay plain scalars."""
        tensors: dict[str, Tensor] = {}
        for key, shard in shards.items():
            weight_name = key.split("/")[0]
            tensors[key] = self._as_dtensor(weight_name, shard.cpu()) if shard.ndim else shard.cpu()
        return tensors

    def _as_dtensor(self, name: str, shard: Tensor) -> DTensor:
        """Wrap `shard` as this rank's part of a tensor that is shaped and sharded like the weight `name`."""
        mesh = self.ranks.mesh("all", device=shard.device.type)
        placements: list[Placement] = [Shard(0)]
        if name in self._in_layers and self.ranks.tensor_size > 1:
            mesh = self.ranks.mesh("tensor", "shard", device=shard.device.type)
            split = Shard(self._split_dimensions[name]) if name in self._split_dimensions else Replicate()
            placements = [split, Shard(0)]
        full = torch.empty(self._full_shapes[name], device="meta")
        return DTensor.from_local(shard, mesh, placements, shape=full.shape, stride=full.stride())


def _allocate_parameters(model: nn.Module, device: torch.device | str) -> None:
    """Give the parameters memory. `to_empty` alone would also discard the values of the buffers."""
    buffers = {module: dict(module._buffers) for module in model.modules()}
    model.to_empty(device=device)
    for module, values in buffers.items():
        module._buffers.update(values)


def _to_local(tensor: Any) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
