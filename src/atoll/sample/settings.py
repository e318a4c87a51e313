"""The `[sampling]` and `[sampler]` tables."""

from typing import Literal

from pydantic import Field

from atoll.core.settings import Location, Settings


class SamplingSettings(Settings):
    temperature: float = Field(default=1.0, ge=0.01)
    """Training samples from the whole distribution at this temperature."""
    max_tokens: int = Field(default=512, ge=1)
    """Tokens of one turn, at most."""
    episode_tokens: int | None = Field(default=None, ge=1)
    """Tokens sampled in one episode, at most."""
    context: int | None = Field(default=None, ge=16)
    """Prompt and reply of one turn together, at most. By default, the model's own limit."""
    cache_mb: int | None = Field(default=None, ge=1)
    """Size of the prefix cache. By default 1,024, or a quarter of a GPU's free memory. One sequence always fits."""


class SamplerSettings(Settings):
    kind: Literal["embedded", "vllm", "sglang"] = "embedded"
    """The engine."""
    replicas: int = Field(default=1, ge=1)
    """Copies of it that the run starts. An episode stays on one."""
    gpus: int = Field(default=1, ge=1)
    """GPUs of each replica, with tensor parallelism."""
    command: list[str] | None = Field(default=None, min_length=1)
    """The program that starts a server, if it lives in an environment of its own."""
    args: list[str] | None = None
    """More arguments for that program."""
    urls: list[str] | None = Field(default=None, min_length=1)
    """Servers that are running already, one for each replica."""
    transfer: Literal["disk", "collective"] = "disk"
    """How full weights reach a server: through files, or the engine's own broadcast from the learner."""
    folder: Location | None = None
    """Where those files are written. With `urls`, the servers must see it at the same path."""
    shares_gpu: bool = False
    """Take turns with the learner on its GPUs."""

    @property
    def count(self) -> int:
        return len(self.urls) if self.urls else self.replicas

    @property
    def gpus_needed(self) -> int:
        """By the servers that the run starts."""
        return 0 if self.kind == "embedded" or self.urls else self.replicas * self.gpus
