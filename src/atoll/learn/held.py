"""Where a model's weights are: here all in one process, and in `sharded` spread over ranks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from atoll.learn import checkpoint
from atoll.model.network import Network
from atoll.model.weights import Part

PIECE = 2**18


class Held:
    """Loads the network. `names` are the weights that training changes. With `trains` each has an fp32 master, into
    whose `grad` the gradients move as each is ready, to add up in fp32 over the micro-batches."""

    def __init__(self, network: Network, names: Sequence[str], trains: bool, offload: bool) -> None:
        self.network = network
        self.shapes = {name: tuple(network.model.get_parameter(name).shape) for name in names}
        self.masters = self._load(names if trains else (), offload)

    def _load(self, trained: Sequence[str], offload: bool) -> dict[str, Tensor]:
        masters = self.network.load(dict.fromkeys(trained), torch.device("cpu") if offload else None)
        self.parameters = self.network.parameters()
        self._fresh: set[str] = set()  # with a gradient from this step
        for name in trained:
            self.parameters[name].register_post_accumulate_grad_hook(
                partial(_collect, name, masters[name], self._fresh)
            )
        return masters

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        """All that uses the weights goes through here."""
        return work()

    def finish_gradients(self) -> Tensor:
        """Leave the step's gradients, and no older ones, on the masters. Returns the norm of the whole gradient."""
        for name in self.masters.keys() - self._fresh:
            self.masters[name].grad = None
        self._fresh.clear()
        gradients = [each.grad for each in self.masters.values() if each.grad is not None]
        if not gradients or not gradients[0].is_cpu:
            return torch.nn.utils.get_total_norm(gradients)
        # On a CPU, torch's norm takes one thread, and its dot product takes all.
        return torch.stack([part.dot(part) for each in gradients for part in each.view(-1).split(PIECE)]).sum().sqrt()

    def refresh(self) -> None:
        """Compute with the masters' new values."""
        for name, master in self.masters.items():
            if self.parameters[name].data_ptr() != master.data_ptr():
                self.parameters[name].data.copy_(master)

    def own(self, name: str) -> Tensor:
        """This process's part of a weight, at its most exact."""
        return self.masters[name] if name in self.masters else self.parameters[name].data

    def whole(self, name: str, exact: bool) -> Tensor:
        """At its most exact, or as it computes. It may be no copy."""
        return self.own(name) if exact else self.parameters[name].data

    def write(self, part: Part) -> None:
        for name, tensor in part.items():
            self.own(name).copy_(tensor)
            if self.parameters[name].data_ptr() != self.own(name).data_ptr():
                self.parameters[name].data.copy_(tensor)

    def save(self, folder: Path, moments: Mapping[str, Tensor]) -> None:
        folder.mkdir(exist_ok=True)
        save_file({name: self.own(name) for name in self.shapes}, folder / "weights.safetensors")
        save_file(dict(moments), folder / "optimizer.safetensors")

    def restore(self, folder: Path, moments: Mapping[str, Tensor]) -> None:
        """Fill the weights, and `moments` in place."""
        checkpoint.read(folder, {name: self.own(name) for name in self.shapes} | dict(moments))
        self.refresh()

    def offload(self) -> None:
        self.network.model.to("cpu")

    def wake(self) -> None:
        self.network.model.to(self.network.device)


def _collect(name: str, master: Tensor, fresh: set[str], parameter: Tensor) -> None:
    """Not a method: Python cannot see a cycle through a hook, so the model would never be freed."""
    gradient, parameter.grad = parameter.grad, None
    assert gradient is not None
    if master.grad is None:
        master.grad = torch.empty_like(master)
    if gradient.is_sparse:
        (master.grad if name in fresh else master.grad.zero_()).add_(gradient.float())
    elif name not in fresh and gradient.type() == master.type() and gradient.is_contiguous():
        master.grad = gradient
    elif name not in fresh:
        master.grad.copy_(gradient)
    else:  # in pieces on a CPU, where torch first makes an fp32 copy of what it adds
        size = PIECE if master.is_cpu else master.numel()
        for total, part in zip(master.grad.view(-1).split(size), gradient.flatten().split(size), strict=True):
            total.add_(part.to(master.device))
    fresh.add(name)
