"""Review a finished group before it is trained on, and give credit to child episodes.

A rollout is a tree: a root episode, and the episodes to which it delegated. Without delegation, it is the root alone.
"""

import math
from collections.abc import Sequence
from typing import Protocol

from atoll.algorithms.credit import Advantages, Groups
from atoll.algorithms.explanations import mean_advantage
from atoll.core.errors import RunError, describe
from atoll.core.explanation import change_reward, explain
from atoll.core.records import Episode


class GroupHook(Protocol):
    def __call__(self, group: list[Episode], /) -> str | None:
        """Look at a task's graded root episodes. Return the reason to reject them all, or None to train on them."""


def nodes(groups: Groups) -> list[Episode]:
    """Return every episode of the groups: the roots and their descendants."""
    return [node for group in groups for root in group for node in root.tree]


def _has_finite_reward(episode: Episode) -> bool:
    return isinstance(episode.reward, int | float) and math.isfinite(episode.reward)


def defect(root: Episode) -> str | None:
    """Return why the root and its descendants are not a valid, graded tree, or None if they are."""
    by_id = {node.id: node for node in root.tree}
    if len(by_id) < len(root.tree):
        return "two episodes have the same id"
    if any(node.parent is None for node in root.descendants):
        return "it has two roots"
    if any(node.parent is not None and node.parent not in by_id for node in root.tree):
        return "it has an orphan"
    for node in root.tree:
        ancestor = node.parent
        depth = 0
        while ancestor is not None and depth < len(by_id):
            ancestor = by_id[ancestor].parent
            depth += 1
        if ancestor is not None:
            return "it has a cycle"
        if node.depth != depth:
            return "an episode has the wrong depth"
        if not _has_finite_reward(node):
            return "an episode has no finite reward"
    return None


def trainable(group: Sequence[Episode]) -> list[Episode]:
    """Return the graded roots that are not rejected. An invalid tree is rejected here, without its siblings."""
    for root in group:
        if root.status == "ok" and not root.rejected:
            problem = defect(root)
            if problem:
                root.rejected = f"invalid tree: {problem}"
    return [root for root in group if root.status == "ok" and not root.rejected]


def review(group: list[Episode], hooks: Sequence[GroupHook]) -> bool:
    """Mark what the hooks reject, each in turn, and return whether anything is left to train on."""
    for hook in hooks:
        if kept := trainable(group):
            reason = call_hook(hook, kept)
            for root in kept:
                root.rejected = root.rejected or reason
    kept = trainable(group)
    for root in group:
        root.dropped = "filtered" if root.rejected else None
    return bool(kept)


def call_hook(hook: GroupHook, group: list[Episode]) -> str | None:
    try:
        return hook(group)
    except (Exception, SystemExit) as error:
        raise RunError(f"the group hook failed: {describe(error)}") from error


def run_user_hook(hook: GroupHook, group: list[Episode]) -> str | None:
    """Call the user's hook, and check what it returned and what it changed."""
    before = [(node, node.reward) for node in nodes([group])]
    try:
        reason = _checked_hook(hook, group)
    except BaseException:
        for node, old in before:  # the run stops, and stores the episodes as they were graded
            node.reward = old
        raise
    for node, old in before:
        new = node.reward
        if new is not None and new != old and _has_finite_reward(node):
            node.reward = old
            change_reward(node, "=", new, "What the group hook changed it to")
    return reason


def _checked_hook(hook: GroupHook, group: list[Episode]) -> str | None:
    signed = [(root, root.reward) for root in group if "evidence" in root.info]
    reason = hook(list(group))
    if reason is not None and not (isinstance(reason, str) and reason):
        raise ValueError(f"it returned {reason!r:.80}, and not a reason or None")
    if not all(_has_finite_reward(root) for root in group):
        raise ValueError("it left a reward that is not a finite number")
    if any(root.reward != before for root, before in signed):
        raise ValueError("it changed a reward that the verifier signed: do that in algorithm.credit")
    return reason[:200] if reason else None


def with_inherited(advantages: Advantages, groups: Groups) -> Advantages:
    """Give each child that the credit function left out its root's advantage, or the mean if that is by token."""
    inherited: dict[str, float] = {}
    parents = [root for group in groups for root in group if root.descendants]
    for root in parents:
        mean = mean_advantage(advantages[root.id])
        for child in root.descendants:
            if child.id not in advantages:
                inherited[child.id] = mean
                explain(child, "=", mean, "The advantage of the episode at the top of its tree")
    return {**inherited, **advantages}
