"""AdamW on fp32 master weights, whatever precision the model computes in, and whether or not it is sharded."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from atoll.learn.settings import Adam
from atoll.learn.weight_store import WeightStore

ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")
# A schedule takes the number of updates so far, and returns the factor for the learning rate.
Schedule = Callable[[int], float]


class Optimizer:
    """`rates` gives the learning rate of each master weight, and `clip` is the largest norm of the gradient."""

    def __init__(
        self, weights: WeightStore, rates: Mapping[str, float], clip: float, schedule: Schedule | None = None
    ) -> None:
        self.weights = weights
        self.masters = weights.masters
        self.clip = clip
        self.schedule = schedule
        groups = []
        for rate in sorted(set(rates.values())):
            masters = [master for name, master in self.masters.items() if rates[name] == rate]
            groups.append({"params": masters, "lr": rate, "full_lr": rate})
        self.adam = torch.optim.AdamW(groups, fused=True, **Adam()._asdict())

    def configure(self, adam: Adam) -> None:
        """Replace AdamW's default settings. They are not in a checkpoint, so loading one leaves them as they are."""
        for group in self.adam.param_groups:
            group.update(adam._asdict())

    @torch.no_grad()
    def step(self, scale: float = 1.0) -> float:
        """Apply the gradient times `scale`, clipped, unless it is not finite. Return its norm before clipping."""
        norm = self.weights.finish_gradients()
        if scale != 1:
            norm = norm * scale
            gradients = [master.grad for master in self.masters.values() if master.grad is not None]
            if gradients:  # a pipeline's stage may have nothing to train
                torch._foreach_mul_(gradients, scale)
        if norm.isfinite():
            if norm > self.clip:
                torch.nn.utils.clip_grads_with_norm_(self.masters.values(), self.clip, norm)
            self._set_rates()
            self.adam.step()
            self.weights.refresh()
        return float(norm)

    def _set_rates(self) -> None:
        if not self.schedule:
            return
        # Adam's own count of updates is in every checkpoint, so the schedule needs no state.
        counts = [state["step"] for state in self.adam.state.values()]
        updates = int(torch.stack(counts).max()) if counts else 0  # this waits for a GPU only once
        for group in self.adam.param_groups:
            group["lr"] = group["full_lr"] * self.schedule(updates)

    def state(self) -> dict[str, Tensor]:
        """Return Adam's tensors, under the names that they have in a checkpoint."""
        states = {name: self.adam.state.get(master) for name, master in self.masters.items()}
        return {f"{name}/{key}": state[key] for name, state in states.items() if state for key in ADAM_STATE}

    def reset_state(self, stored: Collection[str]) -> dict[str, Tensor]:
        """Replace Adam's state with zeros, and return them to be filled from a checkpoint with the keys `stored`."""
        self.adam.state.clear()
        for name, master in self.masters.items():
            if f"{name}/step" in stored:
                self.adam.state[master] = {
                    key: master.new_zeros(() if key == "step" else master.shape) for key in ADAM_STATE
                }
        return self.state()
