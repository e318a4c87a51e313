"""The `rao` preset, and what delegation cannot go with."""

from functools import partial
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from atoll.agents.packaged import PackagedSettings
from atoll.core.records import Episode
from atoll.credit.advantages import Credit
from atoll.credit.trees import node_rewards, recursive
from atoll.run.config.algorithms import Algorithm

if TYPE_CHECKING:
    from atoll.run.config.recipe import Recipe


class Rao(Algorithm):
    name: Literal["rao"] = "rao"
    """The preset."""
    group_size: int = Field(default=8, ge=2)
    """Rollouts of each task."""
    child_weight: float = Field(default=0.4, ge=0)
    """RAO's λ: the share of its children's mean success that is added to an episode's own."""

    @property
    def redraws(self) -> bool:
        return True

    def rejects(self, group: list[Episode]) -> str | None:
        rewards = [node_rewards(root, self.child_weight)[root.id] for root in group]
        return "equal root rewards" if max(rewards) - min(rewards) < 1e-9 else None

    def _credit(self) -> Credit:
        return partial(recursive, child_weight=self.child_weight)


def check_delegation(recipe: "Recipe") -> None:
    """Raises `ValueError`."""
    if not recipe.agent.delegation:
        if isinstance(recipe.algorithm, Rao) and recipe.algorithm.child_weight != Rao().child_weight:
            raise ValueError("algorithm.child_weight has no effect without [agent.delegation]")
    elif recipe.with_critic:
        raise ValueError("agent.delegation cannot be used with a critic: choose rao, or a preset that compares groups")
    elif recipe.agent.kind == "builtin" and recipe.agent.max_turns == 1:
        raise ValueError("agent.delegation needs max_turns above 1, or no parent could read its children's answers")
    elif isinstance(recipe.agent, PackagedSettings):
        raise ValueError(f"agent.delegation has no effect: {recipe.agent.program.title} opens no children")
