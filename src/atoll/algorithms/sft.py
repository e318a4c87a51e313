"""Supervised fine-tuning: the cross-entropy of the answers in a file."""

from typing import TYPE_CHECKING, ClassVar, Literal

from atoll.algorithms.base import Algorithm
from atoll.algorithms.credit import Credit, constant

if TYPE_CHECKING:
    from torch import Tensor

    from atoll.learn.losses import Loss, Rows


def cross_entropy(rows: "Rows") -> "Tensor":
    """Return `−A · lp`, where `A` is 1 unless a credit function weighs the rows."""
    return -rows.advantages * rows.logprobs


class SupervisedMethod(Algorithm):
    """The settings of every method that learns from a file or a teacher, and not from rewards."""

    masks_tokens: ClassVar = False
    needs_rewards: ClassVar = False

    @property
    def offline(self) -> bool:
        return True

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys() | {"group_hook": f"with {self.name}"}
        if self.offline:
            keys = ("group_size", "epochs", "mini_batches", "bounds", "train_summaries")
            unused |= dict.fromkeys(keys, "on rows from a file")
        return unused


class Sft(SupervisedMethod):
    name: Literal["sft"] = "sft"
    """The preset."""

    def preset_credit(self, max_tokens: int) -> Credit:
        return constant

    def preset_loss(self) -> "Loss":
        return cross_entropy
