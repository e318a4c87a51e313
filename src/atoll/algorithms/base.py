"""The `[algorithm]` keys that every method has. A method is a credit function and a loss, with no loop of its own."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, model_validator

from atoll.algorithms.credit import Credit
from atoll.algorithms.surrogate import clipped, with_entropy, with_kl
from atoll.algorithms.trees import GroupHook, review, run_user_hook
from atoll.core import plugins
from atoll.core.records import Episode
from atoll.core.settings import Reference, Settings
from atoll.learn.settings import Adam, Beta

if TYPE_CHECKING:
    from atoll.learn.losses import Loss


# A linear or cosine decay ends at this share of the rate, so that a run that is given more steps still learns.
LAST_RATE = 0.1


class Algorithm(Settings):
    """A method subclasses this, sets `name`, and defines `preset_credit`. By default its loss is PPO's."""

    default_bounds: ClassVar[tuple[float, float]] = (0.8, 1.2)
    # The step's loss is the mean over all tokens, the mean of each episode's own mean, or the mean of each episode's
    # sum divided by `sampling.max_tokens`.
    mean: ClassVar[Literal["token", "episode", "constant"]] = "token"
    masks_tokens: ClassVar[bool] = True  # whether a token loses its gradient when its ratio leaves the bounds
    ratio_is_to_sampler: ClassVar[bool] = False  # if not, the ratio is to the policy as it was before the step
    max_masked: ClassVar[float] = 0.25  # the report warns if the loss masks more than this share of the tokens
    # If a reward is compared with a critic's value or with the whole step, a group's rewards need not differ.
    compares_across_tasks: ClassVar[bool] = True
    needs_rewards: ClassVar[bool] = True
    paired: ClassVar[bool] = False  # whether a group is two answers that the loss takes together

    name: str
    """The preset."""
    tasks_per_step: int = Field(default=8, ge=1)
    """Tasks trained in each step."""
    group_size: int = Field(default=1, ge=1)
    """Rollouts of each task."""
    lr: float = Field(default=1e-6, ge=0)
    """The policy's learning rate, for AdamW."""
    lr_warmup: int = Field(default=0, ge=0)
    """The number of updates at the start over which the policy's learning rate rises linearly."""
    lr_half_life: float | None = Field(default=None, gt=0)
    """After the warm-up, the policy's learning rate halves every this many updates. By default it stays."""
    lr_decay: Literal["linear", "cosine"] | None = None
    """After the warm-up, the policy's learning rate falls to a tenth in this shape, and stays there."""
    lr_decay_updates: int | None = Field(default=None, ge=1)
    """The number of updates that `lr_decay` takes."""
    weight_decay: float | None = Field(default=None, ge=0)
    """AdamW's weight decay, which applies to every trained weight. By default there is none."""
    adam_betas: tuple[Beta, Beta] | None = None
    """The decay rates of Adam's averages of the gradient and of its square. By default, 0.9 and 0.999."""
    adam_epsilon: float | None = Field(default=None, gt=0)
    """The term that Adam adds to its denominator. By default, 1e-8."""
    epochs: int = Field(default=1, ge=1)
    """The number of passes over each step's episodes."""
    mini_batches: int = Field(default=1, ge=1)
    """The number of updates in each pass. Each trains on a share of the step's tasks."""
    bounds: tuple[float, float] | None = None
    """The lower and upper bounds at which the loss clips its importance ratio. By default, the preset's."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Gradients are clipped to this norm."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of a penalty on the KL to the starting model."""
    entropy: float = Field(default=0.0, ge=0)
    """The weight of a bonus for the policy's entropy."""
    curriculum: bool | None = None
    """Draw a task less often the more its `family`, or else the task itself, has been solved."""
    replay: int | None = Field(default=None, ge=0)
    """In each step, also train a recent success of up to this many families of tasks. By default, none."""
    replay_temperature: float | None = Field(default=None, ge=0.01, le=100)
    """The temperature at which replayed successes are trained. By default, `sampling.temperature`."""
    cap_truncated: bool | None = None
    """Cap at zero the advantage of a reply that was cut short, so that a lucky one cannot teach never to stop."""
    train_summaries: bool = True
    """Whether the summaries written for a compaction are trained like other tokens."""
    credit: Reference | None = None
    """Your own credit function, in place of the preset's."""
    loss: Reference | None = None
    """Your own loss, in place of the preset's."""
    group_hook: Reference | None = None
    """Your own function that sees each finished group whole, and may reject it with a reason."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key, why in self.unused_keys().items():
            if self.changed(key):
                raise ValueError(f"{key} has no effect {why}")
        if self.bounds and not 0 <= self.bounds[0] < 1 < self.bounds[1]:
            raise ValueError("bounds are ratios on either side of 1, such as [0.8, 1.2]")
        if bool(self.lr_decay) != bool(self.lr_decay_updates):
            raise ValueError("lr_decay and lr_decay_updates go together, since a resume may change steps")
        if self.mini_batches > self.tasks_per_step:
            raise ValueError(f"mini_batches is more than the {self.tasks_per_step} tasks of a step")
        return self

    def unused_keys(self) -> dict[str, str]:
        """Return the keys that would have no effect, each with the reason. Setting one of them is an error."""
        unused = {}
        if self.lr_decay:
            unused["lr_half_life"] = "with lr_decay"
        if self.epochs * self.mini_batches == 1 and not self.ratio_is_to_sampler:
            unused["bounds"] = "with one update a step, in which the ratio is 1: raise epochs or mini_batches"
        if self.group_size == 1:
            unused["replay"] = "with groups of 1, which give no pass rate"
        if not self.replay:
            unused["replay_temperature"] = "without replay"
        if not self.needs_rewards:
            unused |= dict.fromkeys(("curriculum", "replay", "cap_truncated"), "without rewards")
        return unused | self.loss_keys("bounds")

    def credit_keys(self, *keys: str) -> dict[str, str]:
        """Mark these keys of the preset's credit function as unused, if the user has replaced it."""
        return dict.fromkeys(keys, "with your own credit function") if self.credit else {}

    def loss_keys(self, *keys: str) -> dict[str, str]:
        """Mark these keys of the preset's loss as unused, if the user has replaced it."""
        return dict.fromkeys(keys, "with your own loss") if self.loss else {}

    def changed(self, key: str) -> bool:
        """Return whether a key has another value than its default."""
        return getattr(self, key) != type(self).model_fields[key].default

    def schedule(self, updates: int) -> float:
        """Return the share of `lr` for the next update. It does not depend on `steps`, which a resume may change."""
        if updates < self.lr_warmup:
            return (updates + 1) / (self.lr_warmup + 1)
        if self.lr_decay_updates:
            done = min(1.0, (updates - self.lr_warmup) / self.lr_decay_updates)
            left = 1 - done if self.lr_decay == "linear" else (1 + math.cos(math.pi * done)) / 2
            return LAST_RATE + (1 - LAST_RATE) * left
        return 0.5 ** ((updates - self.lr_warmup) / self.lr_half_life) if self.lr_half_life else 1.0

    def build_review(self) -> Callable[[list[Episode]], bool]:
        """Return the function that decides whether a finished group is trained on.

        The user's hook comes before the preset's, since it may change rewards.
        """
        if not self.needs_rewards:
            return lambda group: True
        return partial(review, hooks=[*self.user_hooks(), self.rejects])

    def user_hooks(self) -> list[GroupHook]:
        return [partial(run_user_hook, plugins.load(self.group_hook))] if self.group_hook else []

    def rejects(self, group: list[Episode]) -> str | None:
        """Return the preset's reason not to train on a group, or None to train on it."""
        return None

    def crash_reward(self, threshold: float) -> float:
        """Return the highest reward that a crashed episode can get. It is 0, unless that would be a success."""
        return 0.0 if threshold > 0 else threshold - 1

    def build_credit(self, max_tokens: int) -> Credit:
        return plugins.load(self.credit) if self.credit else self.preset_credit(max_tokens)

    def build_loss(self) -> "Loss":
        loss = plugins.load(self.loss) if self.loss else self.preset_loss()
        if self.entropy:
            loss = partial(with_entropy, loss=loss, weight=self.entropy)
        if self.kl:
            loss = partial(with_kl, loss=loss, weight=self.kl)
        return loss

    @property
    def adam(self) -> Adam:
        return Adam().updated(self.adam_betas, self.adam_epsilon, self.weight_decay)

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        return self.bounds or self.default_bounds

    @property
    def weight_of_children(self) -> float:
        """How much the rewards of delegated episodes add to the reward by which their root is ranked."""
        return 0.0

    @property
    def skips_zero_advantage_rows(self) -> bool:
        """True if a sample whose advantages are all zero is known to have no gradient, so that it can be skipped."""
        return not (self.loss or self.kl or self.entropy)

    @property
    def replaces_equal_groups(self) -> bool:
        """True if another task is drawn in place of a group whose rewards are all equal."""
        return False

    @property
    def credit_is_per_group(self) -> bool:
        """True if a group's advantages are known as soon as it has finished."""
        return not (self.compares_across_tasks or self.credit)

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl)

    @property
    def offline(self) -> bool:
        """True if the method's episodes are read from a file, and not sampled."""
        return False

    @abstractmethod
    def preset_credit(self, max_tokens: int) -> Credit:
        """Return the method's credit function. `max_tokens` is the limit of one turn."""

    def preset_loss(self) -> "Loss":
        return partial(clipped, bounds=self.ratio_bounds)
