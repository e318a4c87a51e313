"""Decide which tasks are rolled out, and which finished groups make the next step.

A synchronous run is the case `max_lag = 0`: only one step's groups are ever under way.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

from atoll.algorithms.credit import EQUAL
from atoll.algorithms.followups import Followup, Work
from atoll.core.errors import RunError, describe
from atoll.core.records import Episode
from atoll.rollout.crashes import Crashes
from atoll.rollout.pool import Job, Pool
from atoll.tasks.draw import Mixture


class Draw(NamedTuple):
    cursor: int  # its place in the order of tasks
    attempt: int = 0  # how often it went stale before

    @classmethod
    def first(cls, pile: int, cursors: list[int]) -> "Draw":
        """Of a pile's next task. `cursors` counts such draws from each pile, and is moved on."""
        cursors[pile] += 1
        return cls((cursors[pile] - 1) * len(cursors) + pile)


@dataclass
class Account:
    """Tasks so far. Those drawn and not counted here are pending."""

    drawn: int = 0
    trained: int = 0
    filtered: int = 0
    failed: int = 0
    stale: int = 0


@dataclass
class Batch:
    groups: list[list[Episode]]  # to train: the graded roots of each
    episodes: list[Episode]  # to store: those, and all that failed or were dropped since the last batch
    # As they stood when it was taken, since rollouts go on: what a checkpoint keeps, and what the tape says.
    state: dict[str, Any]
    account: dict[str, int] = field(default_factory=dict)


class Mastered(Exception):
    """Training has left the tasks with nothing more to teach: group after group has equal rewards, and good ones."""

    def __init__(self, rewards: str, episodes: list[Episode]) -> None:
        super().__init__(rewards)
        self.episodes = episodes  # those that were dropped since the last step


@dataclass(eq=False)
class _Group:
    draw: Draw
    launched: int  # the policy version at the time
    jobs: dict[Job, Episode | None] = field(default_factory=dict)
    work: Iterator[Work] = field(default_factory=lambda: iter(()))  # what is left to do
    episodes: list[Episode] = field(default_factory=list)
    done: bool = False
    _oldest: int | None = None  # kept once it is done, since a large step asks again at every change

    def oldest(self, default: int) -> int:
        if self._oldest is not None:
            return self._oldest
        found = min((e.oldest_version for e in self.episodes if e.oldest_version is not None), default=None)
        self._oldest = found if self.done else None
        return default if found is None else found


