"""The `[cloud]` table."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from atoll.core.settings import Settings

# SkyPilot's resources that have a key of their own here.
OWN = {"infra": "providers", "ordered": "providers", "any_of": "providers", "accelerators": "gpus", "use_spot": "spot"}


class CloudSettings(Settings):
    providers: list[Annotated[str, Field(min_length=1)]] | None = Field(default=None, min_length=1)
    """Where to try, in order, such as `["k8s", "aws/us-east-1", "gcp"]`. By default, the cheapest that you can use."""
    gpus: str | None = Field(default=None, pattern=r"^[A-Za-z][\w.-]*(:[1-9]\d*)?$")
    """The GPUs of each node, such as `H100:8`. By default, none."""
    nodes: int = Field(default=1, ge=1)
    """Machines. More than one needs `[cluster]`."""
    spot: bool = False
    """Use spot machines. When one is taken away, the run resumes on another."""
    setup: str | None = None
    """Shell commands to run on each node once atoll is installed, such as `uv pip install sympy`."""
    resources: dict[str, Any] | None = None
    """More of SkyPilot's `resources`, such as `disk_size`, `cpus`, `memory` or `image_id`."""

    @field_validator("resources")
    @classmethod
    def _said_once(cls, resources: dict[str, Any] | None) -> dict[str, Any] | None:
        if twice := sorted(OWN.keys() & (resources or {})):
            raise ValueError(f"set cloud.{OWN[twice[0]]} in place of {twice[0]}")
        return resources

    @property
    def gpu_count(self) -> int:
        return self.nodes * int(self.gpus.partition(":")[2] or 1) if self.gpus else 0
