"""A loss on observations, after ECHO (arXiv 2605.24517): the policy also learns to predict how the environment answers.

    loss = the policy's loss + weight × the mean cross-entropy of the observations' tokens

So an episode teaches something even if its whole group failed. An observation is what a turn adds to the prompt after
the reply before it, with the chat template's tokens round it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from atoll.core.records import Episode, Sample


def with_observations(samples: list[Sample], episodes: Sequence[Episode], weight: float) -> list[Sample]:
    """Add the episodes' observations to the policy's samples, so that the learner's one mean is the sum of the two."""
    observed = [sample for episode in episodes for sample in _observation_samples(episode, weight)]
    if not observed:
        return samples
    policy_tokens, observed_tokens = (sum(len(sample.positions) for sample in each) for each in (samples, observed))
    tokens = policy_tokens + observed_tokens
    policy = [replace(sample, weight=sample.weight * tokens / policy_tokens) for sample in samples]
    return policy + [replace(sample, weight=tokens / observed_tokens) for sample in observed]


def _observation_samples(episode: Episode, weight: float) -> Iterator[Sample]:
    """With no sampler's log-probabilities the ratio is 1, and a policy-gradient loss is advantage × cross-entropy."""
    for index, turn in enumerate(episode.turns):
        extends_parent = turn.parent is not None and turn.shared == episode.turns[turn.parent].length
        if not (extends_parent and turn.used and turn.kind == "act"):
            continue
        in_images = {position for span in turn.images for position in range(span.start, span.end)}
        positions = [position for position in range(turn.shared, turn.prompt_tokens) if position not in in_images]
        if positions:
            ids = episode.prompt_ids(index)[: positions[-1] + 1]
            yield Sample(ids, positions, [], [weight] * len(positions), [], images=tuple(episode.prompt_images(index)))
