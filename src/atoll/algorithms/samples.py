"""Turn an episode into samples for the learner.

A sample is one token sequence. Each sampled token is trained exactly once, after the very ids that it was sampled
after. Turns that extend one another share a sample. With `P` a prompt, `O` an observation and `a b c` replies:

    P a O b O c             one sample, trained on a, b and c
    P a O b, then P' c      two samples, since the history was rewritten

Each of these sequences is called a branch of the episode.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from atoll.algorithms.credit import returns
from atoll.core.records import Episode, Sample, experts_from

if TYPE_CHECKING:
    import numpy as np


def to_samples(episode: Episode, targets: float | Sequence[float]) -> list[Sample]:
    """Return one sample for each branch of the episode.

    `targets` are advantages for the actor, or returns for a critic. They are one number for all the episode's trained
    tokens, or one for each in the order that they were sampled.
    """
    targets_of_turn = _split_by_turn(episode, targets)
    return [_to_sample(episode, branch, targets_of_turn) for branch in branches(episode)]


def branches(episode: Episode) -> list[list[int]]:
    """Return, for each branch, the indices of the turns that it trains, in order."""
    untrained = {index for index, turn in enumerate(episode.turns) if turn.used and turn.completion_ids}
    found = []
    while untrained:
        # The latest turn ends a branch. Walk up its parents, and take each whose reply is still whole in its prompt.
        last = max(untrained)
        branch = []
        intact = episode.turns[last].length  # how many of the current turn's ids begin the branch's sequence
        index: int | None = last
        while index is not None:
            turn = episode.turns[index]
            if index in untrained and turn.length <= intact:
                untrained.remove(index)
                branch.append(index)
            intact = min(intact, turn.shared)
            index = turn.parent
        found.append(branch[::-1])
    return found[::-1]


def _split_by_turn(episode: Episode, targets: float | Sequence[float]) -> list[list[float]]:
    """Return each turn's targets. A turn that the agent never got is not trained, and has none."""
    counts = [len(turn.completion_ids) if turn.used else 0 for turn in episode.turns]
    if not hasattr(targets, "__iter__"):
        return [[float(targets)] * count for count in counts]
    by_token = [float(target) for target in targets]
    if len(by_token) != sum(counts):
        raise ValueError(f"episode {episode.id} has {sum(counts)} trained tokens, but {len(by_token)} advantages")
    by_turn = []
    start = 0
    for count in counts:
        by_turn.append(by_token[start : start + count])
        start += count
    return by_turn


def _to_sample(episode: Episode, branch: list[int], targets_of_turn: list[list[float]]) -> Sample:
    positions: list[int] = []
    logprobs: list[float] = []
    targets: list[float] = []
    versions: list[int] = []
    grammars = []
    for index in branch:
        turn = episode.turns[index]
        reply_start = turn.length - len(turn.completion_ids)
        positions += range(reply_start, turn.length)
        logprobs += turn.logprobs
        targets += targets_of_turn[index]
        for version, count in turn.versions:
            versions += [version] * count
        if turn.grammar:
            grammars.append((reply_start, turn.length, turn.grammar))

    last = branch[-1]  # its prompt contains all the earlier turns of the branch
    ids = episode.prompt_ids(last) + episode.turns[last].completion_ids
    images = tuple(episode.prompt_images(last))
    experts = _experts(episode, last)
    return Sample(ids, positions, logprobs, targets, versions, images=images, grammars=tuple(grammars), experts=experts)


def _experts(episode: Episode, last: int) -> "np.ndarray | None":
    """Return the sampler's experts for a turn's whole sequence, or None unless all of them are known.

    Each token has those of the turn that first computed it, so a sampled token has those that it was sampled with.
    """
    parts = []
    missing = episode.turns[last].length - 1  # the length of the prefix that is still to be found
    index: int | None = last
    while missing:
        assert index is not None
        turn = episode.turns[index]
        start = experts_from(turn.shared)
        if missing > start:
            if turn.experts is None:
                return None
            parts.append(turn.experts[: missing - start])
            missing = start
        index = turn.parent
    import numpy as np  # only now, so that reading a recipe stays quick

    return np.concatenate(parts[::-1]) if parts else None


