"""Choose and read the episodes that are compared: some from before training, or early in it, and some from late.

Their number has a limit, so a long run takes no more time or memory than a short one.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from atoll.core.errors import UserError
from atoll.core.records import Event, Split
from atoll.report.changes.attempts import Attempt, Behaviour, attempt_of
from atoll.report.changes.contrast import Contrast, alike_tasks, contrast, numbered
from atoll.report.findings.history import History, total
from atoll.report.pairs import distinct_tasks
from atoll.report.stored import stored_episodes
from atoll.store.folder import RunFolder

GROUPS = 128  # of each environment, at each end of training, unless a third of the steps has fewer
MAX_EPISODES = 4000  # on each side, shared between the environments. Past that, only some tasks are read
MAX_TOKENS = 500_000  # likewise
MAX_EPISODES_OF_ENV = 2000
MIN_EPISODES_OF_ENV = 500
SHELLS = ("shell", "harbor")  # the kinds of environment that run a plain reply as a command

Steps = tuple[int, int]  # the first and the last


@dataclass(frozen=True)
class Span:
    """Which episodes are compared."""

    split: Split
    early: Steps
    late: Steps


@dataclass(frozen=True, eq=False)
class Sample:
    """One environment's early and late episodes."""

    span: Span
    env: str
    early: list[Attempt]
    late: list[Attempt]
    one_in: int  # one task in this many was read
    in_shell: bool
    masks: dict[Behaviour, np.ndarray] = field(default_factory=dict, repr=False)  # what `signs.shows` has worked out

    @cached_property
    def attempts(self) -> list[Attempt]:
        return self.early + self.late

    @cached_property
    def is_late(self) -> np.ndarray:
        return np.arange(len(self.attempts)) >= len(self.early)

    @cached_property
    def rewards(self) -> np.ndarray:
        return np.array([attempt.reward for attempt in self.attempts])

    @cached_property
    def reward_range(self) -> float:
        return float(np.ptp(self.rewards)) or 1.0

    @cached_property
    def reward_change(self) -> Contrast:
        return self.change(self.rewards)

    @cached_property
    def group_of(self) -> np.ndarray:
        """The number of each attempt's group. The rollouts of a group are not independent, so a group counts once."""
        return numbered(zip(self.is_late, (attempt.group for attempt in self.attempts), strict=True))

    @cached_property
    def shared_tasks(self) -> set[str]:
        return {attempt.task for attempt in self.early} & {attempt.task for attempt in self.late}

    def change(self, values: np.ndarray) -> Contrast:
        """Compare late with early on the same or alike tasks. `values` has a row for each attempt."""
        order = np.argsort(self.group_of, kind="stable")
        sizes = np.bincount(self.group_of)
        starts = np.cumsum(sizes) - sizes
        totals = np.add.reduceat(values.reshape(len(values), -1)[order], starts, dtype=float)
        return contrast(totals / sizes[:, None], self.is_late[order[starts]], self._strata)

    @cached_property
    def _strata(self) -> np.ndarray:
        """For each group: its task if both sides have that, or else a few tasks with prompts like its own."""
        _, first_attempts = np.unique(self.group_of, return_index=True)
        groups = [self.attempts[index] for index in first_attempts]
        prompts = {attempt.task: attempt.prompt for attempt in groups if attempt.task not in self.shared_tasks}
        tasks = sorted(prompts)  # so that the order says nothing of the side
        cluster_of = dict(zip(tasks, alike_tasks([prompts[task] for task in tasks]), strict=True))
        return numbered(cluster_of.get(attempt.task, attempt.task) for attempt in groups)


def spans(run: History) -> Iterator[Span]:
    """Yield the base policy's evaluation with the latest one, and the first steps with the last."""
    evaluated = {event["step"] for event in run.evaluations if event.get("file")}
    if 0 in evaluated and len(evaluated) > 1:
        yield Span("eval", (0, 0), (max(evaluated), max(evaluated)))
    steps = [step for step in run.steps if step.get("file") and step["reward"] is not None]
    if len(steps) > 1:
        third = max(1, len(steps) // 3)
        groups = GROUPS * max(1, len(run.start.get("env_names", ())))
        early, late = _enough(steps[:third], groups), _enough(steps[::-1][:third], groups)
        yield Span("train", (early[0], early[-1]), (late[-1], late[0]))


def _enough(steps: Sequence[Event], groups: int) -> list[int]:
    """Return the numbers of as many of these steps as it takes to have this many groups."""
    taken = []
    for step in steps:
        taken.append(step["step"])
        groups -= step.get("groups", 0)
        if groups <= 0:
            break
    return taken


def read_samples(folder: RunFolder, run: History, span: Span, problems: list[str]) -> list[Sample]:
    """Return a sample for each environment that has episodes on both sides. Unreadable files go into `problems`."""
    sides = [_events(run, span.split, steps) for steps in (span.early, span.late)]
    envs = list(dict.fromkeys(env for events in sides for event in events for env in event.get("envs", ())))
    one_in = {env: max(_one_in(events, env, len(envs)) for events in sides) for env in envs}
    in_shell = {env: run.setting(run.env_key(env, "kind")) in SHELLS for env in envs}
    counted = _unseen_tasks([*sides[0], *sides[1]]) if span.split == "eval" and all(sides) else None

    def read(event: Event) -> Iterator[tuple[str, Attempt]]:
        for stored in stored_episodes(folder, event):
            env, task = stored.head["env"], stored.head["task_id"]
            if env not in one_in or (counted is not None and (env, task) not in counted):
                continue
            if (
                zlib.crc32(task.encode(errors="replace")) % one_in[env] == 0
                and stored.is_graded
                and not stored.is_hinted
            ):
                attempt = attempt_of(stored.tree(), in_shell[env])
                if attempt:
                    yield env, attempt

    attempts: dict[str, tuple[list[Attempt], list[Attempt]]] = {env: ([], []) for env in envs}
    for side, events in enumerate(sides):
        for event in events:
            try:
                for env, attempt in list(read(event)):
                    attempts[env][side].append(attempt)
            except UserError as error:
                problems.append(str(error))
    return [Sample(span, env, *both, one_in[env], in_shell[env]) for env, both in attempts.items() if all(both)]


def _events(run: History, split: Split, steps: Steps) -> list[Event]:
    events = run.steps if split == "train" else run.evaluations
    # An evaluation may have been repeated, and then the last one counts.
    by_step = {event["step"]: event for event in events if steps[0] <= event["step"] <= steps[1] and event.get("file")}
    return list(by_step.values())


def _one_in(events: Sequence[Event], env: str, envs: int) -> int:
    """Return the N for which reading one task in N keeps an environment's episodes within the limits."""
    metrics = [event["envs"][env] for event in events if env in event.get("envs", ())]
    episodes, tokens = total(metrics, "episodes"), total(metrics, "sampled_tokens")
    most = min(MAX_EPISODES / envs, MAX_TOKENS / envs * episodes / max(1, tokens))
    return max(1, math.ceil(episodes / min(MAX_EPISODES_OF_ENV, max(MIN_EPISODES_OF_ENV, most))))


def _unseen_tasks(evaluations: Sequence[Event]) -> set[tuple[str, str]]:
    """Return the environment and the id of each held-out task that the verdict counts."""
    rows = [(env, task) for env, tasks in evaluations[-1]["task_ids"].items() for task in tasks]
    return {rows[row] for copies in distinct_tasks(evaluations) for row in copies}
