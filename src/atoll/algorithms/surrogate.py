"""The clipped policy-gradient loss that most methods use, and the terms that any method can add to its loss.

Losses in this package call only methods of tensors, so that reading a recipe does not import torch. In formulas, `lp`
is the learner's log-probability of a token, `lp_old` is that before this step, and `lp_roll` is the sampler's.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from atoll.learn.losses import Loss, Rows

# The cap on the importance weight that corrects for the sampler.
MAX_CORRECTION = 2.0


def clipped(rows: "Rows", bounds: tuple[float, float]) -> "Tensor":
    """Return PPO's loss (Schulman et al. 2017), with `ratio = exp(lp − lp_old)` for each token."""
    ratio = (rows.logprobs - rows.old_logprobs).exp()
    return surrogate(rows, ratio, bounds)


def surrogate(rows: "Rows", ratio: "Tensor", bounds: tuple[float, float]) -> "Tensor":
    """Return `−w · min(ratio · A, clip(ratio) · A)`, where `w` is `sampler_correction`."""
    unclipped = ratio * rows.advantages
    return -sampler_correction(rows) * unclipped.minimum(ratio.clamp(*bounds) * rows.advantages)


def sampler_correction(rows: "Rows") -> "Tensor":
    """Return `w = min(exp(lp_old − lp_roll), 2)`, the truncated importance weight of the sampler's tokens."""
    return (rows.old_logprobs - rows.sampler_logprobs).exp().clamp(max=MAX_CORRECTION)


def row_sums(rows: "Rows", values: "Tensor") -> "Tensor":
    """Sum `values` over the tokens of each row, without its padding."""
    return values.where(rows.mask, 0.0).sum(1)


def with_kl(rows: "Rows", loss: "Loss", weight: float) -> "Tensor":
    """Add Schulman's estimate of the KL to the reference: `exp(d) − d − 1`, with `d = lp_ref − lp`."""
    assert rows.reference_logprobs is not None
    difference = rows.reference_logprobs - rows.logprobs
    return loss(rows) + weight * (difference.expm1() - difference)


def with_entropy(rows: "Rows", loss: "Loss", weight: float) -> "Tensor":
    """Subtract a bonus for the policy's entropy."""
    assert rows.entropy is not None
    return loss(rows) - weight * rows.entropy