class Scheduler:
    """`plan` gives the episodes of a draw, each with the coroutine function that fills it in.

    A finished group goes through `followups`, and is pending until they end. Then `review` says whether to train on it.
    """

    def __init__(
        self,
        plan: Callable[[Draw], list[tuple[Episode, Callable[[], Any]]]],
        pool: Pool,
        *,
        size: int,
        max_lag: int,
        steps: int,
        publish_every: int = 1,
        followups: Sequence[Followup] = (),
        review: Callable[[list[Episode]], bool] = lambda group: True,
        repeatable: bool = False,
        mixture: Mixture | None = None,
        child_weight: float = 0.0,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.plan, self.pool, self.size, self.max_lag, self.steps = plan, pool, size, max_lag, steps
        self.followups, self.review, self.mixture = followups, review, mixture or Mixture(size)
        self._patience = max(16, 4 * size)  # groups in a row with nothing to train on
        # To repeat, groups go on together and in order. Else timing would decide whose new rollouts queue first.
        self._together = repeatable and bool(followups)
        self._error: RunError | None = None
        # The sampler's weights may be this much older than the learner's, which leaves less of the lag to wait in.
        self._ahead = max_lag - (publish_every - 1)
        state = state or {"cursors": [0] * len(self.mixture.weights), "account": {}, "pending": [], "again": []}
        self._cursors: list[int] = list(state["cursors"])  # first draws from each pile
        self.account = Account(**state["account"])
        self._crashes = Crashes(state.get("lowest"), child_weight)
        self._resumed = [Draw(*draw) for draw in state["pending"]]  # drawn before a restart, and not yet launched
        self._again = [Draw(*draw) for draw in state["again"]]  # went stale, and to be drawn again first
        self._groups: list[_Group] = []
        self._taken = 0  # groups that the learner has now
        self._dropped: list[Episode] = []
        self._streak: list[list[Episode]] = []  # groups failed or filtered since the last good one
        self._version = 0
        self._changed = asyncio.Event()

    def _state(self) -> dict[str, Any]:
        pending = [group.draw for group in self._groups] + self._resumed
        return {
            "cursors": [*self._cursors],
            "account": vars(self.account).copy(),
            "pending": pending,
            "again": [*self._again],
            "lowest": self._crashes.lowest,
        }

    def tally(self) -> dict[str, int]:
        return {**vars(self.account), "pending": len(self._groups) + len(self._resumed)}

    async def take(self, version: int) -> Batch:
        """The groups for the step from `version`, the longest waiting first. Rollouts go on after it returns."""
        self._version, self._taken = version, 0
        while True:
            self._changed.clear()
            self.pool.check()
            if self._error:
                raise self._error
            self._give_up_if_stuck()
            for group in [g for g in self._groups if g.oldest(version) < version - self.max_lag]:
                self._drop_stale(group)
            self._fill()
            ready = [g for g in self._groups if g.done]
            # A second attempt is waited for, or a slow task could go stale for ever and never be trained.
            owed = [g for g in self._groups if g.draw.attempt and g.launched <= version - self._ahead]
            if len(ready) >= self.size and not self._short(ready) and all(g.done for g in owed[: self.size]):
                if self._any_never_graded(ready):
                    continue
                break
            await self._changed.wait()
        ready.sort(key=lambda g: (g not in owed, g.oldest(version), g.draw))
        chosen = sorted((ready[n] for n in self.mixture.choose([g.draw.cursor for g in ready])), key=lambda g: g.draw)
        taken = set(chosen)
        self._groups = [group for group in self._groups if group not in taken]
        self._taken, self.account.trained = len(chosen), self.account.trained + len(chosen)
        dropped, self._dropped = sorted(self._dropped, key=lambda episode: episode.id), []
        graded = [[e for e in group.episodes if e.status == "ok" and not e.dropped] for group in chosen]
        episodes = [episode for group in chosen for episode in group.episodes] + dropped
        self._crashes.rank(episodes)  # a critic, or a baseline over the step, compares across groups
        return Batch(graded, episodes, self._state(), self.tally())

    def _any_never_graded(self, ready: list[_Group]) -> bool:
        """Drop the crashed groups of environments that have yet to grade an episode, so that others are drawn.

        No step is then spent on a grader that never works, and a weak policy has many tries at its first usable reply.
        """
        self._crashes.learn(chain(self._dropped, *(group.episodes for group in ready)))
        broken = [group for group in ready if self._crashes.never_graded(group.episodes)]
        for group in broken:
            self.account.filtered += 1
            for episode in self._drop(group, "filtered"):
                episode.rejected = "every episode so far has crashed"
        return bool(broken)

    def close(self) -> None:
        """Abort what is under way. It stays pending."""
        self.steps = 0
        self.pool.cancel([job for group in self._groups for job in group.jobs])

    def _fill(self) -> None:
        # Back-pressure: start nothing that would wait for more than `max_lag` steps, or beyond the last step.
        window = self.size * min(self._ahead + 1, self.steps - self._version) - self._taken
        while window > 0 and self.pool.has_room and not self._out_of_patience():
            if len(self._groups) >= window and not self._short(self._groups):  # a minimum is met even in a full window
                break
            group = _Group(self._draw(), self._version)
            self._groups.append(group)
            group.work = chain(*(followup(group.episodes) for followup in self.followups))
            self._submit(group, self.plan(group.draw))

    def _submit(self, group: _Group, work: Work) -> None:
        for episode, play in work:
            group.episodes += [episode] if episode else []
            group.jobs[self.pool.submit(play, partial(self._finished, group))] = episode

    def _draw(self) -> Draw:
        if self._resumed:
            return self._resumed.pop(0)
        self.account.drawn += 1
        short = self._short(self._groups)
        for draw in self._again:
            if not short or self.mixture.pile(draw.cursor) in short:
                self._again.remove(draw)
                return draw
        return Draw.first(short[0] if short else self.mixture.due(self._cursors), self._cursors)

    def _short(self, groups: list[_Group]) -> list[int]:
        return self.mixture.short(group.draw.cursor for group in groups)

    def _finished(self, group: _Group) -> None:
        due = [each for each in (self._groups if self._together else [group]) if not each.done]
        if self.steps and all(job.finished for each in due for job in each.jobs):
            for each in due:
                try:
                    self._go_on(each)
                except RunError as error:  # this runs in a callback, where nobody would hear it
                    self._error = error
        self._fill()
        self._changed.set()

    def _go_on(self, group: _Group) -> None:
        self._crashes.rank(group.episodes)
        try:
            work = next(filter(None, group.work), None)
        except Exception as error:
            raise RunError(f"revising a group failed: {describe(error)}") from error
        if work:
            self._submit(group, work)
        elif not any(episode.status == "ok" for episode in group.episodes):
            self.account.failed += 1
            self._streak.append(self._drop(group, None))
        elif not self.review(group.episodes):
            self.account.filtered += 1
            self._streak.append(self._drop(group, "filtered"))
        else:
            group.done, self._streak = True, []

    def _drop_stale(self, group: _Group) -> None:
        self.account.stale += 1
        self._again.append(Draw(group.draw.cursor, group.draw.attempt + 1))
        self._drop(group, "stale")
        for job, episode in group.jobs.items():
            if episode and not job.finished:
                episode.status = "aborted"
        self.pool.cancel(group.jobs)

    def _drop(self, group: _Group, why: Literal["stale", "filtered"] | None) -> list[Episode]:
        self._groups.remove(group)
        group.done = True
        for episode in group.episodes:
            episode.dropped = why
        self._dropped += group.episodes
        return group.episodes

    def _out_of_patience(self) -> bool:
        # Ending a run that may still learn is the worse mistake, so mastery takes more evidence than failure.
        return len(self._streak) >= self._patience and (len(self._streak) >= 4 * self._patience or not self._mastered())

    def _mastered(self) -> bool:
        episodes = [episode for group in self._streak for episode in group if episode.status == "ok"]
        equal = sum(group[0].rejected == EQUAL for group in self._streak) > len(self._streak) / 2
        lowest = self._crashes.lowest
        good = any(each.success or (each.reward or 0) > lowest.get(each.env, math.inf) for each in episodes)
        return self._version > 0 and equal and good

    def _give_up_if_stuck(self) -> None:
        # Failures come back sooner than successes, so wait for the groups that are still running.
        if not self._out_of_patience() or not all(group.done for group in self._groups):
            return
        episodes = [episode for group in self._streak for episode in group]
        outcomes = Counter(map(_outcome, episodes))
        told = "; ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common(3))
        envs = sorted({episode.env for episode in episodes})
        told += f". They are of {', '.join(envs)}, and a step waits for each minimum" * bool(any(self.mixture.minimums))
        if self._mastered():
            told = f"in {len(self._streak)} groups in a row, of {len(episodes)} episodes, {told}"
            raise Mastered(told, sorted(self._dropped, key=lambda episode: episode.id))
        if traced := next((episode for episode in episodes if episode.traceback), None):
            told += f"\n{traced.traceback}"
        raise RunError(
            f"{len(self._streak)} groups in a row gave nothing to train on, as their episodes failed or were "
            f"rejected. Of {len(episodes)} episodes, {told}"
        )


def _outcome(episode: Episode) -> str:
    if episode.failure:
        return f"failed ({episode.failure}: {episode.detail})"
    if episode.crash:
        return f"crashed ({episode.crash}: {episode.detail})"
    return f"had reward {episode.reward or 0:g} ({episode.rejected})"
