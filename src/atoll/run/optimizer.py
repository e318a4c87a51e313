"""The optimizer's step, as the loop sees it. `islands.py` wraps it with an outer sync."""

from pathlib import Path

from atoll.run import step
from atoll.run.learners import Learners
from atoll.run.metrics import StepMetrics
from atoll.run.step import StepSamples
from atoll.store.checkpoints import Checkpoint


class Optimizer:
    """Steps this run's own learners. `step` and `save` block, so they are called on the learner's thread."""

    def __init__(self, learners: Learners) -> None:
        self.learners = learners

    async def start(self, version: int, resume: Checkpoint | None) -> None:
        """Prepare for the first step. Any checkpoint has been loaded by now."""

    def step(self, samples: StepSamples, version: int) -> StepMetrics:
        return step.train(self.learners, samples, version)

    def should_stop(self, version: int) -> bool:
        """Return whether training ends before the recipe's steps are done."""
        return False

    async def finish(self, version: int) -> bool:
        """Do what is left after the last step. Return whether this may have changed the weights."""
        return False

    def save(self, folder: Path) -> None:
        self.learners.save(folder)
