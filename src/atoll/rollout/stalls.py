"""End training when group after group has nothing to train on, and say why."""

import math
from collections import Counter

from atoll.algorithms.credit import EQUAL
from atoll.core.errors import RunError
from atoll.core.records import Episode
from atoll.rollout.crashes import Crashes


class Mastered(Exception):
    """The tasks have nothing more to teach: group after group has equal rewards, and good ones."""


class StallDetector:
    """Keeps the groups that have failed or been filtered out since the last usable one."""

    def __init__(self, step_size: int, crashes: Crashes, has_minimums: bool) -> None:
        self._limit = max(16, 4 * step_size)
        self._crashes = crashes
        self._has_minimums = has_minimums
        self._groups: list[list[Episode]] = []

    def add(self, unusable_group: list[Episode]) -> None:
        self._groups.append(unusable_group)

    def reset(self) -> None:
        self._groups = []

    def is_stalled(self, version: int) -> bool:
        if len(self._groups) < self._limit:
            return False
        # Ending a run that may still learn is the worse mistake, so mastery takes more evidence than failure.
        return len(self._groups) >= 4 * self._limit or not self._looks_mastered(version)

    def error(self, version: int) -> Mastered | RunError:
        """Return the exception that ends a stalled run."""
        episodes = [episode for group in self._groups for episode in group]
        outcomes = Counter(_outcome(episode) for episode in episodes)
        summary = "; ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common(3))
        if self._has_minimums:
            envs = sorted({episode.env for episode in episodes})
            summary += f". They are of {', '.join(envs)}, and a step waits for each minimum"
        if self._looks_mastered(version):
            return Mastered(f"in {len(self._groups)} groups in a row, of {len(episodes)} episodes, {summary}")

        tracebacks = [episode.traceback for episode in episodes if episode.traceback]
        if tracebacks:
            summary += f"\n{tracebacks[0]}"
        return RunError(
            f"{len(self._groups)} groups in a row gave nothing to train on, as their episodes failed or were "
            f"rejected. Of {len(episodes)} episodes, {summary}"
        )

    def _looks_mastered(self, version: int) -> bool:
        mostly_equal = sum(group[0].rejected == EQUAL for group in self._groups) > len(self._groups) / 2
        any_good = any(self._is_good(episode) for group in self._groups for episode in group)
        return version > 0 and mostly_equal and any_good

    def _is_good(self, episode: Episode) -> bool:
        lowest = self._crashes.lowest.get(episode.env, math.inf)
        return episode.status == "ok" and (episode.success or (episode.reward or 0) > lowest)


def _outcome(episode: Episode) -> str:
    if episode.failure:
        return f"failed ({episode.failure}: {episode.detail})"
    if episode.crash:
        return f"crashed ({episode.crash}: {episode.detail})"
    return f"had reward {episode.reward or 0:g} ({episode.rejected})"
