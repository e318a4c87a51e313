"""Decide whether a limit cut an episode short. Whatever marks or lists such episodes asks here.

A step's `limits` metric is wider. It counts every limit that was reached, so that a finding can compare the rewards of
the episodes that reached one with the rewards of the rest.
"""

from collections.abc import Iterable, Mapping
from typing import Any


def cut_short(stop: str, success: bool, turns: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the limits that cut an episode short: its `stop`, and "reply" if a reply ended for lack of tokens.

    `turns` are its turns as they are stored, or the `vars` of each `Turn`. Using every allowed turn does not count if
    only one was allowed, or if the task was solved. The episode lost nothing then, and many tasks are meant to end so.
    """
    used = [turn for turn in turns if turn["used"]]
    actions = sum(turn["kind"] == "act" for turn in used)
    ended_as_meant = stop == "done" or (stop == "turns" and (actions <= 1 or success))
    limits = [] if ended_as_meant else [stop]
    if any(turn["finish"] == "length" for turn in used):
        limits.append("reply")
    return limits
