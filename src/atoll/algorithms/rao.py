"""RAO, recursive agent optimization: credit for a tree of episodes in which parents delegate to children.

    R = s + λ · mean(s of the direct children),  where s is an episode's own reward
    A = depth weight · (R − the mean R of the roots of the group's other trees)

The loss is PPO's, in `surrogate.py`.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import Field

from atoll.algorithms.base import Algorithm
from atoll.algorithms.credit import Advantages, Credit, Groups, reward
from atoll.algorithms.trees import nodes
from atoll.core.records import Episode


def node_rewards(root: Episode, child_weight: float) -> dict[str, float]:
    """Return `R` for each episode of a tree. A child that only shares the root's outcome adds nothing."""
    own_reward = {root.id: reward(root)}
    child_rewards: dict[str | None, list[float]] = {}  # by parent
    for child in root.descendants:
        own_reward[child.id] = reward(child)
        if child.info.get("judge") == "root":  # it has the root's grade, and shares what the root's turns earned too
            own_reward[child.id] += sum(turn.reward for turn in root.turns if turn.used)
        else:
            child_rewards.setdefault(child.parent, []).append(own_reward[child.id])
    return {node.id: own_reward[node.id] + child_weight * fmean(child_rewards.get(node.id, [0])) for node in root.tree}


def leave_root_out(group: Sequence[Episode], child_weight: float) -> dict[str, float]:
    """Return each episode's `R`, less the mean `R` of the other trees' roots."""
    trees = [(root, node_rewards(root, child_weight)) for root in group]
    advantages: dict[str, float] = {}
    for root, rewards in trees:
        others = [other_rewards[other.id] for other, other_rewards in trees if other is not root]
        for id, value in rewards.items():
            advantages[id] = value - fmean(others) if others else 0.0
    return advantages


def depth_weights(group: Sequence[Episode]) -> dict[int, float]:
    """Return `(N / D) / N_d` by depth, so that each of the D depths weighs the same, whatever its share of N nodes."""
    counts = Counter(node.depth for node in nodes([group]))
    return {depth: counts.total() / len(counts) / count for depth, count in counts.items()}


def recursive(groups: Groups, child_weight: float) -> Advantages:
    """Return RAO's advantages: `leave_root_out`, times the weight of each episode's depth."""
    weighted: dict[str, float] = {}
    for group in groups:
        advantages = leave_root_out(group, child_weight)
        weights = depth_weights(group)
        for node in nodes([group]):
            weighted[node.id] = weights[node.depth] * advantages[node.id]
    return weighted


class Rao(Algorithm):
    compares_across_tasks: ClassVar = False

    name: Literal["rao"] = "rao"
    """The preset."""
    group_size: int = Field(default=8, ge=2)
    """Rollouts of each task."""
    child_weight: float = Field(default=0.4, ge=0)
    """RAO's λ: the share of its children's mean success that is added to an episode's own."""

    @property
    def replaces_equal_groups(self) -> bool:
        return True

    @property
    def weight_of_children(self) -> float:
        return self.child_weight

    def rejects(self, group: list[Episode]) -> str | None:
        rewards = [node_rewards(root, self.child_weight)[root.id] for root in group]
        return "equal root rewards" if max(rewards) - min(rewards) < 1e-9 else None

    def preset_credit(self, max_tokens: int) -> Credit:
        return partial(recursive, child_weight=self.child_weight)
