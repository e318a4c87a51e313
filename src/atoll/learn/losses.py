"""The input of a loss function, and the sum of its result. The loss functions themselves are in `algorithms/`.

A loss gives a value for every token. The learner sums these, and divides by the number of trained tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from atoll.core.errors import RunError
from atoll.core.records import Sample
from atoll.learn.protocol import Update
from atoll.model.transfers import to_device

MASK_ROWS = 64  # `masked_share` pads this many rows to one length at a time


@dataclass(frozen=True)
class Rows:
    """A batch of whole sequences. Each tensor is [rows, trained tokens], unless its comment says otherwise.

    Shorter rows are padded with zeros, and the loss at the padding is ignored. Log-probabilities are taken after
    temperature.
    """

    logprobs: Tensor  # the learner's, with gradient
    old_logprobs: Tensor  # the learner's, before this step's update
    sampler_logprobs: Tensor
    advantages: Tensor
    mask: Tensor  # False on padding
    reference_logprobs: Tensor | None = None  # the reference model's; it is set with `algorithm.kl` and in DPO
    entropy: Tensor | None = None  # the learner's, with gradient; it is set with `algorithm.entropy`
    pairs: Tensor | None = None  # [rows]: in DPO, the same number on all rows of a pair
    teacher_logprobs: Tensor | None = None  # the teacher's; it is set in on-policy distillation
    # In offline distillation, these score the teacher's k likeliest tokens. They are [rows, trained tokens, k].
    top_logprobs: Tensor | None = None
    teacher_top_logprobs: Tensor | None = None


class Loss(Protocol):
    def __call__(self, rows: Rows, /) -> Tensor:
        """Return each token's loss, as [rows, trained tokens]."""


def total(
    loss: Loss, logprobs: Tensor, samples: Sequence[Sample], entropy: Tensor | None = None, top: Tensor | None = None
) -> Tensor:
    """Return the sum of `loss` over the trained tokens of `samples`, with each sample multiplied by its weight.

    The tensors hold the learner's outputs for all those tokens, concatenated. `logprobs` and `entropy` are [tokens],
    and `top` is [tokens, k].
    """
    rows = _to_rows(logprobs, samples, entropy, top)
    losses = loss(rows)
    shape = getattr(losses, "shape", None)
    if shape != rows.mask.shape:
        raise RunError(f"algorithm.loss must give each token's loss, in the shape {rows.mask.shape}, not {shape}")
    weights = to_device([sample.weight for sample in samples], logprobs.device, logprobs.dtype)
    return (torch.where(rows.mask, losses, 0.0).sum(1) * weights).sum()


def _to_rows(logprobs: Tensor, samples: Sequence[Sample], entropy: Tensor | None, top: Tensor | None) -> Rows:
    """Each field is made whole, so the work of the device does not grow with the number of samples."""
    device = logprobs.device
    lengths = np.array([len(sample.positions) for sample in samples])
    mask = np.arange(lengths.max()) < lengths[:, None]
    places = to_device(np.flatnonzero(mask), device)

    def from_outputs(outputs: Tensor) -> Tensor:
        padded = outputs.new_zeros(mask.size, *outputs.shape[1:]).index_copy(0, places, outputs)
        return padded.unflatten(0, mask.shape)

    padded_logprobs = from_outputs(logprobs)

    def from_lists(rows: Sequence[list | None]) -> Tensor:
        """Pad the rows. In place of a missing or empty one, use the learner's log-probabilities, without gradient."""
        is_given = np.array([[bool(row)] for row in rows])
        values = np.concatenate([row for row in rows if row] or [[]])
        table = np.zeros(mask.shape + values.shape[1:])
        table[mask & is_given] = values
        padded = to_device(table, device, logprobs.dtype)
        return padded if is_given.all() else padded.where(to_device(is_given, device), padded_logprobs.detach())

    first = samples[0]  # an optional field is set in all samples or in none
    teacher_top = [sample.top.logprobs for sample in samples if sample.top]
    return Rows(
        logprobs=padded_logprobs,
        old_logprobs=from_lists([sample.old for sample in samples]),
        sampler_logprobs=from_lists([sample.logprobs or sample.old for sample in samples]),
        advantages=from_lists([sample.targets for sample in samples]),
        mask=to_device(mask, device),
        reference_logprobs=from_lists([sample.reference for sample in samples]) if first.reference else None,
        entropy=None if entropy is None else from_outputs(entropy),
        pairs=None if first.pair is None else to_device(np.array([sample.pair for sample in samples]), device),
        teacher_logprobs=from_lists([sample.teacher for sample in samples]) if first.teacher else None,
        top_logprobs=None if top is None else from_outputs(top),
        teacher_top_logprobs=from_lists(teacher_top) if first.top else None,
    )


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
