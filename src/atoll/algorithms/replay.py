"""Train a rare success again in the next steps, as in self-imitation learning (Oh et al. 2018).

One update seldom makes a rare success common, and meanwhile the updates for easier tasks make it rarer, until it is
never sampled again. So the best episode of a group in which at most half succeeded is trained in each of the next
`STEPS` steps, with the advantage that it had. That ends sooner if its family of tasks has a newer success.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from atoll.core.records import Episode

STEPS = 3
RARE = 0.5  # the highest pass rate of a group whose success is kept


class _Success(NamedTuple):
    pass_rate: float  # of its group
    step: int
    episode: Episode


class Replay:
    """Keeps the rare successes, of which a step gets at most `limit`.

    It reads only what a run stores of an episode, so a resume restores it by noting the last `STEPS` steps again.
    """

    def __init__(self, limit: int, family_of: Callable[[Episode], str]) -> None:
        self.limit = limit
        self.family_of = family_of
        self._by_family: dict[str, _Success] = {}

    def note(self, step: int, episodes: Iterable[Episode]) -> None:
        """Take in a step's episodes, once they have their advantages."""
        self._by_family = {family: kept for family, kept in self._by_family.items() if kept.step > step - STEPS}
        groups: dict[str, list[Episode]] = {}
        for episode in sorted(episodes, key=lambda episode: episode.id):
            if episode.status == "ok" and episode.parent is None and episode.hint is None:
                groups.setdefault(episode.group, []).append(episode)
        solved = [group for group in groups.values() if any(episode.success for episode in group)]
        for group in solved:
            self._by_family.pop(self.family_of(group[0]), None)
        for group in solved:
            pass_rate = fmean(episode.success for episode in group)
            rewarded = [episode for episode in group if _is_worth_repeating(episode)]
            if rewarded and pass_rate <= RARE:
                best = max(rewarded, key=lambda episode: (episode.advantage, -_sampled_tokens(episode)))
                self._by_family[self.family_of(best)] = _Success(pass_rate, step, _as_replayed(best))

    def choose(self, fresh: Iterable[Episode]) -> list[Episode]:
        """Return the episodes to train beside a step's `fresh` ones, the rarest first."""
        solved = {self.family_of(episode) for episode in fresh if episode.success and episode.hint is None}
        waiting = [kept for family, kept in self._by_family.items() if family not in solved]
        waiting.sort(key=lambda kept: (kept.pass_rate, -kept.step, kept.episode.id))
        return [kept.episode for kept in waiting[: self.limit]]


def _is_worth_repeating(episode: Episode) -> bool:
    return episode.success and (episode.advantage or 0) > 0 and not _was_cut_short(episode)


def _was_cut_short(episode: Episode) -> bool:
    """Such a reply succeeded in spite of how it went on, and repeating it would teach never to stop."""
    return any(turn.finish == "length" for turn in episode.turns)


def _sampled_tokens(episode: Episode) -> int:
    return sum(turn.completion_tokens for turn in episode.turns)


def _as_replayed(episode: Episode) -> Episode:
    """Drop what the old policy computed, and any children. The ratio is then 1, so that clipping never masks it."""
    turns = [replace(turn, logprobs=[], versions=[], experts=None) for turn in episode.turns]
    return replace(episode, turns=turns, descendants=[])
