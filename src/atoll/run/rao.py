"""The `rao` preset."""

from functools import partial
from typing import Literal

from pydantic import Field

from atoll.core.records import Episode
from atoll.credit.advantages import Credit
from atoll.credit.trees import node_rewards, recursive
from atoll.run.algorithms import Algorithm


class Rao(Algorithm):
    name: Literal["rao"] = "rao"
    """The preset."""
    group_size: int = Field(default=8, ge=2)
    """Rollouts of each task."""
    child_weight: float = Field(default=0.4, ge=0)
    """RAO's λ: the share of its children's mean success that is added to an episode's own."""

    def rejects(self, group: list[Episode]) -> str | None:
        rewards = [node_rewards(root, self.child_weight)[root.id] for root in group]
        return "equal root rewards" if max(rewards) - min(rewards) < 1e-9 else None

    def _credit(self) -> Credit:
        return partial(recursive, child_weight=self.child_weight)
