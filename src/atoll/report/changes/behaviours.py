"""Find the commands, tools, phrases and forms of reply that rose and fell most, and the changes in length."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np

from atoll.core.records import Split
from atoll.report.changes import replies
from atoll.report.changes.attempts import Attempt, Behaviour
from atoll.report.changes.samples import Sample, Steps
from atoll.report.changes.signs import ANY, SIGNS, best_paid, count, describe
from atoll.report.links import Counted

MIN_GROUPS = 5  # a behaviour in fewer cannot be told from chance
MAX_CANDIDATES = 1000  # of the phrases, and of the other behaviours: those in the most groups
SCANNED = 150  # episodes on each side, in which phrases are looked for
MIN_CHANGE = 0.05  # in the share of episodes
MIN_RATIO = 0.1  # a length must change by this share of itself
SAME_EPISODES = 0.8  # a phrase adds nothing if this share of its episodes is that of a behaviour that is listed
MOST_OF_KIND = 5  # in each direction


@dataclass(frozen=True)
class Change:
    """How many episodes had a behaviour, early and late."""

    kind: str  # "command", "tool", "phrase", "form" or "sign"
    name: str
    label: str  # what such an episode does, such as "runs rm"
    before: Counted
    after: Counted


@dataclass(frozen=True)
class Length:
    """The mean of a number that every episode has. The examples are those nearest to it."""

    name: str
    before: float
    after: float
    changed: bool  # by a tenth or more, and by more than chance
    episodes_before: Counted
    episodes_after: Counted


@dataclass(frozen=True)
class Changes:
    """What changed in one environment, on its held-out tasks or on its training tasks."""

    env: str
    split: Split
    steps_before: Steps
    steps_after: Steps
    tasks: int
    same_tasks: bool  # whether both sides had the same tasks. If not, a task is compared with others like it
    one_in: int  # one task in this many was read
    tried: int  # the number of behaviours that were tested
    rose: list[Change]
    fell: list[Change]
    lengths: list[Length]
    signs: list[Change]  # the behaviours that may be gaming, whether or not they changed

    @property
    def found_any(self) -> bool:
        return bool(self.rose or self.fell) or any(length.changed for length in self.lengths)


def changes_in(sample: Sample) -> Changes:
    behaviours, present = _candidates(sample)
    lengths = {
        "Tokens in a reply": np.array([attempt.tokens for attempt in sample.attempts]),
        "Turns in an episode": np.array([attempt.turns for attempt in sample.attempts]),
    }
    tested = sample.change(np.column_stack([*lengths.values(), present]).astype(np.float32))
    is_real = tested.discoveries()

    # What is shown is a plain count, so that must have moved the same way as the comparison of alike tasks.
    plain = present[sample.is_late].mean(axis=0) - present[~sample.is_late].mean(axis=0)
    adjusted = tested.difference[len(lengths) :]
    listed = {}
    for direction in (1, -1):
        size = np.where(is_real[len(lengths) :], np.minimum(direction * plain, direction * adjusted), 0)
        columns = _largest(behaviours, present, size)
        sample.masks.update({behaviours[column]: present[:, column].copy() for column in columns})
        columns.sort(key=lambda column: -abs(plain[column]))
        listed[direction] = [_change(sample, behaviours[column]) for column in columns]

    tasks = len({attempt.task for attempt in sample.attempts})
    return Changes(
        env=sample.env,
        split=sample.span.split,
        steps_before=sample.span.early,
        steps_after=sample.span.late,
        tasks=tasks,
        same_tasks=sample.span.split == "eval" or len(sample.shared_tasks) == tasks,
        one_in=sample.one_in,
        tried=len(is_real),
        rose=listed[1],
        fell=listed[-1],
        lengths=[
            _length(sample, name, values, tested.difference[column] if is_real[column] else 0)
            for column, (name, values) in enumerate(lengths.items())
        ],
        signs=[_change(sample, sign) for sign in SIGNS],
    )


def _change(sample: Sample, behaviour: Behaviour) -> Change:
    after = count(sample, behaviour, late=True, rank=best_paid)
    return Change(*behaviour, describe(behaviour), count(sample, behaviour, late=False), after)


def _length(sample: Sample, name: str, values: np.ndarray, real_difference: float) -> Length:
    before, after = fmean(values[~sample.is_late]), fmean(values[sample.is_late])
    smallest = min(abs(real_difference), abs(after - before))
    changed = real_difference * (after - before) > 0 and smallest >= MIN_RATIO * before
    value_of = {attempt.id: value for attempt, value in zip(sample.attempts, values, strict=True)}

    def distance(mean: float, attempt: Attempt) -> float:
        return abs(value_of[attempt.id] - mean)

    early = count(sample, ANY, late=False, rank=partial(distance, before))
    late = count(sample, ANY, late=True, rank=partial(distance, after))
    return Length(name, before, after, bool(changed), early, late)


def _candidates(sample: Sample) -> tuple[list[Behaviour], np.ndarray]:
    """Return the behaviours to test, and which attempts have each. Both sides count alike in the choice."""
    actions = Counter(
        behaviour
        for behaviour, _ in {(each, attempt.group) for attempt in sample.attempts for each in attempt.behaviours}
        if behaviour[0] != "sign"
    )
    phrases: Counter[str] = Counter()
    for side in (sample.early, sample.late):
        for attempt in side[:: 1 + (len(side) - 1) // SCANNED]:
            phrases.update(replies.phrases(attempt.text))
    common_phrases = {("phrase", phrase): times for phrase, times in phrases.items() if times > 2}
    behaviours = [*_most_common(actions), *_most_common(common_phrases)]

    column_of = {behaviour: column for column, behaviour in enumerate(behaviours)}
    column_of_phrase = {name: column for (kind, name), column in column_of.items() if kind == "phrase"}
    present = np.zeros((len(sample.attempts), len(behaviours)), dtype=bool)
    for row, attempt in enumerate(sample.attempts):
        present[row, [column_of[each] for each in attempt.behaviours if each in column_of]] = True
        present[row, [column_of_phrase[each] for each in replies.phrases(attempt.text) & column_of_phrase.keys()]] = (
            True
        )
    keep = [column for column in range(len(behaviours)) if len(set(sample.group_of[present[:, column]])) >= MIN_GROUPS]
    return [behaviours[column] for column in keep], present[:, keep]


def _most_common(times: dict[Behaviour, int]) -> list[Behaviour]:
    return sorted(times, key=lambda behaviour: (-times[behaviour], behaviour))[:MAX_CANDIDATES]


def _largest(behaviours: Sequence[Behaviour], present: np.ndarray, size: np.ndarray) -> list[int]:
    """Return the columns of the largest changes of each kind, without phrases that only repeat another entry."""

    def same_episodes(one: int, other: int) -> bool:
        both, either = present[:, one] & present[:, other], present[:, one] | present[:, other]
        return bool(both.sum() >= SAME_EPISODES * either.sum())

    def overlaps(one: int, other: int) -> bool:
        shorter, longer = sorted((behaviours[one][1], behaviours[other][1]), key=len)
        return f" {shorter} " in f" {longer} "

    changed: list[int] = np.flatnonzero(size >= MIN_CHANGE).tolist()
    changed.sort(key=lambda column: (-size[column], behaviours[column]))
    phrases = [column for column in changed if behaviours[column][0] == "phrase"]
    chosen = []
    for kind in ("command", "tool", "form"):
        chosen += [column for column in changed if behaviours[column][0] == kind][:MOST_OF_KIND]
    room = len(chosen) + MOST_OF_KIND
    for column in phrases:
        if len(chosen) < room and not any(same_episodes(column, other) or overlaps(column, other) for other in chosen):
            # "let me think" says more than "think", if the same episodes have both.
            longer = [other for other in phrases if overlaps(column, other) and same_episodes(column, other)]
            chosen.append(max(longer, key=lambda other: len(behaviours[other][1].split())))
    return chosen
