"""The `[learner]`, `[tinker]` and `[algorithm.critic]` tables."""

from typing import Literal, Self

from pydantic import Field, model_validator

from atoll.core.settings import Free, Input, Location, Settings


class LearnerSettings(Settings):
    """These change memory and speed, never the gradient."""

    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one forward pass, a shared prefix counted once, or up to a quarter more to keep a long one shared. By
    default 1,024 on a CPU, and 8,192 elsewhere."""
    gradient_checkpointing: bool | None = None
    """Compute layers again in the backward pass. By default, with `offload_activations` or past that size."""
    tensor_parallel: int = Field(default=1, ge=1)
    """Ranks that split each layer's matrices between them."""
    context_parallel: int = Field(default=1, ge=1)
    """Ranks that split each tree's tokens between them, for very long episodes."""
    offload_optimizer: bool = False
    """Keep master weights, gradients and Adam's state in the host's memory, and not the GPU's."""
    offload_activations: bool = False
    """Keep what the backward pass needs in the host's memory."""

    def budget(self, device: str) -> int:
        """The tokens in one rank's forward pass."""
        return self.micro_batch_tokens or (1024 if device == "cpu" else 8192)


class CriticSettings(Settings):
    lr: float = Field(default=5e-6, ge=0)
    """The learning rate of the critic's body."""
    head_lr: float = Field(default=1e-3, ge=0)
    """The learning rate of its value head, which starts at zero."""
    head: Literal["scalar", "hl_gauss"] = "scalar"
    """Regression on the return, or classification over 51 bins."""
    reward_range: tuple[float, float] | None = None
    """What the bins of `hl_gauss` span. By default, 0 to 1."""
    layers: int | None = Field(default=None, ge=1)
    """Build the critic from only this many of the model's first layers, which makes it cheaper. By default, all."""
    sees_logprobs: bool = False
    """Tell the value head how unlikely the tokens sampled so far were. In short episodes, that foretells failure."""
    train_attention: bool = False
    """Whether the critic's attention trains too."""
    updates: int = Field(default=2, ge=1)
    """Critic updates in each step."""
    warmup_steps: int = Field(default=4, ge=0)
    """Steps at the start in which only the critic trains."""
    pretrained: Free[Input[Location | None]] = None
    """A folder from `atoll critic pretrain` to start from."""

    @model_validator(mode="after")
    def _range_needs_bins(self) -> Self:
        if self.reward_range and self.head != "hl_gauss":
            raise ValueError('reward_range has no effect unless head = "hl_gauss"')
        if self.reward_range and self.reward_range[0] >= self.reward_range[1]:
            raise ValueError("reward_range must be [low, high]")
        return self
