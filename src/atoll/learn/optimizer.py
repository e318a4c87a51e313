"""AdamW on fp32 master weights, whatever the model computes in."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq", "step")
# The share of the learning rate, given the updates so far.
Schedule = Callable[[int], float]


class Optimizer:
    """Gradients leave the model as each is ready, and add up in fp32 over the micro-batches.

    `rates` gives the learning rate of each parameter that trains. The others are frozen.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        masters: Mapping[str, Tensor],
        rates: Mapping[str, float],
        clip: float,
        schedule: Schedule | None = None,
    ) -> None:
        self.parameters, self.masters, self.clip, self.schedule = parameters, masters, clip, schedule
        self.trained = list(rates)
        self._fresh: set[str] = set()  # with a gradient from this step
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in rates)
            if name in rates:
                parameter.register_post_accumulate_grad_hook(partial(self._collect, name))
        groups = [
            {"params": [masters[name] for name in rates if rates[name] == rate], "lr": rate, "full_lr": rate}
            for rate in sorted(set(rates.values()))
        ]
        self.adam = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)

    def _collect(self, name: str, parameter: Tensor) -> None:
        master, gradient = self.masters[name], parameter.grad
        assert gradient is not None
        parameter.grad = None
        if master.grad is None:
            master.grad = torch.empty_like(master)
        if gradient.is_sparse:
            (master.grad if name in self._fresh else master.grad.zero_()).add_(gradient.float())
        else:
            (master.grad.add_ if name in self._fresh else master.grad.copy_)(gradient)
        self._fresh.add(name)

    @torch.no_grad()
    def step(self) -> float:
        """Apply the clipped gradient, unless it is not finite. Returns its norm before clipping."""
        fresh, self._fresh = self._fresh, set()
        for name in set(self.trained) - fresh:
            self.masters[name].grad = None
        masters = [self.masters[name] for name in self.trained if name in fresh]
        norm = torch.nn.utils.get_total_norm([master.grad for master in masters if master.grad is not None])
        if norm.isfinite():
            if norm > self.clip:
                torch.nn.utils.clip_grads_with_norm_(masters, self.clip, norm)
            self._set_rates()
            self.adam.step()
            self._refresh()
        return float(norm)

    def _set_rates(self) -> None:
        if not self.schedule:
            return
        # Adam's own count is in every checkpoint, so the schedule has no state.
        updates = max((int(state["step"]) for state in self.adam.state.values()), default=0)
        for group in self.adam.param_groups:
            group["lr"] = group["full_lr"] * self.schedule(updates)

    def _refresh(self) -> None:
        for name, parameter in self.parameters.items():
            if parameter.data_ptr() != self.masters[name].data_ptr():
                parameter.data.copy_(self.masters[name])

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        save_file({name: self.masters[name] for name in self.trained}, folder / "weights.safetensors")
        state = {key: self.adam.state.get(self.masters[key]) for key in self.trained}
        moments = {f"{key}/{moment}": held[moment] for key, held in state.items() if held for moment in MOMENTS}
        save_file(moments, folder / "optimizer.safetensors")

    def write(self, part: Mapping[str, Tensor]) -> None:
        for key, tensor in part.items():
            self.masters[key].copy_(tensor)
        self._refresh()

    def load(self, folder: Path, weights_only: bool = False) -> None:
        with safe_open(folder / "weights.safetensors", "pt") as weights:
            self.write({key: weights.get_tensor(key) for key in self.trained})
        if weights_only:
            return
        with safe_open(folder / "optimizer.safetensors", "pt") as moments:
            for entry in moments.keys():  # noqa: SIM118 (it is not a dict)
                key, moment = entry.rsplit("/", 1)
                master = self.masters[key]
                self.adam.state[master][moment] = moments.get_tensor(entry).to(master.device, copy=True)
