"""DPO (Rafailov et al. 2023) and IPO (Azar et al. 2023): learn from pairs of a chosen and a rejected answer.

Both use the pair's margin `m = Δ_chosen − Δ_rejected`, where `Δ` sums `lp − lp_ref` over an answer's tokens.
"""

from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from atoll.algorithms.credit import Advantages, Credit, Groups
from atoll.algorithms.sft import SupervisedMethod
from atoll.algorithms.surrogate import row_sums
from atoll.core.explanation import explain

if TYPE_CHECKING:
    from torch import Tensor

    from atoll.learn.losses import Loss, Rows


def preferred(groups: Groups) -> Advantages:
    """Label each pair. A group is the chosen answer, which gets 1, and then the rejected one, which gets −1."""
    for chosen, rejected in groups:
        explain(chosen, "=", 1.0, "It is the chosen answer of its pair")
        explain(rejected, "=", -1.0, "It is the rejected answer of its pair")
    return {episode.id: sign for group in groups for episode, sign in zip(group, (1.0, -1.0), strict=True)}


def dpo(rows: "Rows", beta: float, smoothing: float = 0.0) -> "Tensor":
    """Return `−(1 − ε) · log σ(β m) − ε · log σ(−β m)` on every token of the pair."""
    from torch.nn.functional import logsigmoid

    margin = beta * margins(rows)
    loss = -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)
    return loss[:, None].expand_as(rows.mask)


def ipo(rows: "Rows", beta: float) -> "Tensor":
    """Return `(m − 1 / 2β)²` on every token of the pair, with each answer's `Δ` divided by its length."""
    loss = (margins(rows, by_token=True) - 1 / (2 * beta)).square()
    return loss[:, None].expand_as(rows.mask)


def margins(rows: "Rows", by_token: bool = False) -> "Tensor":
    """Return, for each row, the margin of its pair. An answer may have several rows."""
    assert rows.pairs is not None and rows.reference_logprobs is not None
    sign = rows.advantages[:, 0].sign()
    same_pair = rows.pairs[:, None] == rows.pairs
    deltas = sign * row_sums(rows, rows.logprobs - rows.reference_logprobs)
    if by_token:
        same_answer = same_pair & (sign[:, None] == sign)
        deltas = deltas / (same_answer * rows.mask.sum(1)).sum(1)
    return (same_pair * deltas).sum(1)


class Dpo(SupervisedMethod):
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

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys() | {"credit": "on pairs"}
        if self.ipo:
            unused["label_smoothing"] = "with ipo"
        return unused | self.loss_keys("beta", "label_smoothing", "ipo")

    def preset_credit(self, max_tokens: int) -> Credit:
        return preferred

    def preset_loss(self) -> "Loss":
        if self.ipo:
            return partial(ipo, beta=self.beta)
        return partial(dpo, beta=self.beta, smoothing=self.label_smoothing)
