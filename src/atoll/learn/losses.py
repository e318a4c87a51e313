"""Losses. Each gives a loss for every token; the learner sums them and divides by the step's token count."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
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
    reference_logprobs: Tensor | None = None  # the reference model's, with `algorithm.kl` and in DPO
    entropy: Tensor | None = None  # of the learner's whole distribution, with gradient; with `algorithm.entropy`
    pairs: Tensor | None = None  # [rows]: in DPO, the same number on all rows of a pair
    teacher_logprobs: Tensor | None = None  # in on-policy distillation
    # In offline distillation, as [rows, trained tokens, k]: of the teacher's likeliest tokens.
    top_logprobs: Tensor | None = None
    teacher_top_logprobs: Tensor | None = None


class Loss(Protocol):
    def __call__(self, rows: Rows, /) -> Tensor:
        """[rows, trained tokens]"""


def total(
    loss: Loss, logprobs: Tensor, samples: Sequence[Sample], entropy: Tensor | None = None, top: Tensor | None = None
) -> Tensor:
    """The weighted sum of `loss` over the trained tokens of `samples`, whose outputs come one after another."""
    first, device = samples[0], logprobs.device

    def table(outputs: Tensor) -> Tensor:
        return pad_sequence(list(outputs.split([len(sample.positions) for sample in samples])), True)

    def padded(rows: Sequence[list | None]) -> Tensor:
        """A row that is not given is the learner's own."""
        own = zip(rows, logprobs.detach().split([len(sample.positions) for sample in samples]), strict=True)
        return pad_sequence([each.new_tensor(row) if row else each for row, each in own], True)

    mask = table(torch.ones_like(logprobs)).bool()
    rows = Rows(
        logprobs=table(logprobs),
        old_logprobs=padded([sample.old for sample in samples]),
        sampler_logprobs=padded([sample.logprobs or sample.old for sample in samples]),
        advantages=padded([sample.targets for sample in samples]),
        mask=mask,
        reference_logprobs=padded([sample.reference for sample in samples]) if first.reference else None,
        entropy=None if entropy is None else table(entropy),
        pairs=None if first.pair is None else torch.tensor([sample.pair for sample in samples], device=device),
        teacher_logprobs=padded([sample.teacher for sample in samples]) if first.teacher else None,
        top_logprobs=None if top is None else table(top),
        teacher_top_logprobs=padded([each.top.logprobs for each in samples if each.top]) if first.top else None,
    )
    losses = loss(rows)
    if (shape := getattr(losses, "shape", None)) != mask.shape:
        raise RunError(f"algorithm.loss must give each token's loss, in the shape {mask.shape}, not {shape}")
    return (torch.where(mask, losses, 0.0).sum(1) * logprobs.new_tensor([each.weight for each in samples])).sum()


def with_kl(rows: Rows, loss: Loss, weight: float) -> Tensor:
    """Adds Schulman's estimate of the KL to the reference: `exp(d) − d − 1`, with `d = lp_ref − lp`."""
    assert rows.reference_logprobs is not None
    difference = rows.reference_logprobs - rows.logprobs
    return loss(rows) + weight * (difference.expm1() - difference)


def with_entropy(rows: Rows, loss: Loss, weight: float) -> Tensor:
    assert rows.entropy is not None
    return loss(rows) - weight * rows.entropy


def with_teacher(rows: Rows, loss: Loss, weight: float) -> Tensor:
    """On-policy distillation: `A −= c · (lp_old − lp_teacher)`."""
    assert rows.teacher_logprobs is not None
    return loss(replace(rows, advantages=rows.advantages - weight * (rows.old_logprobs - rows.teacher_logprobs)))


def clipped(rows: Rows, bounds: tuple[float, float]) -> Tensor:
    """PPO's surrogate (Schulman et al. 2017), with a capped importance weight for the sampler.

    `−w · min(ratio · A, clip(ratio) · A)`, with `ratio = exp(lp − lp_old)` and `w = min(exp(lp_old − lp_roll), 2)`.
    """
    return _surrogate(rows, (rows.logprobs - rows.old_logprobs).exp(), bounds)


def sequence_clipped(rows: Rows, bounds: tuple[float, float]) -> Tensor:
    """GSPO (Zheng et al. 2025): as `clipped`, with one ratio a sequence, `exp(mean(lp − lp_old))`."""
    return _surrogate(rows, (_sum(rows, rows.logprobs - rows.old_logprobs) / rows.mask.sum(1)).exp()[:, None], bounds)


def cispo(rows: Rows, bounds: tuple[float, float]) -> Tensor:
    """CISPO (MiniMax 2025): `−w · sg(clip(ratio)) · A · lp`, so a clipped token keeps a gradient."""
    ratio = (rows.logprobs.detach() - rows.old_logprobs).exp()
    return -_correction(rows) * ratio.clamp(*bounds) * rows.advantages * rows.logprobs


def dis(rows: Rows, bounds: tuple[float, float]) -> Tensor:
    """SAO's direct double-sided importance sampling: `−sg(r) · A · lp` where `r = exp(lp − lp_roll)` is strictly
    inside the bounds, and 0 elsewhere."""
    ratio = (rows.logprobs.detach() - rows.sampler_logprobs).exp()
    weight = torch.where((ratio > bounds[0]) & (ratio < bounds[1]), ratio, 0.0)
    return -weight * rows.advantages * rows.logprobs


def cross_entropy(rows: Rows) -> Tensor:
    """`−A · lp`, where `A` is 1 unless a credit function weighs the rows."""
    return -rows.advantages * rows.logprobs


def dpo(rows: Rows, beta: float, smoothing: float = 0.0) -> Tensor:
    """DPO (Rafailov et al. 2023): `−(1 − ε) · log σ(β m) − ε · log σ(−β m)`, on every token of the pair."""
    margin = beta * margins(rows)
    return (-(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin))[:, None].expand_as(rows.mask)


def ipo(rows: Rows, beta: float) -> Tensor:
    """IPO (Azar et al. 2023): `(m − 1 / 2β)²`, with each answer's log-ratio divided by its length."""
    return (margins(rows, by_token=True) - 1 / (2 * beta)).square()[:, None].expand_as(rows.mask)


def margins(rows: Rows, by_token: bool = False) -> Tensor:
    """For each row, its pair's `m = Δ_chosen − Δ_rejected`, where `Δ` sums `lp − lp_ref`. Chosen rows have `A > 0`."""
    assert rows.pairs is not None and rows.reference_logprobs is not None
    sign, together = rows.advantages[:, 0].sign(), rows.pairs[:, None] == rows.pairs
    deltas = sign * _sum(rows, rows.logprobs - rows.reference_logprobs)
    if by_token:
        deltas = deltas / ((together & (sign[:, None] == sign)) * rows.mask.sum(1)).sum(1)
    return (together * deltas).sum(1)


def _sum(rows: Rows, values: Tensor) -> Tensor:
    return torch.where(rows.mask, values, 0.0).sum(1)


def _correction(rows: Rows) -> Tensor:
    return (rows.old_logprobs - rows.sampler_logprobs).exp().clamp(max=MAX_CORRECTION)


def _surrogate(rows: Rows, ratio: Tensor, bounds: tuple[float, float]) -> Tensor:
    return -_correction(rows) * torch.minimum(ratio * rows.advantages, ratio.clamp(*bounds) * rows.advantages)
