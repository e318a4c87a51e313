"""Keep a model's weights and gradients in one process. `sharded.py` has a subclass that spreads them over ranks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from atoll.learn import checkpoint
from atoll.model.network import Network
from atoll.model.weights import Part

CPU_CHUNK = 2**18  # on a CPU, gradients are added and measured in chunks of this many values


class WeightStore:
    """Loads `network`, and owns its weights. `names` are those of the trainable weights.

    The model computes with `parameters`, which may be in bf16. If it `trains`, each trainable weight also has an fp32
    copy in `masters`, which the optimizer updates. Each gradient is moved to the master's `grad` as soon as it is
    ready, so that the micro-batches add up in fp32. With `offload`, the masters are in the host's memory.
    """

    def __init__(self, network: Network, names: Sequence[str], trains: bool, offload: bool) -> None:
        self.network = network
        self.shapes = {name: tuple(network.model.get_parameter(name).shape) for name in names}
        self.masters = self._load(names if trains else (), offload)

    def _load(self, trained: Sequence[str], offload: bool) -> dict[str, Tensor]:
        masters = self.network.load(dict.fromkeys(trained), torch.device("cpu") if offload else None)
        self.parameters = self.network.parameters()
        self._has_gradient: set[str] = set()  # the masters whose `grad` is from the current update
        for name in trained:
            hook = partial(_move_gradient_to_master, name, masters[name], self._has_gradient)
            self.parameters[name].register_post_accumulate_grad_hook(hook)
        return masters

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """Call `forward`. Every use of the weights must go through here, so that a sharded store can gather them."""
        return forward()

    def finish_gradients(self) -> Tensor:
        """Leave only the current update's gradients on the masters, and return their total norm."""
        for name in self.masters.keys() - self._has_gradient:
            self.masters[name].grad = None
        self._has_gradient.clear()
        gradients = [master.grad for master in self.masters.values() if master.grad is not None]
        if not gradients or not gradients[0].is_cpu:
            return torch.nn.utils.get_total_norm(gradients)
        # On a CPU, torch's norm uses one thread, while its dot product uses all of them.
        squares = [chunk.dot(chunk) for gradient in gradients for chunk in gradient.view(-1).split(CPU_CHUNK)]
        return torch.stack(squares).sum().sqrt()

    def refresh(self) -> None:
        """Copy the masters' new values into the parameters."""
        for name, master in self.masters.items():
            if self.parameters[name].data_ptr() != master.data_ptr():
                self.parameters[name].data.copy_(master)

    def local(self, name: str) -> Tensor:
        """Return this process's part of a weight: the master if there is one, or else the parameter."""
        return self.masters[name] if name in self.masters else self.parameters[name].data

    def full(self, name: str, master: bool) -> Tensor:
        """Return an unsharded weight, which may be the stored tensor itself and not a copy.

        With `master` it has the highest precision that is kept, and otherwise that in which the model computes.
        """
        return self.local(name) if master else self.parameters[name].data

    def write(self, part: Part) -> None:
        """Replace weights with these unsharded values."""
        for name, tensor in part.items():
            self.local(name).copy_(tensor)
            if self.parameters[name].data_ptr() != self.local(name).data_ptr():
                self.parameters[name].data.copy_(tensor)

    def save(self, folder: Path, optimizer_state: Mapping[str, Tensor]) -> None:
        folder.mkdir(exist_ok=True)
        save_file(self._local_trainable(), folder / "weights.safetensors")
        save_file(dict(optimizer_state), folder / "optimizer.safetensors")

    def restore(self, folder: Path, optimizer_state: Mapping[str, Tensor]) -> None:
        """Read a checkpoint into the weights, and into the tensors of `optimizer_state`."""
        checkpoint.read(folder, self._local_trainable() | dict(optimizer_state))
        self.refresh()

    def offload(self) -> None:
        self.network.model.to("cpu")

    def wake(self) -> None:
        self.network.model.to(self.network.device)

    def _local_trainable(self) -> dict[str, Tensor]:
        return {name: self.local(name) for name in self.shapes}


# This is not a method, because Python cannot see a reference cycle through a hook, and would never free the model.
def _move_gradient_to_master(name: str, master: Tensor, has_gradient: set[str], parameter: Tensor) -> None:
    gradient = parameter.grad
    assert gradient is not None
    parameter.grad = None
    if master.grad is None:
        master.grad = torch.empty_like(master)
    is_first = name not in has_gradient  # if so, `master.grad` holds old values
    if gradient.is_sparse:
        if is_first:
            master.grad.zero_()
        master.grad.add_(gradient.float())
    elif is_first and gradient.type() == master.type() and gradient.is_contiguous():
        master.grad = gradient
    elif is_first:
        master.grad.copy_(gradient)
    else:
        # On a CPU, torch first makes an fp32 copy of what it adds. Chunks keep that copy small.
        size = CPU_CHUNK if master.is_cpu else master.numel()
        for total, chunk in zip(master.grad.view(-1).split(size), gradient.flatten().split(size), strict=True):
            total.add_(chunk.to(master.device))
    has_gradient.add(name)
