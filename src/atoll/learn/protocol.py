"""The interface between a run and a model's learner, which may be in this process, sharded over ranks, or hosted."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from atoll.core.records import Sample, TopTokens
from atoll.model.weights import Part, Receiver, Weights

# By the policy version that sampled them, the share of the trained tokens' choices of experts, one in each layer, that
# the learner's routers would have made otherwise.
Disagreement = dict[int, float]


@dataclass(frozen=True)
class Update:
    """The result of one optimizer update."""

    loss: float | None
    grad_norm: float | None
    skipped: str | None  # the reason why the weights were not changed, if they were not
    tokens: int  # the trained tokens, by whose number the loss is divided
    flat_tokens: int  # the tokens of all samples, which is what computing each as a separate row would cost
    computed_tokens: int  # the tokens that really went through the model
    scores: dict[int, list[float]]  # by index, the `score` before the update of each sample that was computed
    early_tokens: int = 0  # those of the computed tokens that `accumulate` had already computed
    disagreement: Disagreement = field(default_factory=dict)  # over all that was computed since the last update


class LearnerProtocol(Protocol):
    """The methods that every model has: actor, critic, reference model and teacher. All of them block.

    With several ranks, every rank makes each call with the same arguments, and the first rank's result is used.
    """

    def score(self, samples: Sequence[Sample]) -> list[list[float]]:
        """Return a number for each trained token of each sample: an actor's log-probability, or a critic's value."""

    def step(self, samples: Sequence[Sample]) -> Update:
        """Make one optimizer update on the mean loss of all trained tokens."""

    def save(self, folder: Path) -> None:
        """Write the weights and the optimizer's state to a folder for this model alone. Each rank writes its files."""

    def load(self, folder: Path, weights_only: bool = False) -> None:
        """Read what `save` wrote."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each trainable weight."""

    def read(self, names: Sequence[str]) -> Part:
        """Return unsharded fp32 copies of these weights, on the CPU."""

    def write(self, part: Part) -> None:
        """Replace these weights, and leave the optimizer's state as it is."""

    def offload(self) -> None:
        """Free the GPU for a sampler that shares it."""

    def wake(self) -> None:
        """Undo `offload`."""


class ActorProtocol(LearnerProtocol, Protocol):
    """The further methods of a model that gives log-probabilities."""

    shares_prefixes: bool  # True if it computes a prefix that samples share only once

    def tokens_per_pass(self) -> int:
        """Return how many tokens it takes to give every rank a full micro-batch."""

    def accumulate(self, samples: Sequence[Sample]) -> None:
        """Start on some of the next step's samples. This changes how soon `step` returns, and never its result."""

    def score_base(self, samples: Sequence[Sample]) -> list[list[float]]:
        """Do what `score` does, with the LoRA adapter turned off."""

    def score_top(self, samples: Sequence[Sample], k: int, vocabulary: int) -> list[TopTokens]:
        """At each trained token, return the `k` likeliest of the first `vocabulary` ids, with their log-probabilities.

        If the samples already have a `top`, score its ids instead.
        """

    def publish(self, version: int, receivers: Sequence[Receiver] = ()) -> Weights:
        """Send the weights to each receiver, in the precision in which the model computes."""

    def export(self, folder: Path, merged: bool = False) -> None:
        """Write the model for transformers to open. With LoRA, write only the adapter, unless `merged` is set."""
