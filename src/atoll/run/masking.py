"""How many tokens a preset's loss left without a gradient, since their ratio was outside its bounds."""

from collections.abc import Sequence

import numpy as np

from atoll.core.records import Sample
from atoll.learn.protocol import Update
from atoll.run.config.algorithms import Algorithm


def masked(algorithm: Algorithm, batches: Sequence[Sequence[Sample]], updates: Sequence[Update]) -> float | None:
    """Their share of the tokens with an advantage. None if the loss masks none, or is not known."""
    if algorithm.loss or not (by := algorithm.masks_by):
        return None
    (low, high), lost, total = algorithm.bounds or algorithm.usual_bounds, 0, 0
    for batch, update in zip(batches, updates, strict=True):
        for index, scores in update.scores.items():
            sample, signs = batch[index], np.sign(batch[index].targets)
            with np.errstate(all="ignore"):
                gaps = np.subtract(scores, (sample.logprobs if by == "sampler" else sample.old) or scores)
                ratios = np.exp(gaps.sum() / len(gaps) if by == "sequence" else gaps)
            # SAO masks on both sides. PPO's surrogate does only where the ratio has moved with the advantage.
            exposed = signs != 0 if by == "sampler" else signs * (ratios - 1) > 0
            outside = exposed & ((ratios <= low) | (ratios >= high))
            lost, total = lost + int(outside.sum()), total + int(np.count_nonzero(signs))
    return lost / total if total else None
