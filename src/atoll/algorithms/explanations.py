"""Store on each episode the way from its reward to its advantage, and which of its turns are not trained.

A credit function says what it does with `explain`. That is checked here against what it returned, so the stored way
always ends at the advantage that was trained on, whatever the function is.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from atoll.core.explanation import operation, result_of
from atoll.core.records import Episode, Operation

UNEXPLAINED = "What the credit function returned"
NOT_ACCOUNTED_FOR = "What the credit function returned, which the lines above do not lead to"
BAD_CALL = "A reply with a tool call that could not be run gets no positive advantage"
CUT_SHORT = "A reply that was cut short, or had a tool call that could not be run, gets no positive advantage"


def mean_advantage(advantage: float | Sequence[float]) -> float:
    """Return the mean of what a credit function gave an episode, which is one number, or one for each token."""
    if not hasattr(advantage, "__iter__"):
        return float(advantage)
    return fmean([float(each) for each in advantage] or [0.0])


def attach_explanation(
    episode: Episode, trained: Episode, explained: Sequence[Operation], returned: float, caps_truncated: bool = False
) -> None:
    """Set `advantage_from` and `untrained_turns` on an episode that has its `advantage`.

    `trained` is the view of it that the credit function saw, and `returned` is the mean of what that gave it.
    """
    has_tokens = [turn.used and bool(turn.completion_ids) for turn in trained.turns]
    episode.untrained_turns = [index for index, is_trained in enumerate(has_tokens) if not is_trained]
    if episode.advantage is None or not any(has_tokens):
        return
    way = [*_start(trained), *explained]
    if not _leads_to(way, returned):
        way.append(operation("=", returned, NOT_ACCOUNTED_FOR if explained else UNEXPLAINED))
    if not _leads_to(way, episode.advantage):
        way.append(operation("=", episode.advantage, CUT_SHORT if caps_truncated else BAD_CALL))
    episode.advantage_from = way


def mark_untrained(roots: Sequence[Episode], reason: str) -> None:
    """Record why the policy did not learn from these episodes, unless they had failed or been dropped anyway."""
    for root in roots:
        if root.status == "ok" and not root.dropped:
            for node in root.tree:
                node.untrained = reason


def _start(episode: Episode) -> list[Operation]:
    if episode.reward is None:  # it was read from a file
        return []
    start = [operation("=", episode.reward, "The reward")]
    of_turns = sum(turn.reward for turn in episode.turns if turn.used)
    if of_turns:
        start.append(operation("+", of_turns, "The rewards of its turns"))
    return start


def _leads_to(way: Sequence[Operation], wanted: float) -> bool:
    # The tolerance allows for a credit function that computes in 32 bits.
    return bool(way) and math.isclose(result_of(way), wanted, rel_tol=1e-5, abs_tol=1e-6)
