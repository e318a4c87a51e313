"""Your own credit function and loss: advantages from ranks, and a soft gate in place of the clip."""

import atoll


def credit(groups: list[list[atoll.Episode]]) -> dict[str, float]:
    """The share of its group that an episode beats, less the share that beats it. One outlier cannot swamp a step."""
    return {
        episode.id: sum((episode.reward > other.reward) - (episode.reward < other.reward) for other in group)
        / len(group)
        for group in groups
        for episode in group
    }


def loss(rows: "atoll.Rows"):
    """Each token's loss. At a ratio of 1 its slope is the policy gradient's, and further away it fades."""
    ratio = (rows.logprobs - rows.old_logprobs).exp()
    return -4 * (ratio - 1).sigmoid() * rows.advantages
