"""The `[cluster]` table."""

from pydantic import Field

from atoll.core.settings import LocalPath, Settings


class ClusterSettings(Settings):
    address: str | None = Field(default=None, min_length=1)
    """A running Ray cluster: `auto`, or its head's `host:port`. By default, the run starts one on this machine."""
    learner_ranks: int = Field(default=1, ge=1)
    """Processes that the learner is sharded over, with a GPU each if there are GPUs."""
    rollout_workers: int = Field(default=1, ge=1)
    """Processes that run the agent and the environments. They share `concurrency`."""
    files: list[LocalPath] | None = None
    """Files and folders that your code opens, to copy to the nodes along with it."""
