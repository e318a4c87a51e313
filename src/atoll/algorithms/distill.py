"""Distillation from a teacher with the same vocabulary, offline or on-policy.

Offline (Hinton et al. 2015), the student matches the teacher's distribution on the rows of a file. Distributions are
over the teacher's top k tokens, and one more class for all the rest. On-policy, the student samples, and the teacher's
log-probabilities change the advantage of each token: `A −= c · (lp_old − lp_teacher)`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from atoll.algorithms.credit import Advantages, Credit, Groups, constant
from atoll.algorithms.grpo import group_relative
from atoll.algorithms.samples import with_field
from atoll.algorithms.sft import SupervisedMethod, cross_entropy
from atoll.core.records import Sample
from atoll.core.settings import Free, Input, MaybePath
from atoll.model.settings import folder_or_hub_name

if TYPE_CHECKING:
    from torch import Tensor

    from atoll.learn.losses import Loss, Rows
    from atoll.learn.protocol import ActorProtocol

SKEW = 0.1
MIN_REST = 1e-6  # below this, the probability of all other tokens is rounding error


def with_rest(logprobs: "Tensor") -> "Tensor":
    """Append the log-probability of all the tokens outside the top k."""
    import torch

    rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=MIN_REST)
    return torch.cat([logprobs, rest.log()], dim=-1)


def kl(p: "Tensor", q: "Tensor") -> "Tensor":
    """Return KL(p ‖ q), given log-probabilities."""
    return (p.exp() * (p - q)).sum(-1)


def _blend(p: "Tensor", q: "Tensor", share: float) -> "Tensor":
    """Return the log-probabilities of `share · p + (1 − share) · q`."""
    return (p + math.log(share)).logaddexp(q + math.log(1 - share))


def _adaptive(p: "Tensor", q: "Tensor") -> "Tensor":
    """AKL (Wu et al. 2024) weighs forward KL by how much of the models' gap lies in the teacher's likelier half."""
    gap = (p.exp() - q.exp()).abs().detach()
    head = p.exp().cumsum(-1) - p.exp() < 0.5
    share = (gap * head).sum(-1) / gap.sum(-1).clamp(min=1e-12)
    return share * kl(p, q) + (1 - share) * kl(q, p)


Divergence = Literal[
    "forward_kl", "reverse_kl", "jensen_shannon", "skewed_forward_kl", "skewed_reverse_kl", "adaptive_kl"
]
# Each takes the teacher's log-probabilities `p` and the student's `q`. The skewed ones are DistiLLM's (Ko et al. 2024).
DIVERGENCES: dict[str, Callable[["Tensor", "Tensor"], "Tensor"]] = {
    "forward_kl": kl,
    "reverse_kl": lambda p, q: kl(q, p),
    "jensen_shannon": lambda p, q: (kl(p, _blend(p, q, 0.5)) + kl(q, _blend(p, q, 0.5))) / 2,
    "skewed_forward_kl": lambda p, q: kl(p, _blend(p, q, SKEW)),
    "skewed_reverse_kl": lambda p, q: kl(q, _blend(q, p, SKEW)),
    "adaptive_kl": _adaptive,
}


def distilled(rows: "Rows", divergence: str, temperature: float = 1.0, weight: float = 0.0) -> "Tensor":
    """The offline loss is `(1 − weight) · T² · D(teacher, student) + weight · cross-entropy`."""
    assert rows.top_logprobs is not None and rows.teacher_top_logprobs is not None
    distance = DIVERGENCES[divergence](with_rest(rows.teacher_top_logprobs), with_rest(rows.top_logprobs))
    return (1 - weight) * temperature**2 * rows.advantages * distance + weight * cross_entropy(rows)


def with_teacher(rows: "Rows", loss: "Loss", weight: float) -> "Tensor":
    """The on-policy loss is `loss`, with advantages that the teacher has changed."""
    assert rows.teacher_logprobs is not None
    advantages = rows.advantages - weight * (rows.old_logprobs - rows.teacher_logprobs)
    return loss(replace(rows, advantages=advantages))


def _group_relative_if_graded(groups: Groups) -> Advantages:
    """A reply to a file's prompt has no reward, and so no advantage."""
    return group_relative([[replace(episode, reward=episode.reward or 0.0) for episode in group] for group in groups])


class Distill(SupervisedMethod):
    name: Literal["distill"] = "distill"
    """The preset."""
    teacher: Free[Input[MaybePath]] = Field(min_length=1)
    """A model with the same vocabulary: any that `model.name` could name."""
    on_policy: bool = False
    """Train on the student's own replies, as the teacher scores them."""
    teacher_weight: float = Field(default=1.0, gt=0)
    """In on-policy distillation, the teacher's weight `c` in `A −= c · (lp − lp_teacher)`."""
    divergence: Divergence = "forward_kl"
    """In offline distillation, the divergence between teacher and student that is minimised."""
    top_k: int = Field(default=64, ge=1, le=1024)
    """The number of the teacher's likeliest tokens that are compared one by one. All others count as one."""
    temperature: float = Field(default=1.0, gt=0)
    """In offline distillation, both models' logits are divided by this."""
    cross_entropy: float = Field(default=0.0, ge=0, lt=1)
    """In offline distillation, the share of the loss that is the cross-entropy of the row's own tokens."""

    @field_validator("teacher", mode="before")
    @classmethod
    def _locate(cls, name: Any, info: ValidationInfo) -> Any:
        return folder_or_hub_name(name, info)

    @property
    def offline(self) -> bool:
        return not self.on_policy

    @property
    def skips_zero_advantage_rows(self) -> bool:
        return False

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys() | self.loss_keys("divergence", "cross_entropy", "teacher_weight")
        if self.on_policy:
            return unused | dict.fromkeys(("divergence", "temperature", "cross_entropy"), "with on_policy")
        return unused | {"teacher_weight": "without on_policy"}

    @property
    def credit_is_per_group(self) -> bool:
        return self.on_policy and not self.credit

    def preset_credit(self, max_tokens: int) -> Credit:
        return _group_relative_if_graded if self.on_policy else constant

    def preset_loss(self) -> "Loss":
        if self.on_policy:
            return partial(with_teacher, loss=super().preset_loss(), weight=self.teacher_weight)
        return partial(distilled, divergence=self.divergence, temperature=self.temperature, weight=self.cross_entropy)


@dataclass(frozen=True)
class Teacher:
    """The loaded teacher, which adds its log-probabilities to the student's samples."""

    model: "ActorProtocol"
    algorithm: Distill
    vocabulary: int  # the size of the student's vocabulary

    @property
    def top_k(self) -> int:
        return min(self.algorithm.top_k, self.vocabulary)

    def with_targets(self, samples: list[Sample]) -> list[Sample]:
        """Add what the loss needs: offline, the likeliest tokens, and on-policy, the scores of the sampled ones."""
        if self.algorithm.offline:
            return self.with_top(samples)
        # The student may sample a padding id that the teacher's output layer does not reach.
        last_id = self.vocabulary - 1
        known = [replace(sample, ids=[min(token, last_id) for token in sample.ids]) for sample in samples]
        return with_field(samples, "teacher", self.model.score(known))

    def with_top(self, samples: list[Sample]) -> list[Sample]:
        return with_field(samples, "top", self.model.score_top(samples, self.top_k, self.vocabulary))
