"""The `[sampling]` table."""

from pydantic import Field

from atoll.core.settings import Settings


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
