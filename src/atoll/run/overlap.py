"""Learn from a synchronous step's finished groups while its slower ones are still running.

The update is the same as without this: the learner checks at the step that the early work is a part of it.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from atoll.config.recipe import Recipe
from atoll.core.prefixes import common_length
from atoll.core.records import Episode, Sample
from atoll.run import step
from atoll.run.run import Run


def can_overlap(recipe: Recipe) -> bool:
    algorithm = recipe.algorithm
    return (
        recipe.max_lag == 0  # with a lag, the learner already works during rollouts
        and not recipe.repeatable  # timing would decide the order in which gradients are summed
        and not recipe.sampler.shares_gpu  # the learner is off the GPU until the rollouts end
        and not recipe.tinker  # the service cannot discard or rescale a gradient
        and algorithm.credit_is_per_group
        and algorithm.mini_batches == 1
    )


class Overlap:
    """Serves one step, as the scheduler's `meanwhile`."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._seen: set[str] = set()  # the first episode of each group that has been turned into samples
        self._waiting: list[Sample] = []

    async def __call__(self, finished: Sequence[Sequence[Episode]]) -> None:
        new = [group for group in finished if group and group[0].id not in self._seen]
        if new:
            self._seen.update(group[0].id for group in new)
            await self.run.publisher.use(partial(self._learn, new))

    def _learn(self, groups: Sequence[Sequence[Episode]]) -> None:
        learners = self.run.learners
        skips_zeros = learners.algorithm.skips_zero_advantage_rows
        for group in groups:
            samples = step.samples_of_group(learners, group)
            self._waiting += [sample for sample in samples if any(sample.targets) or not skips_zeros]
        # Less than a full pass on every rank would make the step's passes smaller, and repeat prefixes that they share.
        if _tokens_after_common_prefix(self._waiting) >= learners.actor.tokens_per_pass():
            step.train_early(learners, self._waiting)
            self._waiting = []


def _tokens_after_common_prefix(samples: Sequence[Sample]) -> int:
    """Return the size of the samples' prefix tree, without the part that all of them have."""
    rows = sorted(sample.ids for sample in samples)
    if not rows:
        return 0
    first = len(rows[0]) - common_length(rows[0], rows[-1])
    return first + sum(len(row) - common_length(before, row) for before, row in pairwise(rows))
