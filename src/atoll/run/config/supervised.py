"""The presets that learn from files, or from a teacher."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from atoll.credit.advantages import Advantages, Credit, Groups, constant, group_relative, preferred
from atoll.model.settings import folder_or_hub_name
from atoll.run.config.algorithms import Algorithm

if TYPE_CHECKING:
    from atoll.learn.losses import Loss

Divergence = Literal[
    "forward_kl", "reverse_kl", "jensen_shannon", "skewed_forward_kl", "skewed_reverse_kl", "adaptive_kl"
]


class FromFiles(Algorithm):
    masks_by: ClassVar = None
    needs_rewards: ClassVar = False

    @property
    def offline(self) -> bool:
        return True

    def _idle(self) -> dict[str, str]:
        keys = ("group_size", "epochs", "mini_batches", "bounds", "train_summaries") if self.offline else ()
        return super()._idle() | dict.fromkeys(keys, "on rows from a file") | {"group_hook": f"with {self.name}"}


class Sft(FromFiles):
    name: Literal["sft"] = "sft"
    """The preset."""

    def _credit(self) -> Credit:
        return constant

    def _loss(self) -> "Loss":
        from atoll.learn.losses import cross_entropy

        return cross_entropy


class Dpo(FromFiles):
    mean: ClassVar = "episode"
    paired: ClassVar = True

    name: Literal["dpo"] = "dpo"
    """The preset."""
    beta: float = Field(default=0.1, gt=0)
    """How strongly the policy is held to the starting model."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The share of pairs taken to be labelled the wrong way round."""
    ipo: bool = False
    """Use IPO's squared loss, on log-ratios divided by length."""

    @property
    def needs_reference(self) -> bool:
        return True

    def _idle(self) -> dict[str, str]:
        idle = {"credit": "on pairs"} | ({"label_smoothing": "with ipo"} if self.ipo else {})
        own = ("beta", "label_smoothing", "ipo") if self.loss else ()
        return super()._idle() | idle | dict.fromkeys(own, "with your own loss")

    def _credit(self) -> Credit:
        return preferred

    def _loss(self) -> "Loss":
        from atoll.learn.losses import dpo, ipo

        if self.ipo:
            return partial(ipo, beta=self.beta)
        return partial(dpo, beta=self.beta, smoothing=self.label_smoothing)


class Distill(FromFiles):
    name: Literal["distill"] = "distill"
    """The preset."""
    teacher: str = Field(min_length=1)
    """A model with the same vocabulary: a hub name, a folder, or a folder's URL."""
    on_policy: bool = False
    """Train on the student's own replies, as the teacher scores them."""
    teacher_weight: float = Field(default=1.0, gt=0)
    """On-policy, `c` in `A −= c · (lp − lp_teacher)`."""
    divergence: Divergence = "forward_kl"
    """Offline, what is minimised."""
    top_k: int = Field(default=64, ge=1, le=1024)
    """The teacher's likeliest tokens that are compared one by one. All others count as one."""
    temperature: float = Field(default=1.0, gt=0)
    """Offline, both models' logits are divided by this."""
    cross_entropy: float = Field(default=0.0, ge=0, lt=1)
    """Offline, the share of the loss that is the cross-entropy of the row's own tokens."""

    @field_validator("teacher", mode="before")
    @classmethod
    def _locate(cls, name: Any, info: ValidationInfo) -> Any:
        return folder_or_hub_name(name, info)

    @property
    def offline(self) -> bool:
        return not self.on_policy

    @property
    def skips_idle_rows(self) -> bool:
        return False

    def _idle(self) -> dict[str, str]:
        keys = ("divergence", "temperature", "cross_entropy") if self.on_policy else ("teacher_weight",)
        own = ("divergence", "cross_entropy", "teacher_weight") if self.loss else ()
        why = "with on_policy" if self.on_policy else "without on_policy"
        return super()._idle() | dict.fromkeys(own, "with your own loss") | dict.fromkeys(keys, why)

    def _credit(self) -> Credit:
        return _graded_or_not if self.on_policy else constant

    def _loss(self) -> "Loss":
        from atoll.learn.divergences import distilled
        from atoll.learn.losses import with_teacher

        if self.on_policy:
            return partial(with_teacher, loss=super()._loss(), weight=self.teacher_weight)
        return partial(distilled, divergence=self.divergence, temperature=self.temperature, weight=self.cross_entropy)


def _graded_or_not(groups: Groups) -> Advantages:
    """GRPO's. A reply to a file's prompt has no reward, and so no advantage."""
    return group_relative([[replace(episode, reward=episode.reward or 0.0) for episode in group] for group in groups])
