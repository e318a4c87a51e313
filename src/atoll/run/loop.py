"""The one loop. Start reading here.

Training fills in every stage, in `training.py`. Evaluation is the same loop without a learner: `evaluation.py` fills in
only `collect` and `record`. Synchronous training is `max_lag = 0`. With a lag, rollouts go on during the other stages.
"""

from abc import ABC, abstractmethod

from atoll.rollout.scheduler import Batch
from atoll.run.metrics import StepMetrics
from atoll.run.step import StepSamples


async def loop(stages: "Stages") -> None:
    while batch := await stages.collect():
        samples = await stages.assign_credit(batch)
        metrics = await stages.train(samples)
        try:
            await stages.publish()
        finally:
            # A step that was trained is recorded even if a sampler dies while it gets the weights.
            stages.record(batch, metrics)
        await stages.save()
        await stages.evaluate()


class Stages(ABC):
    """The stages of the loop. Those that need a learner do nothing here."""

    @abstractmethod
    async def collect(self) -> Batch | None:
        """Wait for the next batch of graded episodes. Return None when there are no more."""

    async def assign_credit(self, batch: Batch) -> StepSamples:
        """Turn rewards into advantages, and episodes into samples for the learner."""
        return StepSamples()

    async def train(self, samples: StepSamples) -> StepMetrics:
        """Update the weights."""
        return StepMetrics()

    async def publish(self) -> None:
        """Send the new weights to the samplers."""
        return

    @abstractmethod
    def record(self, batch: Batch, metrics: StepMetrics) -> None:
        """Store the episodes, and append an event to the run's log."""

    async def save(self) -> None:
        """Write a checkpoint, if one is due."""
        return

    async def evaluate(self) -> None:
        """Measure the policy on the held-out tasks, if that is due."""
        return
