"""A model's weights spread over ranks by FSDP2. Each rank's fp32 shards are its masters.

A layer is first split over the tensor ranks, and each slice is sharded over the ranks that compute with it. The rest
(embeddings, the last norm, the head) is sharded over all.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from atoll.core.errors import UserError
from atoll.learn import checkpoint
from atoll.learn.held import Held
from atoll.learn.ranks import Ranks
from atoll.learn.split import split
from atoll.model.network import Network
from atoll.model.weights import Part


class Sharded(Held):
    def __init__(self, network: Network, names: Sequence[str], trains: bool, offload: bool, ranks: Ranks) -> None:
        self.ranks, self._awake = ranks, True
        super().__init__(network, names, trains, offload)

    def _load(self, trained: Sequence[str], offload: bool) -> dict[str, Tensor]:
        network, ranks, model, exact = self.network, self.ranks, self.network.model, set(trained)
        if not network.layers():
            raise UserError(f"model {network.folder}: its layers cannot be found, so it cannot be sharded")
        self._sizes = {name: weight.shape for name, weight in network.parameters().items()}
        self._split = split(network, ranks) if ranks.tensor > 1 else {}
        inside = {id(weight) for layer in network.layers() for weight in layer.parameters()}
        self._in_layers = {name for name, weight in network.parameters().items() if id(weight) in inside}
        for name, weight in network.parameters().items():
            weight.data = weight.data.to(torch.float32 if name in exact else network.dtype(name))
            weight.requires_grad_(name in exact)

        units = [(layer, "shard", network.hardware.dtype) for layer in network.layers()]
        units += [(model.value_head, "all", torch.float32)] if hasattr(model, "value_head") else []
        model.forward = lambda work: work()
        for module, over, dtype in [*units, (model, "all", network.hardware.dtype)]:
            unit: Any = fully_shard(
                module,
                mesh=ranks.mesh(over),
                reshard_after_forward=True,
                mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
                offload_policy=CPUOffloadPolicy(pin_memory=ranks.device == "cuda") if offload else OffloadPolicy(),
            )
            # The loss is already divided by the step's tokens.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_reduce_scatter_unused_params(True)
        buffers = [(module, dict(module._buffers)) for module in model.modules()]
        model.to_empty(device="cpu" if offload else network.device)
        for module, kept in buffers:
            module._buffers.update(kept)

        self.parameters = network.parameters()
        self._own = {name: _local(weight) for name, weight in self.parameters.items()}
        for part in network.initial():
            self.write(part)
        return {name: self._own[name] for name in trained}

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        for master in self.masters.values():
            master.grad = None  # the last step's: FSDP makes room for its own
        return self.network.model(work)

    def finish_gradients(self) -> Tensor:
        for name, master in self.masters.items():
            master.grad, self.parameters[name].grad = _local(self.parameters[name].grad), None
        copied = {name for name in self._in_layers - self._split.keys() if self.ranks.tensor > 1}
        norms = []
        for name, master in self.masters.items():
            assert master.grad is not None
            if name in copied:
                distributed.all_reduce(master.grad, group=self.ranks.mesh("tensor").get_group())
            norms.append(master.grad.norm().square() / (self.ranks.tensor if name in copied else 1))
        squares = torch.stack(norms).sum()
        distributed.all_reduce(squares)
        return squares.sqrt()

    def refresh(self) -> None:
        """FSDP gathers and casts the masters for each pass."""

    def own(self, name: str) -> Tensor:
        return self._own[name]

    def whole(self, name: str, exact: bool) -> Tensor:
        device = self.ranks.device if self._awake else "cpu"
        own = self._own[name].to(device, None if exact else self.network.dtype(name))
        return self._placed(name, own).full_tensor()

    def write(self, part: Part) -> None:
        for name, tensor in part.items():
            over = "shard" if name in self._in_layers else "all"
            if name in self._split:
                tensor = tensor.chunk(self.ranks.tensor, self._split[name])[self.ranks.rank % self.ranks.tensor]
            mesh = self.ranks.mesh(over)
            rows = -(-len(tensor) // mesh.size())
            self._own[name].copy_(tensor[mesh.get_local_rank() * rows :][:rows])

    def save(self, folder: Path, moments: Mapping[str, Tensor]) -> None:
        checkpoint.write(folder, self._on_host({name: self._own[name] for name in self.shapes} | dict(moments)))

    def restore(self, folder: Path, moments: Mapping[str, Tensor]) -> None:
        tensors = {name: self._own[name] for name in self.shapes} | dict(moments)
        checkpoint.read(folder, loaded := self._on_host(tensors))
        for key, own in tensors.items():
            own.copy_(_local(loaded[key]))

    def offload(self) -> None:
        """A shared GPU implies `offload_optimizer`, with which the shards are on the host between passes."""
        self._awake = False

    def wake(self) -> None:
        self._awake = True

    def _on_host(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            key: self._placed(key.split("/")[0], own.cpu()) if own.ndim else own.cpu() for key, own in tensors.items()
        }

    def _placed(self, name: str, own: Tensor) -> DTensor:
        """`own` as this rank's part of a tensor shaped like that weight."""
        mesh = self.ranks.mesh("all", device=own.device.type)
        placements: list[Placement] = [Shard(0)]
        if name in self._in_layers and self.ranks.tensor > 1:
            mesh = self.ranks.mesh("tensor", "shard", device=own.device.type)
            placements = [Shard(self._split[name]) if name in self._split else Replicate(), Shard(0)]
        like = torch.empty(self._sizes[name], device="meta")
        return DTensor.from_local(own, mesh, placements, shape=like.shape, stride=like.stride())


def _local(tensor: Any) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
