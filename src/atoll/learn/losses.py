"""What a loss is given, and how it is summed. The losses themselves are in `algorithms/`.

A loss gives a value for every token. The learner sums them, and divides by the step's token count.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from atoll.core.errors import RunError
from atoll.core.records import Sample
from atoll.learn.protocol import Update

MASK_ROWS = 64  # that `masked_share` pads to one length at a time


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


def masked_share(loss: Loss, batches: Sequence[Sequence[Sample]], updates: Sequence[Update]) -> float | None:
    """Return the share of the tokens with an advantage to which `loss` gave no gradient, or None if there are none.

    Each update's scores are put through the loss itself, so that no method's clipping rule is written twice.
    """
    masked = counted = 0
    for batch, update in zip(batches, updates, strict=True):
        scored = list(update.scores)
        for start in range(0, len(scored), MASK_ROWS):
            indices = scored[start : start + MASK_ROWS]
            samples = [batch[index] for index in indices]
            logprobs = torch.tensor([score for index in indices for score in update.scores[index]], requires_grad=True)
            total(loss, logprobs, samples).backward()
            has_advantage = torch.tensor([target for sample in samples for target in sample.targets]) != 0
            masked += int((has_advantage & (logprobs.grad == 0)).sum())
            counted += int(has_advantage.sum())
    return masked / counted if counted else None
