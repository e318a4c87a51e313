"""AdamW on fp32 master weights, whatever the model computes in and wherever they are held."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from atoll.learn.held import Held

MOMENTS = ("exp_avg", "exp_avg_sq", "step")
# The share of the learning rate, given the updates so far.
Schedule = Callable[[int], float]


class Optimizer:
    """`rates` gives the learning rate of each master."""

    def __init__(self, held: Held, rates: Mapping[str, float], clip: float, schedule: Schedule | None = None) -> None:
        self.held, self.masters, self.clip, self.schedule = held, held.masters, clip, schedule
        groups = [
            {"params": [self.masters[name] for name in rates if rates[name] == rate], "lr": rate, "full_lr": rate}
            for rate in sorted(set(rates.values()))
        ]
        self.adam = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)

    @torch.no_grad()
    def step(self) -> float:
        """Apply the clipped gradient, unless it is not finite. Returns its norm before clipping."""
        norm = self.held.finish_gradients()
        if norm.isfinite():
            if norm > self.clip:
                torch.nn.utils.clip_grads_with_norm_(self.masters.values(), self.clip, norm)
            self._set_rates()
            self.adam.step()
            self.held.refresh()
        return float(norm)

    def _set_rates(self) -> None:
        if not self.schedule:
            return
        # Adam's own count is in every checkpoint, so the schedule has no state.
        updates = max((int(state["step"]) for state in self.adam.state.values()), default=0)
        for group in self.adam.param_groups:
            group["lr"] = group["full_lr"] * self.schedule(updates)

    def moments(self) -> dict[str, Tensor]:
        states = {name: self.adam.state.get(master) for name, master in self.masters.items()}
        return {f"{name}/{moment}": state[moment] for name, state in states.items() if state for moment in MOMENTS}

    def make_room(self, stored: Collection[str]) -> dict[str, Tensor]:
        """Start the state afresh, with blank moments for a checkpoint that holds `stored` to fill."""
        self.adam.state.clear()
        for name, master in self.masters.items():
            if f"{name}/step" in stored:
                self.adam.state[master] = {m: master.new_zeros(() if m == "step" else master.shape) for m in MOMENTS}
        return self.moments()
