"""RAO, recursive agent optimization: credit for a tree of episodes in which parents delegate to children.

    R = s + λ · mean(s of the direct children),  where s is an episode's own reward
    A = depth weight · (R − the mean R of the roots of the group's other trees)

The loss is PPO's, in `surrogate.py`.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Literal

from pydantic import Field

from atoll.algorithms.base import Algorithm
from atoll.algorithms.credit import Advantages, Credit, Groups, reward
from atoll.algorithms.trees import nodes
from atoll.core.records import Episode


def node_rewards(root: Episode, child_weight: float) -> dict[str, float]:
    """`R = s + λ · mean(s of the direct children)`. A child that only shares the root's outcome adds nothing."""
    judged: dict[str | None, list[float]] = {}
    own = {root.id: reward(root)}
    for child in root.descendants:
        own[child.id] = reward(child)
        if child.info.get("judge") == "root":  # it has the root's grade, and shares what the root's turns earned too
            own[child.id] += sum(turn.reward for turn in root.turns if turn.used)
        else:
            judged.setdefault(child.parent, []).append(own[child.id])
    return {node.id: own[node.id] + child_weight * fmean(judged.get(node.id, [0])) for node in root.tree}


def leave_root_out(group: Sequence[Episode], child_weight: float) -> dict[str, float]:
    """Each node's `R`, less the mean `R` of the other trees' roots."""
    rewards = [node_rewards(root, child_weight) for root in group]
    advantages: dict[str, float] = {}
    for root, own in zip(group, rewards, strict=True):
        others = [theirs[other.id] for other, theirs in zip(group, rewards, strict=True) if other is not root]
        advantages |= {id: value - fmean(others) if others else 0.0 for id, value in own.items()}
    return advantages


def depth_weights(group: Sequence[Episode]) -> dict[int, float]:
    """`(N / D) / N_d`, so that each of the D depths weighs the same, however many of the N nodes it has."""
    counts = Counter(node.depth for node in nodes([group]))
    return {depth: counts.total() / len(counts) / count for depth, count in counts.items()}


def recursive(groups: Groups, child_weight: float) -> Advantages:
    """RAO, recursive agent optimization: strict root leave-one-out, times the weight of the node's depth."""
    weighted: dict[str, float] = {}
    for group in groups:
        advantages, weights = leave_root_out(group, child_weight), depth_weights(group)
        weighted |= {node.id: weights[node.depth] * advantages[node.id] for node in nodes([group])}
    return weighted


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

    @property
    def weight_of_children(self) -> float:
        return self.child_weight

    def rejects(self, group: list[Episode]) -> str | None:
        rewards = [node_rewards(root, self.child_weight)[root.id] for root in group]
        return "equal root rewards" if max(rewards) - min(rewards) < 1e-9 else None

    def preset_credit(self, max_tokens: int) -> Credit:
        return partial(recursive, child_weight=self.child_weight)
