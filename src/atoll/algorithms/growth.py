"""Groups that grow until they have a signal, after Reinforce-Ada (arXiv 2510.04996).

A group in which every rollout fails with the same reward is doubled, again and again, until a reward differs. The
baseline comes from all of its rollouts, but only `group_size` of those with the common reward are trained, with weights
that make up for the others. With rewards of 0 and 1, the expected update is then a positive multiple of the gradient of
the task's pass rate, whenever the group stopped.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from atoll.algorithms.credit import Advantages, Credit, Groups, reward
from atoll.algorithms.followups import Work
from atoll.core.explanation import explain
from atoll.core.records import Episode


@dataclass(frozen=True)
class Growth:
    """The follow-up that adds rollouts to a group, up to `limit` in all."""

    limit: int
    more_rollouts: Callable[[list[Episode], int], Work]  # makes this many more episodes of the group

    def __call__(self, group: list[Episode]) -> Iterator[Work]:
        while len(group) < self.limit and may_yet_differ(group):
            yield self.more_rollouts(group, min(len(group), self.limit - len(group)))


def may_yet_differ(group: Sequence[Episode]) -> bool:
    """Return whether the group has no signal, and more rollouts are likely to try something new."""
    graded = [episode for episode in group if episode.status == "ok"]
    if len({reward(episode) for episode in graded}) != 1 or any(episode.success for episode in graded):
        return False
    # The share of rollouts that are unique estimates the chance that the next one is new (Good 1953).
    counts = Counter(tuple(turn.text for node in root.tree for turn in node.turns) for root in graded)
    return 1 in counts.values()


def with_thinning(groups: Groups, credit: Credit, size: int) -> Advantages:
    """Train on only `size` of a grown group's failures, with their advantages scaled up to stand for all of them.

    This saves the learner's time. The last ones are kept, since they had no part in the decision to grow.
    """
    advantages = dict(credit(groups))
    for group in groups:
        if not group[-1].extra:
            continue
        common = [root for root in group if reward(root) == reward(group[0])]
        kept = min(size, len(common))
        label = f"The group grew, and the last {kept} of its {len(common)} rollouts with this reward stand for them all"
        for place, root in enumerate(reversed(common)):
            factor = len(common) / kept if place < kept else 0.0
            for node in root.tree:
                if node.id in advantages:
                    advantages[node.id] = _times(advantages[node.id], factor)
                    explain(node, "*", factor, label)
    return advantages


def _times(advantage: float | Sequence[float], factor: float) -> float | list[float]:
    return [value * factor for value in advantage] if hasattr(advantage, "__iter__") else advantage * factor
