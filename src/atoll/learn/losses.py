"""Policy losses. Each gives a loss for every token; the learner sums them and divides by the step's token count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from atoll.core.errors import RunError
from atoll.core.records import Sample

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
    reference_logprobs: Tensor | None = None  # the reference model's, with `algorithm.kl`


class Loss(Protocol):
    def __call__(self, rows: Rows, /) -> Tensor:
        """[rows, trained tokens]"""


def total(loss: Loss, logprobs: Tensor, samples: Sequence[Sample]) -> Tensor:
    """The sum of `loss` over the trained tokens of `samples`, whose `logprobs` come one after another."""

    def padded(rows: Sequence[Sequence[float]]) -> Tensor:
        return pad_sequence([torch.tensor(row, dtype=torch.float32) for row in rows], True).to(logprobs.device)

    table = pad_sequence(list(logprobs.split([len(sample.positions) for sample in samples])), True)
    rows = Rows(
        logprobs=table,
        old_logprobs=table.detach(),
        sampler_logprobs=padded([sample.logprobs for sample in samples]),
        advantages=padded([sample.targets for sample in samples]),
        mask=padded([[1.0] * len(sample.positions) for sample in samples]).bool(),
        reference_logprobs=padded([sample.reference or [] for sample in samples]) if samples[0].reference else None,
    )
    losses = loss(rows)
    if (shape := getattr(losses, "shape", None)) != rows.mask.shape:
        raise RunError(f"algorithm.loss must give each token's loss, in the shape {rows.mask.shape}, not {shape}")
    return torch.where(rows.mask, losses, 0.0).sum()


def with_kl(rows: Rows, loss: Loss, weight: float) -> Tensor:
    """Adds Schulman's estimate of the KL to the reference: `exp(d) − d − 1`, with `d = lp_ref − lp`."""
    assert rows.reference_logprobs is not None
    difference = rows.reference_logprobs - rows.logprobs
    return loss(rows) + weight * (difference.expm1() - difference)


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
