"""Decide whether a limit cut an episode short. Whatever marks or lists such episodes asks here.

A step's `limits` metric is wider. It counts every limit that was reached, so that a finding can compare the rewards of
the episodes that reached one with the rewards of the rest.
"""

from collections.abc import Mapping
from typing import Any


def cut_short(episode: Mapping[str, Any]) -> list[str]:
    """Return the limits that cut a stored episode short: its `stop`, and "reply" if a reply ended for lack of tokens.

    Using every allowed turn is how many tasks are meant to end. So for a root it does not count if only one turn was
    allowed, if the task itself set the number, or if the task was solved.
    """
    stop = episode["stop"]
    ended_as_meant = stop == "done"
    if stop == "turns" and not episode.get("parent"):
        ended_as_meant = _actions(episode) <= 1 or episode["success"] or used_its_tasks_turns(episode)
    limits = [] if ended_as_meant else [stop]
    if any(turn["used"] and turn["finish"] == "length" for turn in episode["turns"]):
        limits.append("reply")
    return limits


def used_its_tasks_turns(episode: Mapping[str, Any]) -> bool:
    """Return whether a stored episode ended at the `max_turns` of its task's row. A table may hold that as text."""
    allowed = str(episode.get("row", {}).get("max_turns")).strip().removesuffix(".0")
    return episode["stop"] == "turns" and allowed == str(_actions(episode))


def _actions(episode: Mapping[str, Any]) -> int:
    return sum(turn["used"] and turn["kind"] == "act" for turn in episode["turns"])
