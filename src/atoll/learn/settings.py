"""The `[learner]` and `[algorithm.critic]` tables."""

import math
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from atoll.core.settings import Free, Input, Location, Settings

Beta = Annotated[float, Field(ge=0, lt=1)]


class Adam(NamedTuple):
    """AdamW's settings, under torch's names."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def updated(self, betas: tuple[float, float] | None, eps: float | None, weight_decay: float | None) -> "Adam":
        """Return a copy with those of the values that are not None."""
        decay = self.weight_decay if weight_decay is None else weight_decay
        return Adam(betas or self.betas, eps or self.eps, decay)


class LearnerSettings(Settings):
    """These settings affect memory and speed, but never the gradient."""

    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """The tokens in one forward pass, where a shared prefix counts once. A pass may be up to a quarter larger, to keep
    a long prefix shared. By default 1,024 on a CPU, and 8,192 elsewhere."""
    gradient_checkpointing: bool | None = None
    """Save memory by computing layers again in the backward pass. By default this is on with `offload_activations`, and
    for a pass that is over a quarter larger than `micro_batch_tokens`."""
    tensor_parallel: int = Field(default=1, ge=1)
    """The number of ranks that split each layer's matrices between them."""
    context_parallel: int = Field(default=1, ge=1)
    """The number of ranks that split each pass's tokens between them, for very long episodes."""
    expert_parallel: int | None = Field(default=None, ge=1)
    """The number of ranks that divide each layer's experts between them, and send each other tokens. By default, 1."""
    pipeline_parallel: int | None = Field(default=None, ge=1)
    """The number of stages that the layers are divided into. Each has an equal share of the ranks. By default, 1."""
    offload_optimizer: bool = False
    """Keep master weights, gradients and Adam's state in the host's memory, and not the GPU's."""
    offload_activations: bool = False
    """Keep the activations that the backward pass needs in the host's memory."""

    def budget(self, device: str) -> int:
        """Return the number of tokens in one rank's forward pass."""
        return self.micro_batch_tokens or (1024 if device == "cpu" else 8192)

    def layout_problem(self, ranks: int) -> str | None:
        """Say why this many ranks cannot be divided as these settings ask, or return None if they can."""
        stages = {"pipeline_parallel": self.pipeline_parallel or 1}
        # Each stage divides its ranks in two independent ways: for the experts, and for all other weights.
        for sizes in (
            {"tensor_parallel": self.tensor_parallel, "context_parallel": self.context_parallel} | stages,
            {"expert_parallel": self.expert_parallel or 1} | stages,
        ):
            product = math.prod(sizes.values())
            if ranks % product:
                keys = " × ".join(f"learner.{key}" for key, size in sizes.items() if size > 1)
                return f"cluster.learner_ranks = {ranks} is no multiple of {keys} = {product}"
        return None


class CriticSettings(Settings):
    lr: float = Field(default=5e-6, ge=0)
    """The learning rate of the critic's body."""
    head_lr: float = Field(default=1e-3, ge=0)
    """The learning rate of its value head, which starts at zero."""
    weight_decay: float | None = Field(default=None, ge=0)
    """The critic's weight decay. By default, the policy's."""
    adam_betas: tuple[Beta, Beta] | None = None
    """The critic's Adam betas. By default, the policy's."""
    adam_epsilon: float | None = Field(default=None, gt=0)
    """The critic's Adam epsilon. By default, the policy's."""
    head: Literal["scalar", "hl_gauss"] = "scalar"
    """The kind of value head. `scalar` does regression on the return, and `hl_gauss` classification over 51 bins."""
    reward_range: tuple[float, float] | None = None
    """The range of returns that the bins of `hl_gauss` cover. By default, 0 to 1."""
    layers: int | None = Field(default=None, ge=1)
    """Build the critic from only this many of the model's first layers, which makes it cheaper. By default, all."""
    sees_logprobs: bool = False
    """Tell the value head how unlikely the tokens sampled so far were. In short episodes, that predicts failure."""
    train_attention: bool = False
    """Also train the critic's attention weights."""
    updates: int = Field(default=2, ge=1)
    """The number of critic updates in each step."""
    warmup_steps: int = Field(default=4, ge=0)
    """The number of steps at the start in which only the critic trains."""
    pretrained: Free[Input[Location | None]] = None
    """A folder from `atoll critic pretrain` to start from."""

    @model_validator(mode="after")
    def _range_needs_bins(self) -> Self:
        if self.reward_range and self.head != "hl_gauss":
            raise ValueError('reward_range has no effect unless head = "hl_gauss"')
        if self.reward_range and self.reward_range[0] >= self.reward_range[1]:
            raise ValueError("reward_range must be [low, high]")
        return self

    def adam(self, policy: Adam) -> Adam:
        return policy.updated(self.adam_betas, self.adam_epsilon, self.weight_decay)
