"""Train recent successes again, as in self-imitation learning (Oh et al. 2018).

A step draws only a few families of tasks. Its update can make the right answer to another family so rare that it is
never sampled again, and groups that always fail cannot bring it back. So each step also trains one recent success of
each of several families, starting with those that the policy now fails.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from atoll.algorithms.credit import EQUAL, reward
from atoll.core.records import Episode
from atoll.core.sampling import derive_seed

STEPS = 16  # a success is kept for this many steps
CHOICES = 4  # of a family's successes, only the latest few are replayed
FAILING = 0.5  # a family comes first if the pass rate of its latest group is at most this


class _Group(NamedTuple):
    step: int
    family: str
    pass_rate: float
    best: Episode | None  # None if it has no success that is worth repeating


class Replay:
    """Keeps the best success of each recent group. A step gets at most `limit` of them.

    It reads only what a run stores of an episode, so a resume restores it by noting the last `STEPS` steps again.
    """

    def __init__(self, limit: int, family_of: Callable[[Episode], str]) -> None:
        self.limit = limit
        self.family_of = family_of
        self._step = 0
        self._groups: list[_Group] = []  # oldest first

    def note(self, step: int, episodes: Iterable[Episode]) -> None:
        """Take in a step's episodes."""
        self._step = step
        self._groups = [group for group in self._groups if group.step > step - STEPS]
        by_group: dict[str, list[Episode]] = {}
        for episode in sorted(episodes, key=lambda episode: episode.id):
            # A group that was dropped for its equal rewards is the very sign that a family is forgotten.
            counts = not episode.dropped or episode.rejected == EQUAL
            if episode.status == "ok" and counts and episode.parent is None and episode.hint is None:
                by_group.setdefault(episode.group, []).append(episode)
        for group in by_group.values():
            pass_rate = fmean(episode.success for episode in group)
            self._groups.append(_Group(step, self.family_of(group[0]), pass_rate, _best_success(group)))

    def choose(self) -> list[Episode]:
        """Return the episodes to train in the step that was noted last. Ties are broken at random."""
        latest_rate = {group.family: group.pass_rate for group in self._groups}
        successes: dict[str, list[Episode]] = {}
        for group in self._groups:
            if group.best:
                successes.setdefault(group.family, []).append(group.best)
        families = sorted(successes, key=lambda family: (latest_rate[family] > FAILING, self._draw(family)))
        choices = [successes[family][-CHOICES:] for family in families[: self.limit]]
        return [min(episodes, key=lambda episode: self._draw(episode.id)) for episodes in choices]

    def _draw(self, name: str) -> int:
        return derive_seed(self._step, name)


def _best_success(group: list[Episode]) -> Episode | None:
    """Return the likeliest of the successes with the highest reward, in the form in which it is replayed."""
    successes = [episode for episode in group if episode.success and not _was_cut_short(episode)]
    if not successes:
        return None
    best = max(successes, key=lambda episode: (reward(episode), sum(sum(turn.logprobs) for turn in episode.turns)))
    # Without the old policy's log-probabilities the ratio is 1, so clipping never masks it.
    turns = [replace(turn, logprobs=[], versions=[], experts=None) for turn in best.turns]
    return replace(best, turns=turns, descendants=[])


def _was_cut_short(episode: Episode) -> bool:
    """Such a reply succeeded in spite of how it went on, and repeating it would teach never to stop."""
    return any(turn.finish == "length" for turn in episode.turns)
