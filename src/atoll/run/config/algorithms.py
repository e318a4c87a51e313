"""The `[algorithm]` table. A preset names a credit function and a loss; it has no loop of its own."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, model_validator

from atoll.core import plugins
from atoll.core.records import Episode
from atoll.core.settings import Reference, Settings
from atoll.credit.advantages import Credit
from atoll.credit.trees import GroupHook, review, run_hook

if TYPE_CHECKING:
    from atoll.learn.losses import Loss


# A linear or cosine decay ends at this share of the rate, so that a run that is given more steps still learns.
LAST_RATE = 0.1


class Algorithm(Settings):
    usual_bounds: ClassVar[tuple[float, float]] = (0.8, 1.2)
    # The loss is a mean over all tokens, over episodes of each one's own mean, or of sums ÷ `sampling.max_tokens`.
    mean: ClassVar[Literal["token", "episode", "constant"]] = "token"
    # The ratio that costs a token its gradient when it leaves the bounds: the token's or its sequence's, to the policy
    # before the step; or the token's, to the sampler.
    masks_by: ClassVar[Literal["token", "sequence", "sampler"] | None] = "token"
    needs_rewards: ClassVar[bool] = True
    paired: ClassVar[bool] = False  # a group is two answers, which the loss takes together

    name: str
    """The preset."""
    tasks_per_step: int = Field(default=8, ge=1)
    """Tasks trained in each step."""
    group_size: int = Field(default=1, ge=1)
    """Rollouts of each task."""
    lr: float = Field(default=1e-6, ge=0)
    """The policy's learning rate, for AdamW with no weight decay."""
    lr_warmup: int = Field(default=0, ge=0)
    """The policy's first updates, over which its learning rate rises linearly."""
    lr_half_life: float | None = Field(default=None, gt=0)
    """After the warm-up, the policy's learning rate halves every this many updates. By default it stays."""
    lr_decay: Literal["linear", "cosine"] | None = None
    """After the warm-up, the policy's learning rate falls to a tenth in this shape, and stays there."""
    lr_decay_updates: int | None = Field(default=None, ge=1)
    """The updates that `lr_decay` takes."""
    epochs: int = Field(default=1, ge=1)
    """Passes over each step's episodes."""
    mini_batches: int = Field(default=1, ge=1)
    """Updates in each pass. Each trains on a share of the step's tasks."""
    bounds: tuple[float, float] | None = None
    """Where the loss clips its ratio. By default, the preset's."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Gradients are clipped to this norm."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of a penalty on the KL to the starting model."""
    entropy: float = Field(default=0.0, ge=0)
    """The weight of a bonus for the policy's entropy."""
    train_summaries: bool = True
    """Whether the summaries written for a compaction are trained like other tokens."""
    credit: Reference | None = None
    """Your own credit function, in place of the preset's."""
    loss: Reference | None = None
    """Your own loss, in place of the preset's."""
    group_hook: Reference | None = None
    """Your own function that sees each finished group whole, and may reject it with a reason."""

    @model_validator(mode="after")
    def _every_key_counts(self) -> Self:
        for key, why in self._idle().items():
            if self.changed(key):
                raise ValueError(f"{key} has no effect {why}")
        if self.bounds and not 0 <= self.bounds[0] < 1 < self.bounds[1]:
            raise ValueError("bounds are ratios on either side of 1, such as [0.8, 1.2]")
        if bool(self.lr_decay) != bool(self.lr_decay_updates):
            raise ValueError("lr_decay and lr_decay_updates go together, since a resume may change steps")
        if self.mini_batches > self.tasks_per_step:
            raise ValueError(f"mini_batches is more than the {self.tasks_per_step} tasks of a step")
        return self

    def _idle(self) -> dict[str, str]:
        """The keys that would have no effect, and why."""
        idle = {"lr_half_life": "with lr_decay"} if self.lr_decay else {}
        if self.loss:
            idle["bounds"] = "with your own loss"
        elif self.epochs * self.mini_batches == 1 and self.masks_by != "sampler":
            idle["bounds"] = "with one update a step, in which the ratio is 1: raise epochs or mini_batches"
        return idle

    def changed(self, key: str) -> bool:
        return getattr(self, key) != type(self).model_fields[key].default

    def schedule(self, updates: int) -> float:
        """The share of `lr` for the next update. It does not depend on `steps`, which a resume may change."""
        if updates < self.lr_warmup:
            return (updates + 1) / (self.lr_warmup + 1)
        if self.lr_decay_updates:
            done = min(1.0, (updates - self.lr_warmup) / self.lr_decay_updates)
            left = 1 - done if self.lr_decay == "linear" else (1 + math.cos(math.pi * done)) / 2
            return LAST_RATE + (1 - LAST_RATE) * left
        return 0.5 ** ((updates - self.lr_warmup) / self.lr_half_life) if self.lr_half_life else 1.0

    def build_review(self) -> Callable[[list[Episode]], bool]:
        """Says whether a finished group is trained on. The user's hook comes first, since it may change rewards."""
        if not self.needs_rewards:
            return lambda group: True
        return partial(review, hooks=[*self.own_hooks(), self.rejects])

    def own_hooks(self) -> list[GroupHook]:
        return [partial(run_hook, plugins.load(self.group_hook))] if self.group_hook else []

    def rejects(self, group: list[Episode]) -> str | None:
        """The preset's reason not to train on a group."""
        return None

    def crash_reward(self, threshold: float) -> float:
        """The most that a crashed episode gets. It is 0, unless that would be a success."""
        return 0.0 if threshold > 0 else threshold - 1

    def build_credit(self, max_tokens: int) -> Credit:
        return plugins.load(self.credit) if self.credit else self._credit()

    def build_loss(self) -> "Loss":
        from atoll.learn.losses import with_entropy, with_kl

        loss = plugins.load(self.loss) if self.loss else self._loss()
        loss = partial(with_entropy, loss=loss, weight=self.entropy) if self.entropy else loss
        return partial(with_kl, loss=loss, weight=self.kl) if self.kl else loss

    @property
    def skips_idle_rows(self) -> bool:
        """Whether a row whose advantages are all zero is known to have no gradient."""
        return not (self.loss or self.kl or self.entropy)

    @property
    def redraws(self) -> bool:
        """Whether a group with equal rewards is replaced."""
        return False

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl)

    @property
    def offline(self) -> bool:
        """Whether its episodes are read, and not sampled."""
        return False

    @abstractmethod
    def _credit(self) -> Credit: ...

    def _loss(self) -> "Loss":
        from atoll.learn.losses import clipped

        return partial(clipped, bounds=self.bounds or self.usual_bounds)
