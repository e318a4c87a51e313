"""Tasks in Harbor's format, which Terminal-Bench 2 uses: a container to work in, and a verifier that grades it."""

from atoll.envs.harbor.settings import HarborSettings

__all__ = ["HarborSettings"]
