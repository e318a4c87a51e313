"""The named models of a run: the actor, and a critic, a reference and a teacher if the algorithm needs them."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from atoll.algorithms.distill import Teacher
from atoll.algorithms.samples import without_experts
from atoll.config.recipe import Recipe
from atoll.core.errors import RunError, UserError, describe
from atoll.core.records import Sample
from atoll.learn.protocol import ActorProtocol, LearnerProtocol, Update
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
    def __init__(self, recipe: Recipe, placement: Placement) -> None:
        self.algorithm = recipe.algorithm
        self.critic_method = recipe.critic_method
        self.max_tokens = recipe.sampling.max_tokens
        self.credit = self.algorithm.build_credit(self.max_tokens)
        self.updates = 0  # how many optimizer steps this process has taken, on any model
        # The samples of the coming step that the reference or the teacher has scored, each by its key without scores.
        self.early_targets: dict[Hashable, Sample] = {}

        self.actor = placement.actor()
        self.critic = placement.critic() if placement.trains and self.critic_method else None
        self.reference: ActorProtocol | None = None
        self.teacher: Teacher | None = None
        if placement.trains or placement.plan.rows:
            # With LoRA, the reference is the actor with its adapter off.
            if self.algorithm.needs_reference and not recipe.lora:
                self.reference = placement.reference()
            if placement.plan.teacher and recipe.distillation:
                model = placement.teacher(placement.plan.teacher.folder)
                self.teacher = Teacher(model, recipe.distillation, placement.plan.teacher.vocabulary)

        self.trained: dict[str, LearnerProtocol] = {"actor": self.actor}
        if self.critic:
            self.trained["critic"] = self.critic
        self._all = list(self.trained.values())
        if self.reference:
            self._all.append(self.reference)
        if self.teacher:
            self._all.append(self.teacher.model)

    @property
    def warmup_steps(self) -> int:
        """The number of steps at the start in which only the critic trains."""
        return self.critic_method.critic.warmup_steps if self.critic_method else 0

    def update(self, learner: LearnerProtocol, samples: list[Sample]) -> Update:
        """Take one step of a model's optimizer, and count it."""
        update = learner.step(samples)
        self.updates += 1
        return update

    def score_reference(self, samples: list[Sample]) -> list[list[float]]:
        samples = without_experts(samples)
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
        self.actor.load(folder / "actor", weights_only=True)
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
        return CHECKPOINT_BYTES * sum(math.prod(shape) for shape in shapes)


def trained_hash(learner: LearnerProtocol) -> str:
    """Hash the fp32 weights that train. The result is the same on any device and in any precision."""
    digest = Digest()
    for name in learner.shapes():
        digest.add(learner.read([name]))
    return digest.hex()


def _hashes(learner: LearnerProtocol) -> dict[str, str]:
    return {name: content_hash(learner.read([name])) for name in learner.shapes()}
