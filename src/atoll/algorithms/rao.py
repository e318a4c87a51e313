"""RAO, recursive agent optimization: credit for a tree of episodes in which parents delegate to children.

    R = s + λ · mean(s of the direct children),  where s is an episode's own reward
    A = depth weight · (R − the mean R of the roots of the group's other trees)

The loss is PPO's, in `surrogate.py`.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import ClassVar, Literal, NamedTuple

from pydantic import Field

from atoll.algorithms.base import Algorithm
from atoll.algorithms.credit import Advantages, Credit, Groups, reward
from atoll.algorithms.trees import nodes
from atoll.core.explanation import explain
from atoll.core.records import Episode


class _Scores(NamedTuple):
    own: float
    of_children: list[float]

    def total(self, child_weight: float) -> float:
        return self.own + child_weight * fmean(self.of_children or [0])


def node_rewards(root: Episode, child_weight: float) -> dict[str, float]:
    """Return `R` for each episode of a tree."""
    return {id: scores.total(child_weight) for id, scores in _scores(root).items()}


def _scores(root: Episode) -> dict[str, _Scores]:
    """Return each episode's `s`, and its children's. A child that only shares the root's outcome adds nothing."""
    own_reward = {root.id: reward(root)}
    child_rewards: dict[str | None, list[float]] = {}  # by parent
    for child in root.descendants:
        own_reward[child.id] = reward(child)
        if child.info.get("judge") == "root":  # it has the root's grade, and shares what the root's turns earned too
            own_reward[child.id] += sum(turn.reward for turn in root.turns if turn.used)
        else:
            child_rewards.setdefault(child.parent, []).append(own_reward[child.id])
    return {node.id: _Scores(own_reward[node.id], child_rewards.get(node.id, [])) for node in root.tree}


def leave_root_out(group: Sequence[Episode], child_weight: float) -> dict[str, float]:
    """Return each episode's `R`, less the mean `R` of the other trees' roots."""
    trees = [(root, _scores(root)) for root in group]
    advantages: dict[str, float] = {}
    for root, scores in trees:
        others = [other_scores[other.id].total(child_weight) for other, other_scores in trees if other is not root]
        for node in root.tree:
            advantages[node.id] = _against_other_roots(node, scores[node.id], others, child_weight)
    return advantages


def _against_other_roots(node: Episode, scores: _Scores, others: list[float], child_weight: float) -> float:
    if not others:
        explain(node, "=", 0.0, "The group has no other rollout to compare with")
        return 0.0
    if scores.own != reward(node):
        explain(node, "+", scores.own - reward(node), "The rewards of the turns of the episode at the top of its tree")
    total = scores.total(child_weight)
    if scores.of_children:
        label = f"The mean reward of its sub-tasks, {fmean(scores.of_children):.3g}, times {child_weight:g}"
        explain(node, "+", total - scores.own, f"{label} (child_weight)")
    baseline = fmean(others)
    label = f"The mean of the group's other rollouts ({len(others)}), counting their sub-tasks too"
    explain(node, "-", baseline, label)
    return total - baseline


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
            label = f"The weight of depth {node.depth}, which makes the group's depths count alike"
            explain(node, "*", weights[node.depth], label)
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
