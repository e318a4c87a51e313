"""GSPO (Zheng et al. 2025): GRPO with one importance ratio for a whole sequence, `exp(mean(lp − lp_old))`."""

from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal

from atoll.algorithms.grpo import GrpoVariant
from atoll.algorithms.surrogate import row_sums, surrogate

if TYPE_CHECKING:
    from torch import Tensor

    from atoll.learn.losses import Loss, Rows


def sequence_clipped(rows: "Rows", bounds: tuple[float, float]) -> "Tensor":
    log_ratio = row_sums(rows, rows.logprobs - rows.old_logprobs) / rows.mask.sum(1)
    return surrogate(rows, log_ratio.exp()[:, None], bounds)


class Gspo(GrpoVariant):
    default_bounds: ClassVar = (1 - 3e-4, 1 + 4e-4)
    max_masked: ClassVar = 0.6  # its narrow bounds are meant to mask much
    mean: ClassVar = "episode"

    name: Literal["gspo"] = "gspo"
    """The preset."""
    divide_by_std: bool = True
    """Divide advantages by their group's standard deviation."""

    def preset_loss(self) -> "Loss":
        return partial(sequence_clipped, bounds=self.ratio_bounds)
