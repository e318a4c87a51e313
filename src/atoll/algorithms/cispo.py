"""CISPO (MiniMax 2025): GRPO's advantage, with a clipped importance weight in place of a clipped objective.

    loss = −w · stop_gradient(clip(ratio)) · A · lp

A token whose ratio is clipped therefore keeps a gradient.
"""

from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal

from atoll.algorithms.grpo import GrpoVariant
from atoll.algorithms.surrogate import sampler_correction

if TYPE_CHECKING:
    from torch import Tensor

    from atoll.learn.losses import Loss, Rows


def cispo(rows: "Rows", bounds: tuple[float, float]) -> "Tensor":
    ratio = (rows.logprobs.detach() - rows.old_logprobs).exp()
    return -sampler_correction(rows) * ratio.clamp(*bounds) * rows.advantages * rows.logprobs


class Cispo(GrpoVariant):
    default_bounds: ClassVar = (0.0, 5.0)
    masks_tokens: ClassVar = False

    name: Literal["cispo"] = "cispo"
    """The preset."""

    def preset_loss(self) -> "Loss":
        return partial(cispo, bounds=self.ratio_bounds)
