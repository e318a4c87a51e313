"""The `[cloud]` table."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from atoll.core.settings import Settings

# SkyPilot's resources that have a key of their own in this table, each with that key.
RENAMED_RESOURCES = {
    "infra": "providers",
    "ordered": "providers",
    "any_of": "providers",
    "accelerators": "gpus",
    "use_spot": "spot",
}


class CloudSettings(Settings):
    providers: list[Annotated[str, Field(min_length=1)]] | None = Field(default=None, min_length=1)
    """Providers to try in order, such as `["k8s", "aws/us-east-1", "gcp"]`. By default, the cheapest you can use."""
    gpus: str | None = Field(default=None, pattern=r"^[A-Za-z][\w.-]*(:[1-9]\d*)?$")
    """The GPUs of each node, such as `H100:8`. By default, none."""
    nodes: int = Field(default=1, ge=1)
    """The number of machines. More than one needs `[cluster]`."""
    spot: bool = False
    """Use spot machines. When one is taken away, the run resumes on another."""
    setup: str | None = None
    """Shell commands to run on each node once atoll is installed, such as `uv pip install sympy`."""
    resources: dict[str, Any] | None = None
    """More of SkyPilot's `resources`, such as `cpus` or `image_id`. By default, `disk_size`, `memory` and
    `network_tier` are derived from the recipe."""

    @field_validator("resources")
    @classmethod
    def _refuse_renamed(cls, resources: dict[str, Any] | None) -> dict[str, Any] | None:
        for name in sorted(resources or {}):
            if name in RENAMED_RESOURCES:
                raise ValueError(f"set cloud.{RENAMED_RESOURCES[name]} in place of {name}")
        return resources

    @property
    def gpus_per_node(self) -> int:
        if not self.gpus:
            return 0
        _, _, count = self.gpus.partition(":")
        return int(count or 1)

    @property
    def gpu_count(self) -> int:
        """The GPUs of all the nodes together."""
        return self.nodes * self.gpus_per_node
