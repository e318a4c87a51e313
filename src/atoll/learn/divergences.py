"""Offline distillation. Distributions are over the teacher's top k tokens, and one more class for all the rest."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from atoll.learn.losses import Rows, cross_entropy

SKEW = 0.1
LEAST = 1e-6  # of the rest's probability: below this it is rounding


def with_rest(logprobs: Tensor) -> Tensor:
    return torch.cat([logprobs, (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=LEAST).log()], dim=-1)


def kl(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).sum(-1)


def _mix(p: Tensor, q: Tensor, share: float) -> Tensor:
    return torch.logaddexp(p + math.log(share), q + math.log(1 - share))


def _adaptive(p: Tensor, q: Tensor) -> Tensor:
    """AKL (Wu et al. 2024): forward KL in the share that the models differ on the teacher's likelier half."""
    gap = (p.exp() - q.exp()).abs().detach()
    head = p.exp().cumsum(-1) - p.exp() < 0.5
    share = (gap * head).sum(-1) / gap.sum(-1).clamp(min=1e-12)
    return share * kl(p, q) + (1 - share) * kl(q, p)


# Of the teacher's log-probabilities `p` and the student's `q`. The skewed ones are DistiLLM's (Ko et al. 2024).
DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "forward_kl": kl,
    "reverse_kl": lambda p, q: kl(q, p),
    "jensen_shannon": lambda p, q: (kl(p, _mix(p, q, 0.5)) + kl(q, _mix(p, q, 0.5))) / 2,
    "skewed_forward_kl": lambda p, q: kl(p, _mix(p, q, SKEW)),
    "skewed_reverse_kl": lambda p, q: kl(q, _mix(q, p, SKEW)),
    "adaptive_kl": _adaptive,
}


def distilled(rows: Rows, divergence: str, temperature: float = 1.0, weight: float = 0.0) -> Tensor:
    """`(1 − weight) · T² · D(teacher, student) + weight · cross-entropy` (Hinton et al. 2015)."""
    assert rows.top_logprobs is not None and rows.teacher_top_logprobs is not None
    apart = DIVERGENCES[divergence](with_rest(rows.teacher_top_logprobs), with_rest(rows.top_logprobs))
    return (1 - weight) * temperature**2 * rows.advantages * apart + weight * cross_entropy(rows)
