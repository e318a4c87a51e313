"""The named models of a run: the actor, and a critic, a reference and a teacher if the algorithm needs them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from atoll.algorithms.distill import Teacher
from atoll.config.recipe import Recipe
from atoll.core.errors import RunError, UserError, describe
from atoll.core.records import Sample
from atoll.learn.protocol import Acting, Learning, Update
from atoll.model.weights import Digest, content_hash
from atoll.placement.local import Placement

CHECKPOINT_BYTES = 12  # for each trained weight: its fp32 value, and AdamW's two moments


@contextmanager
def as_run_error() -> Iterator[None]:
    """Report any other exception as a failure of the learner."""
    try:
        yield
    except (RunError, UserError):
        raise
    except Exception as error:
        advice = ". Lower learner.micro_batch_tokens" if "memory" in describe(error).lower() else ""
        raise RunError(f"the learner failed: {describe(error)}{advice}") from error


class Learners:
    def __init__(self, recipe: Recipe, place: Placement) -> None:
        self.algorithm, self.critic_method = recipe.algorithm, recipe.with_critic
        self.max_tokens = recipe.sampling.max_tokens
        self.credit = self.algorithm.build_credit(self.max_tokens)
        self.updates = 0  # of any model, by this process

        self.actor = place.actor()
        self.critic = place.critic() if place.trains and self.critic_method else None
        self.reference: Acting | None = None
        self.teacher: Teacher | None = None
        if place.trains or place.plan.rows:
            # With LoRA, the reference is the actor with its adapter off.
            if self.algorithm.needs_reference and not recipe.lora:
                self.reference = place.reference()
            if place.plan.teacher and recipe.distills:
                model = place.teacher(place.plan.teacher.folder)
                self.teacher = Teacher(model, recipe.distills, place.plan.teacher.vocabulary)

        self.trained: dict[str, Learning] = {"actor": self.actor}
        if self.critic:
            self.trained["critic"] = self.critic
        frozen = [self.reference, self.teacher.model if self.teacher else None]
        self._all: list[Learning] = [*self.trained.values(), *filter(None, frozen)]

    @property
    def warmup_steps(self) -> int:
        """The first steps, in which only the critic trains."""
        return self.critic_method.critic.warmup_steps if self.critic_method else 0

    def update(self, learner: Learning, samples: list[Sample]) -> Update:
        """Take one step of a model's optimizer, and count it."""
        update = learner.step(samples)
        self.updates += 1
        return update

    def score_reference(self, samples: list[Sample]) -> list[list[float]]:
        return self.reference.score(samples) if self.reference else self.actor.score_base(samples)

    def save(self, folder: Path) -> None:
        for name, learner in self.trained.items():
            learner.save(folder / name)

    def load(self, folder: Path) -> None:
        for name, learner in self.trained.items():
            learner.load(folder / name)

    def load_policy(self, folder: Path) -> dict[str, Any]:
        """Load the actor's weights alone. Return the fields of the `loaded` event, read back from the model."""
        before = _hashes(self.actor)
        self.actor.load(folder / "actor", True)
        changed = sum(before[name] != after for name, after in _hashes(self.actor).items())
        return {"tensors": len(before), "changed": changed, "weights": trained_hash(self.actor)}

    def offload(self) -> None:
        for learner in self._all:
            learner.offload()

    def wake(self) -> None:
        for learner in self._all:
            learner.wake()

    def checkpoint_bytes(self) -> int:
        shapes = [shape for learner in self.trained.values() for shape in learner.shapes().values()]
        return CHECKPOINT_BYTES * sum(map(math.prod, shapes))


def trained_hash(learner: Learning) -> str:
    """Hash the fp32 weights that train. The result is the same on any device and in any precision."""
    digest = Digest()
    for name in learner.shapes():
        digest.add(learner.read([name]))
    return digest.hex()


def _hashes(learner: Learning) -> dict[str, str]:
    return {name: content_hash(learner.read([name])) for name in learner.shapes()}
