"""Credit for trees of episodes, and the review of a whole group before it is flattened into samples."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Protocol

from atoll.algorithms.credit import Advantages, Groups
from atoll.core.errors import RunError, describe
from atoll.core.records import Episode


class GroupHook(Protocol):
    def __call__(self, group: list[Episode], /) -> str | None:
        """Gets a task's graded root episodes. Return the reason to reject them all, or None to train on them."""


def nodes(groups: Groups) -> list[Episode]:
    return [node for group in groups for root in group for node in root.tree]


def _graded(episode: Episode) -> bool:
    return isinstance(episode.reward, int | float) and math.isfinite(episode.reward)


def defect(root: Episode) -> str | None:
    """What keeps the root and its descendants from being a graded tree."""
    known = {node.id: node for node in root.tree}
    if len(known) < len(root.tree):
        return "two episodes have the same id"
    if any(node.parent is None for node in root.descendants):
        return "it has two roots"
    if any(node.parent is not None and node.parent not in known for node in root.tree):
        return "it has an orphan"
    for node in root.tree:
        above, depth = node.parent, 0
        while above is not None and depth < len(known):
            above, depth = known[above].parent, depth + 1
        if above is not None:
            return "it has a cycle"
        if node.depth != depth:
            return "an episode has the wrong depth"
        if not _graded(node):
            return "an episode has no finite reward"
    return None


def trainable(group: Sequence[Episode]) -> list[Episode]:
    """The graded roots that are not rejected. An invalid tree is rejected here, alone."""
    for root in group:
        if root.status == "ok" and not root.rejected and (why := defect(root)):
            root.rejected = f"invalid tree: {why}"
    return [root for root in group if root.status == "ok" and not root.rejected]


def review(group: list[Episode], hooks: Sequence[GroupHook]) -> bool:
    """Mark what the hooks reject, each in turn, and say whether anything is left to train on."""
    for hook in hooks:
        if kept := trainable(group):
            reason = ask(hook, kept)
            for root in kept:
                root.rejected = root.rejected or reason
    kept = trainable(group)
    for root in group:
        root.dropped = "filtered" if root.rejected else None
    return bool(kept)


def ask(hook: GroupHook, group: list[Episode]) -> str | None:
    try:
        return hook(group)
    except (Exception, SystemExit) as error:
        raise RunError(f"the group hook failed: {describe(error)}") from error


def run_hook(hook: GroupHook, group: list[Episode]) -> str | None:
    """The user's, with a check of what it did."""
    signed = [(root, root.reward) for root in group if "evidence" in root.info]
    reason = hook(list(group))
    if reason is not None and not (isinstance(reason, str) and reason):
        raise ValueError(f"it returned {reason!r:.80}, and not a reason or None")
    if not all(map(_graded, group)):
        raise ValueError("it left a reward that is not a finite number")
    if any(root.reward != before for root, before in signed):
        raise ValueError("it changed a reward that the verifier signed: do that in algorithm.credit")
    return reason and reason[:200]


def inherited(advantages: Advantages, groups: Groups) -> Advantages:
    """A child that the credit function left out takes its root's advantage: the mean, if that is by token."""
    shared: dict[str, float] = {}
    for root in (root for group in groups for root in group if root.descendants):
        own = advantages[root.id]
        mean = fmean([*own] or [0.0]) if hasattr(own, "__iter__") else own
        shared |= {child.id: mean for child in root.descendants}
    return {**shared, **advantages}
