"""Turn an episode into rows for the learner: each sampled token once, after the very ids it was sampled after.

Turns that extend one another share a row. With `P` a prompt, `O` an observation and `a b c` replies:

    P a O b O c             one row, trained on a, b and c
    P a O b, then P' c      two rows, since the history was rewritten
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from atoll.algorithms.credit import returns
from atoll.core.records import Episode, Sample


def branches(episode: Episode) -> list[list[int]]:
    """For each row, the turns that it trains, in order."""
    left = {index for index, turn in enumerate(episode.turns) if turn.used and turn.completion_ids}
    rows = []
    while left:
        index: int | None = max(left)
        row, intact = [], episode.turns[max(left)].length
        while index is not None:
            turn = episode.turns[index]
            if index in left and turn.length <= intact:
                left.remove(index)
                row.append(index)
            index, intact = turn.parent, min(intact, turn.shared)
        rows.append(row[::-1])
    return rows[::-1]


def to_samples(episode: Episode, targets: float | Sequence[float]) -> list[Sample]:
    """One sample for each of `branches(episode)`."""
    starts, count = {}, 0
    for index, turn in enumerate(episode.turns):
        starts[index], count = count, count + len(turn.completion_ids) * turn.used
    each = [float(target) for target in targets] if hasattr(targets, "__iter__") else [float(targets)] * count
    if len(each) != count:
        raise ValueError(f"episode {episode.id} has {count} trained tokens, but {len(each)} advantages")
    samples = []
    for row in branches(episode):
        ids = episode.prompt_ids(row[-1]) + episode.turns[row[-1]].completion_ids
        turns = [episode.turns[index] for index in row]
        grammars = tuple((t.length - len(t.completion_ids), t.length, t.grammar) for t in turns if t.grammar)
        sample = Sample(ids, [], [], [], [], images=tuple(episode.prompt_images(row[-1])), grammars=grammars)
        for index, turn in zip(row, turns, strict=True):
            sample.positions.extend(range(turn.length - len(turn.completion_ids), turn.length))
            sample.logprobs.extend(turn.logprobs)
            sample.targets.extend(each[starts[index] : starts[index] + len(turn.completion_ids)])
            sample.versions.extend(version for version, span in turn.versions for _ in range(span))
        samples.append(sample)
    return samples


def without_gain_for_bad_calls(episode: Episode, samples: list[Sample]) -> list[Sample]:
    """A reply whose tool call could not be run keeps an advantage only if that is negative.

    It is answered with an error and the episode goes on, so it would otherwise share the credit for a later success.
    """
    if not any(turn.bad_call for turn in episode.turns):
        return samples
    limited = []
    for row, sample in zip(branches(episode), samples, strict=True):
        bad = [episode.turns[index].bad_call for index in row for _ in episode.turns[index].completion_ids]
        targets = [min(each, 0.0) if flag else each for each, flag in zip(sample.targets, bad, strict=True)]
        limited.append(replace(sample, targets=targets))
    return limited


def value_samples(episodes: Sequence[Episode], gamma: float) -> list[Sample]:
    """For a critic: the targets are returns."""
    return [sample for episode in episodes for sample in to_samples(episode, returns(episode, gamma))]


def with_each(samples: Sequence[Sample], field: str, values: Sequence[Any]) -> list[Sample]:
    return [replace(sample, **{field: value}) for sample, value in zip(samples, values, strict=True)]


def by_episode(episodes: Sequence[list[Sample]], length: int | None = None) -> list[Sample]:
    """Weigh rows so that the mean over all tokens becomes a mean over episodes: of each one's own mean, or of its sum
    divided by `length`."""
    counts = [sum(len(row.positions) for row in rows) for rows in episodes]
    mean = sum(counts) / max(1, sum(map(bool, counts)))
    pairs = zip(episodes, counts, strict=True)
    return [replace(row, weight=mean / (length or count)) for rows, count in pairs for row in rows]


def attach_values(episodes: Sequence[Episode], values: Sequence[Sequence[float]]) -> None:
    """Store the critic's scores of the episodes' samples, given in `to_samples` order, on their turns."""
    rows = [(episode, row) for episode in episodes for row in branches(episode)]
    for (episode, row), scores in zip(rows, values, strict=True):
        remaining = iter(scores)
        for turn in (episode.turns[index] for index in row):
            turn.values = [next(remaining) for _ in turn.completion_ids]


def attach_advantages(episode: Episode, trained: Episode, samples: Sequence[Sample]) -> None:
    """Keep for people the advantages of the samples made from `trained`, a view of the episode."""
    targets = [target for sample in samples for target in sample.targets]
    mean = fmean(targets or [0.0])
    episode.advantage = mean if math.isfinite(mean) else None
    if episode.advantage is not None and len(set(targets)) > 1:
        remaining = iter(targets)
        for turn in (episode.turns[index] for row in branches(trained) for index in row):
            turn.advantages = [float(f"{next(remaining):.4g}") for _ in turn.completion_ids]


def without_summaries(episode: Episode) -> Episode:
    """A view of the episode in which summaries are context only, like observations."""
    turns = [replace(turn, used=False) if turn.kind == "summary" else turn for turn in episode.turns]
    return replace(episode, turns=turns, descendants=[*map(without_summaries, episode.descendants)])
