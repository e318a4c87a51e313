"""Policy losses. Each gives a loss for every token; the learner sums them and divides by the step's token count."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

# The cap on the weight that corrects for the sampler.
MAX_CORRECTION = 2.0


@dataclass(frozen=True)
class Rows:
    """Whole sequences, as [rows, trained tokens]. Shorter rows are padded with zeros, and what a loss gives there is
    ignored. Log-probabilities are taken after temperature."""

    logprobs: Tensor  # the learner's, with gradient
    old_logprobs: Tensor  # the learner's, before this step's update
    sampler_logprobs: Tensor
    advantages: Tensor
    mask: Tensor  # False on padding


class Loss(Protocol):
    def __call__(self, rows: Rows, /) -> Tensor:
        """[rows, trained tokens]"""


def clipped(rows: Rows, bounds: tuple[float, float]) -> Tensor:
    """PPO's surrogate (Schulman et al. 2017), with a capped importance weight for the sampler.

    `−w · min(ratio · A, clip(ratio) · A)`, with `ratio = exp(lp − lp_old)` and `w = min(exp(lp_old − lp_roll), 2)`.
    """
    ratio = (rows.logprobs - rows.old_logprobs).exp()
    correction = (rows.old_logprobs - rows.sampler_logprobs).exp().clamp(max=MAX_CORRECTION)
    return -correction * torch.minimum(ratio * rows.advantages, ratio.clamp(*bounds) * rows.advantages)


def dis(rows: Rows, bounds: tuple[float, float]) -> Tensor:
    """SAO's direct double-sided importance sampling: `−sg(r) · A · lp` where `r = exp(lp − lp_roll)` is strictly
    inside the bounds, and 0 elsewhere."""
    ratio = (rows.logprobs.detach() - rows.sampler_logprobs).exp()
    weight = torch.where((ratio > bounds[0]) & (ratio < bounds[1]), ratio, 0.0)
    return -weight * rows.advantages * rows.logprobs
