"""The `[cloud]` table."""

from atoll.core.settings import Settings


class CloudSettings(Settings):
    pass
