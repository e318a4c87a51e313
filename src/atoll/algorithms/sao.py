"""SAO: one rollout for each task, trained asynchronously against a critic.

Advantages are PPO's, with a length-adaptive λ. The loss is direct double-sided importance sampling against the sampler:

    loss = −stop_gradient(r) · A · lp,  with r = exp(lp − lp_roll)

A token gets no gradient unless `r` is strictly inside the bounds.
"""

from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal

from atoll.algorithms.ppo import CriticMethod

if TYPE_CHECKING:
    from torch import Tensor

    from atoll.learn.losses import Loss, Rows


def dis(rows: "Rows", bounds: tuple[float, float]) -> "Tensor":
    """Return the loss of direct double-sided importance sampling (DIS)."""
    ratio = (rows.logprobs.detach() - rows.sampler_logprobs).exp()
    inside = (ratio > bounds[0]) & (ratio < bounds[1])
    return -ratio.where(inside, 0.0) * rows.advantages * rows.logprobs


class Sao(CriticMethod):
    default_bounds: ClassVar = (0.2, 4.0)
    max_masked: ClassVar = 0.1  # it should mask only tokens that are far off
    ratio_is_to_sampler: ClassVar = True

    name: Literal["sao"] = "sao"
    """The preset."""
    bounds: tuple[float, float] | None = None
    """A token whose learner-to-sampler ratio is outside these gets no gradient. By default, 0.2 and 4."""

    def preset_loss(self) -> "Loss":
        return partial(dis, bounds=self.ratio_bounds)
