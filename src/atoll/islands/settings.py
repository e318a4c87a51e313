"""The `[islands]` table."""

from pydantic import Field

from atoll.core.settings import Settings


class IslandSettings(Settings):
    count: int = Field(default=2, ge=1)
    """How many islands train together."""