def without_experts(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples for a model other than the policy, which chooses its own experts."""
    return [sample if sample.experts is None else replace(sample, experts=None) for sample in samples]


def value_samples(episodes: Sequence[Episode], gamma: float) -> list[Sample]:
    """Return the samples for a critic, whose targets are the discounted returns."""
    return without_experts([sample for episode in episodes for sample in to_samples(episode, returns(episode, gamma))])


# Changes to what is trained


def without_summaries(episode: Episode) -> Episode:
    """Return a view of the episode in which the summaries of a compaction are context only, like observations."""
    turns = [replace(turn, used=False) if turn.kind == "summary" else turn for turn in episode.turns]
    return replace(episode, turns=turns, descendants=[without_summaries(child) for child in episode.descendants])


def with_capped_advantages(episode: Episode, samples: list[Sample], cut_short_too: bool = False) -> list[Sample]:
    """Cap at zero the advantage of each reply with a tool call that could not be run.

    The episode goes on after such a reply, so it would otherwise share the credit for a later success.
    With `cut_short_too`, a reply that reached the token limit is capped as well.
    """
    bad_turns = [turn.bad_call or (cut_short_too and turn.finish == "length") for turn in episode.turns]
    if not any(bad_turns):
        return samples
    capped = []
    for branch, sample in zip(branches(episode), samples, strict=True):
        is_bad = [bad_turns[index] for index in branch for _ in episode.turns[index].completion_ids]
        targets = [min(target, 0.0) if bad else target for target, bad in zip(sample.targets, is_bad, strict=True)]
        capped.append(replace(sample, targets=targets))
    return capped


def weigh_by_episode(
    episodes: Sequence[list[Sample]], length: int | None = None, mean_tokens: float | None = None
) -> list[Sample]:
    """Weigh each episode's samples so that the learner's mean over all tokens becomes a mean over episodes.

    An episode then counts with the mean of its tokens' losses, or if `length` is given, with their sum divided by it.
    Every weight is proportional to `mean_tokens`, which is by default the mean number of an episode's trained tokens.
    """
    token_counts = [sum(len(sample.positions) for sample in samples) for samples in episodes]
    episodes_with_tokens = sum(count > 0 for count in token_counts)
    mean_count = mean_tokens or sum(token_counts) / max(1, episodes_with_tokens)
    weighted = []
    for samples, count in zip(episodes, token_counts, strict=True):
        weighted += [replace(sample, weight=mean_count / (length or count)) for sample in samples]
    return weighted


def with_field(samples: Sequence[Sample], field: str, values: Sequence[Any]) -> list[Sample]:
    """Return copies of the samples, each with its own value in `field`."""
    return [replace(sample, **{field: value}) for sample, value in zip(samples, values, strict=True)]


# Results that are stored on the episode


def attach_values(episodes: Sequence[Episode], values: Sequence[Sequence[float]]) -> None:
    """Store the critic's values on the episodes' turns. `values` has a list for each of their `value_samples`."""
    all_branches = [(episode, branch) for episode in episodes for branch in branches(episode)]
    for (episode, branch), branch_values in zip(all_branches, values, strict=True):
        remaining = iter(branch_values)
        for index in branch:
            turn = episode.turns[index]
            turn.values = [next(remaining) for _ in turn.completion_ids]


def attach_advantages(episode: Episode, trained: Episode, samples: Sequence[Sample]) -> None:
    """Store the advantages on the episode, for people to look at. `samples` were made from `trained`, a view of it.

    The episode gets their mean. Its turns get those of each token only if they differ.
    """
    targets = [target for sample in samples for target in sample.targets]
    mean = fmean(targets or [0.0])
    episode.advantage = mean if math.isfinite(mean) else None
    if episode.advantage is None or len(set(targets)) <= 1:
        return
    remaining = iter(targets)
    for branch in branches(trained):
        for index in branch:
            turn = episode.turns[index]
            turn.advantages = [float(f"{next(remaining):.4g}") for _ in turn.completion_ids]
