"""Decide which tasks are rolled out, and which finished groups make the next training step.

A task is drawn, and its group of episodes is queued in the pool. When they have all ended, the group goes through any
follow-ups (hints, a judge), and is then reviewed. Each draw ends in one of four ways:

    trained    `take` returned it as a part of a step
    filtered   the review rejected it, as when all its rewards are equal
    failed     none of its episodes has a reward
    stale      its tokens became older than `max_lag` steps, so the task is drawn again

A synchronous run is the case `max_lag = 0`: only one step's groups are ever under way.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

from atoll.algorithms.followups import Followup, Work
from atoll.core.errors import RunError, describe
from atoll.core.records import Episode
from atoll.rollout.crashes import Crashes
from atoll.rollout.pool import Job, Pool
from atoll.rollout.stalls import StallDetector
from atoll.tasks.curriculum import Curriculum
from atoll.tasks.draw import Mixture

Meanwhile = Callable[[list[list[Episode]]], Awaitable[None]]


class Draw(NamedTuple):
    """One drawing of a training task."""

    cursor: int  # its place in the order of tasks: see `tasks/draw.py`
    attempt: int = 0  # how often it went stale before

    @classmethod
    def next_from(cls, task_set: int, drawn: list[int]) -> "Draw":
        """Draw the next task of a set, and count it in `drawn`, which has the number drawn from each set."""
        cursor = drawn[task_set] * len(drawn) + task_set
        drawn[task_set] += 1
        return cls(cursor)


@dataclass
class Account:
    """Counts the draws so far by how they ended. Those that have not ended yet are pending."""

    drawn: int = 0
    trained: int = 0
    filtered: int = 0
    failed: int = 0
    stale: int = 0


@dataclass
class Batch:
    """The episodes of one step. `state` and `account` are snapshots, since rollouts go on while it is trained."""

    groups: list[list[Episode]]  # to train on: the graded root episodes of each task
    episodes: list[Episode]  # to store: those, and all that failed or were dropped since the last batch
    state: dict[str, Any]  # what a resume needs in order to go on after this batch
    account: dict[str, int] = field(default_factory=dict)  # for the event log


@dataclass(eq=False)
class _Group:
    """The episodes of one draw, from their start until they are trained on or dropped."""

    draw: Draw
    start_version: int  # of the policy when the group was started
    episodes: list[Episode] = field(default_factory=list)
    jobs: dict[Job, Episode | None] = field(default_factory=dict)  # a follow-up's job may have no episode
    followup_work: Iterator[Work] = field(default_factory=lambda: iter(()))  # not yet submitted
    done: bool = False
    _oldest_version: int | None = None  # cached once it is done, since a large step asks again at every change

    @property
    def graded(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.status == "ok" and not episode.dropped]

    @property
    def pass_rate(self) -> float:
        successes = [episode.success for episode in self.episodes if episode.status == "ok" and episode.hint is None]
        return sum(successes) / max(1, len(successes))

    def oldest_version(self, default: int) -> int:
        """Return the oldest policy version that sampled one of its tokens, or `default` if it has none yet."""
        if self._oldest_version is not None:
            return self._oldest_version
        versions = [episode.oldest_version for episode in self.episodes]
        oldest = min((version for version in versions if version is not None), default=None)
        if self.done:
            self._oldest_version = oldest
        return default if oldest is None else oldest


class Scheduler:
    """Keeps the pool busy with groups of episodes, and returns `size` finished groups for each step.

    `make_group` returns the episodes of a draw, each with the coroutine function that runs it. `review` returns whether
    to train on a finished group. `state` is that of the last batch before a resume.
    """

    def __init__(
        self,
        make_group: Callable[[Draw], Work],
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
        curriculum: Curriculum | None = None,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.make_group = make_group
        self.pool = pool
        self.size = size
        self.max_lag = max_lag
        self.steps = steps
        self.followups = followups
        self.review = review
        self.mixture = mixture or Mixture(size)
        # The sampler's weights may be `publish_every - 1` steps old, which leaves less of the lag for waiting.
        self._steps_ahead = max_lag - (publish_every - 1)
        # In a repeatable run, groups advance together and in order. Else timing would decide whose hints queue first.
        self._advance_together = repeatable and bool(followups)

        state = state or {"cursors": [0] * len(self.mixture.weights), "account": {}, "pending": [], "again": []}
        self.account = Account(**state["account"])
        self._drawn_by_set: list[int] = list(state["cursors"])  # first attempts only
        self._resumed_draws = [Draw(*draw) for draw in state["pending"]]  # under way at the checkpoint; not yet started
        self._stale_draws = [Draw(*draw) for draw in state["again"]]  # these come before any new task
        self._curriculum = curriculum
        self._pass_rates: list[tuple[Draw, float]] = []  # of the groups that were filtered out since the last batch
        self._crashes = Crashes(state.get("lowest"), child_weight)

        self._version = 0  # of the policy that the next step starts from
        self._groups: list[_Group] = []  # running, or finished and waiting for a step
        self._in_training = 0  # how many groups the learner has now
        self._dropped: list[Episode] = []  # since the last batch
        self._stalls = StallDetector(size, self._crashes, has_minimums=any(self.mixture.minimums))
        self._error: RunError | None = None
        self._changed = asyncio.Event()

    async def take(self, version: int, meanwhile: Meanwhile | None = None) -> Batch:
        """Wait for the batch of the step that starts from policy `version`. Rollouts go on after this returns.

        While some groups are missing, `meanwhile` is called again and again with those that have finished.
        Raises `Mastered` or `RunError` if too many groups in a row have nothing to train on.
        """
        self._version = version
        self._in_training = 0
        while True:
            self._changed.clear()
            self._raise_if_stuck()
            self._drop_stale_groups()
            self._start_groups()
            ready = [group for group in self._groups if group.done]
            if not self._can_make_step(ready):
                if meanwhile:
                    await meanwhile([group.graded for group in ready])
                await self._changed.wait()
                continue
            broken = self._crashed_before_any_grade(ready)
            if not broken:
                return self._make_batch(ready)
            for group in broken:
                self._drop_crashed(group)

    def tally(self) -> dict[str, int]:
        """Return the account, with the number of pending draws."""
        return {**asdict(self.account), "pending": len(self._groups) + len(self._resumed_draws)}

    def unbatched(self) -> list[Episode]:
        """Return the episodes that have ended and that no batch has had, for a run that ends before the next."""
        ended = [episode for group in self._groups for job, episode in group.jobs.items() if episode and job.finished]
        return sorted(self._dropped + ended, key=lambda episode: episode.id)

    def close(self) -> None:
        """Abort the groups that are under way. They still count as pending."""
        self.steps = 0
        self.pool.cancel([job for group in self._groups for job in group.jobs])

    # Starting groups

    def _start_groups(self) -> None:
        # Start nothing that would wait for more than `max_lag` steps, or that would come after the last step.
        steps_to_fill = min(self._steps_ahead + 1, self.steps - self._version)
        capacity = self.size * steps_to_fill - self._in_training
        while capacity > 0 and self.pool.has_room and not self._stalls.is_stalled(self._version):
            # An environment's minimum is met even if that takes more groups than the capacity.
            if len(self._groups) >= capacity and not self._sets_below_minimum(self._groups):
                break
            group = _Group(self._next_draw(), self._version)
            self._groups.append(group)
            group.followup_work = chain(*(followup(group.episodes) for followup in self.followups))
            self._submit(group, self.make_group(group.draw))

    def _next_draw(self) -> Draw:
        if self._resumed_draws:
            return self._resumed_draws.pop(0)
        self.account.drawn += 1
        needed_sets = self._sets_below_minimum(self._groups)
        for draw in self._stale_draws:
            if not needed_sets or self.mixture.set_of(draw.cursor) in needed_sets:
                self._stale_draws.remove(draw)
                return draw
        task_set = needed_sets[0] if needed_sets else self.mixture.furthest_behind(self._drawn_by_set)
        draw = Draw.next_from(task_set, self._drawn_by_set)
        while self._curriculum and self._curriculum.skips(draw.cursor):
            draw = Draw.next_from(task_set, self._drawn_by_set)
        return draw

    def _sets_below_minimum(self, groups: list[_Group]) -> list[int]:
        return self.mixture.below_minimum(group.draw.cursor for group in groups)

    def _submit(self, group: _Group, work: Work) -> None:
        for episode, run in work:
            if episode:
                group.episodes.append(episode)
            job = self.pool.submit(run, partial(self._on_job_end, group))
            group.jobs[job] = episode

    # Finishing groups

    def _on_job_end(self, group: _Group) -> None:
        candidates = self._groups if self._advance_together else [group]
        unfinished = [candidate for candidate in candidates if not candidate.done]
        if self.steps and all(job.finished for candidate in unfinished for job in candidate.jobs):
            for candidate in unfinished:
                try:
                    self._advance(candidate)
                except RunError as error:
                    self._error = error  # `take` raises it, since nobody would see an exception in this callback
        self._start_groups()
        self._changed.set()

    def _advance(self, group: _Group) -> None:
        """Start the next follow-up of a group whose jobs have all finished. If none is left, keep or drop the group."""
        self._crashes.lower_rewards(group.episodes)
        try:
            work = next((work for work in group.followup_work if work), None)
        except Exception as error:
            raise RunError(f"hinting or judging a group failed: {describe(error)}") from error
        if work:
            self._submit(group, work)
        elif not any(episode.status == "ok" for episode in group.episodes):
            self.account.failed += 1
            self._drop(group, None)
            self._stalls.add(group.episodes)
        elif not self.review(group.episodes):
            self.account.filtered += 1
            self._pass_rates.append((group.draw, group.pass_rate))
            self._drop(group, "filtered")
            self._stalls.add(group.episodes)
        else:
            group.done = True
            self._stalls.reset()

    # Making a step

    def _can_make_step(self, ready: list[_Group]) -> bool:
        if len(ready) < self.size or self._sets_below_minimum(ready):
            return False
        # A second attempt is waited for, or a slow task could go stale for ever and never be trained on.
        return all(group.done for group in self._urgent_retries()[: self.size])

    def _urgent_retries(self) -> list[_Group]:
        """Return the groups that went stale before, and may do so again unless this step takes them."""
        last_chance = self._version - self._steps_ahead
        return [group for group in self._groups if group.draw.attempt and group.start_version <= last_chance]

    def _make_batch(self, ready: list[_Group]) -> Batch:
        # Urgent retries come first, and then the groups that have waited longest.
        urgent = self._urgent_retries()
        ready = sorted(ready, key=lambda group: (group not in urgent, group.oldest_version(self._version), group.draw))
        indices = self.mixture.choose([group.draw.cursor for group in ready])
        taken = {ready[index] for index in indices}
        chosen = sorted((ready[index] for index in indices), key=lambda group: group.draw)
        self._groups = [group for group in self._groups if group not in taken]
        self._in_training = len(chosen)
        self.account.trained += len(chosen)
        if self._curriculum:
            for draw, pass_rate in sorted(self._pass_rates + [(group.draw, group.pass_rate) for group in chosen]):
                self._curriculum.note(draw.cursor, pass_rate)
        self._pass_rates = []

        graded = [group.graded for group in chosen]
        episodes = [episode for group in chosen for episode in group.episodes] + self._take_dropped()
        self._crashes.lower_rewards(episodes)  # again, since a critic or a step-wide baseline compares across groups
        return Batch(graded, episodes, self._state(), self.tally())

    def _state(self) -> dict[str, Any]:
        return {
            "cursors": list(self._drawn_by_set),
            "account": asdict(self.account),
            "pending": [group.draw for group in self._groups] + self._resumed_draws,
            "again": list(self._stale_draws),
            "lowest": self._crashes.lowest,
            "curriculum": self._curriculum and self._curriculum.state(),
        }

    # Dropping groups, and giving up

    def _drop_stale_groups(self) -> None:
        oldest_allowed = self._version - self.max_lag
        stale = [group for group in self._groups if group.oldest_version(self._version) < oldest_allowed]
        for group in stale:
            self.account.stale += 1
            self._stale_draws.append(group.draw._replace(attempt=group.draw.attempt + 1))
            self._drop(group, "stale")
            for job, episode in group.jobs.items():
                if episode and not job.finished:
                    episode.status = "aborted"
            self.pool.cancel(group.jobs)

    def _crashed_before_any_grade(self, ready: list[_Group]) -> list[_Group]:
        """Return the groups with a crash in an environment that has yet to grade any episode.

        Other tasks are drawn in their place. No step is then spent on a grader that never works, and a weak policy has
        many tries at its first usable reply.
        """
        self._crashes.note_rewards(chain(self._dropped, *(group.episodes for group in ready)))
        return [group for group in ready if self._crashes.count_before_first_grade(group.episodes)]

    def _drop_crashed(self, group: _Group) -> None:
        self.account.filtered += 1
        self._drop(group, "filtered")
        for episode in group.episodes:
            episode.rejected = "every episode so far has crashed"

    def _drop(self, group: _Group, reason: Literal["stale", "filtered"] | None) -> None:
        self._groups.remove(group)
        group.done = True
        for episode in group.episodes:
            episode.dropped = reason
        self._dropped += group.episodes

    def _take_dropped(self) -> list[Episode]:
        dropped = sorted(self._dropped, key=lambda episode: episode.id)
        self._dropped = []
        return dropped

    def _raise_if_stuck(self) -> None:
        self.pool.check()
        if self._error:
            raise self._error
        # Failures come back sooner than successes, so the groups that are still running are waited for.
        if self._stalls.is_stalled(self._version) and all(group.done for group in self._groups):
            raise self._stalls.error(self._version)
