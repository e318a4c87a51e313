"""The `[algorithm]` table. A preset names a credit function and a loss; it has no loop of its own."""

from abc import abstractmethod
from functools import partial
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from atoll.core import plugins
from atoll.core.records import Episode
from atoll.core.settings import Reference, Settings
from atoll.credit.advantages import Credit, from_critic, group_relative
from atoll.credit.trees import GroupHook, run_hook
from atoll.learn.settings import CriticSettings

if TYPE_CHECKING:
    from atoll.learn.losses import Loss


class Algorithm(Settings):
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
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Gradients are clipped to this norm."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of a penalty on the KL to the starting model."""
    train_summaries: bool = True
    """Whether the summaries written for a compaction are trained like other tokens."""
    credit: Reference | None = None
    """Your own credit function, in place of the preset's."""
    loss: Reference | None = None
    """Your own loss, in place of the preset's."""
    group_hook: Reference | None = None
    """Your own function that sees each finished group whole, and may reject it with a reason."""

    def schedule(self, updates: int) -> float:
        """The share of `lr` for the next update. It does not depend on `steps`, which a resume may change."""
        if updates < self.lr_warmup:
            return (updates + 1) / (self.lr_warmup + 1)
        return 0.5 ** ((updates - self.lr_warmup) / self.lr_half_life) if self.lr_half_life else 1.0

    def build_reviews(self) -> list[GroupHook]:
        """The user's hook comes first, since it may change rewards."""
        return [partial(run_hook, plugins.load(self.group_hook)), self.rejects] if self.group_hook else [self.rejects]

    def rejects(self, group: list[Episode]) -> str | None:
        """The preset's reason not to train on a group."""
        return None

    def build_credit(self) -> Credit:
        return plugins.load(self.credit) if self.credit else self._credit()

    def build_loss(self) -> "Loss":
        from atoll.learn.losses import with_kl

        loss = plugins.load(self.loss) if self.loss else self._loss()
        return partial(with_kl, loss=loss, weight=self.kl) if self.kl else loss

    @property
    def skips_idle_rows(self) -> bool:
        """Whether a row whose advantages are all zero is known to have no gradient."""
        return not self.loss and not self.kl

    @abstractmethod
    def _credit(self) -> Credit: ...

    def _loss(self) -> "Loss":
        from atoll.learn.losses import clipped

        # Not a key: with one update for each batch the ratio is 1, so the bounds never bind.
        return partial(clipped, bounds=(0.8, 1.2))


class Grpo(Algorithm):
    name: Literal["grpo"] = "grpo"
    """The preset."""
    group_size: int = Field(default=8, ge=1)
    """Rollouts of each task."""
    divide_by_std: bool = False
    """Divide advantages by their group's standard deviation."""
    drop_equal_groups: bool = False
    """Draw another task in place of one whose rewards are all equal."""

    @model_validator(mode="after")
    def _compares(self) -> Self:
        if self.credit and self.divide_by_std:
            raise ValueError("divide_by_std has no effect with your own credit function")
        if self.group_size == 1 and self.drop_equal_groups:
            raise ValueError("drop_equal_groups would drop every group of 1: raise group_size")
        return self

    def _credit(self) -> Credit:
        return partial(group_relative, divide=self.divide_by_std)


class WithCritic(Algorithm):
    tasks_per_step: int = Field(default=32, ge=1)
    """Tasks trained in each step."""
    gae_lambda: float | None = Field(default=None, ge=0, le=1)
    """GAE's λ. By default `1 − 1/(1.5 L)`, for an episode of `L` sampled tokens."""
    gamma: float = Field(default=1.0, gt=0, le=1)
    """The discount for each sampled token."""
    critic: CriticSettings = CriticSettings()

    @model_validator(mode="after")
    def _uses_gae(self) -> Self:
        if self.credit and self.gae_lambda is not None:
            raise ValueError("gae_lambda has no effect with your own credit function")
        return self

    def _credit(self) -> Credit:
        return partial(from_critic, lam=self.gae_lambda, gamma=self.gamma)


class Ppo(WithCritic):
    name: Literal["ppo"] = "ppo"
    """The preset."""


class Sao(WithCritic):
    name: Literal["sao"] = "sao"
    """The preset."""
    bounds: tuple[float, float] | None = None
    """A token whose learner-to-sampler ratio is outside these gets no gradient. By default, 0.2 and 4."""

    @model_validator(mode="after")
    def _bounds_hold_one(self) -> Self:
        if self.bounds and self.loss:
            raise ValueError("bounds has no effect with your own loss")
        if self.bounds and not 0 <= self.bounds[0] < 1 < self.bounds[1]:
            raise ValueError("bounds are ratios on either side of 1, such as [0.7, 6]")
        return self

    def _loss(self) -> "Loss":
        from atoll.learn.losses import dis

        return partial(dis, bounds=self.bounds or (0.2, 4.0))


PRESETS: dict[str, type[Algorithm]] = {"grpo": Grpo, "ppo": Ppo, "sao": Sao}
