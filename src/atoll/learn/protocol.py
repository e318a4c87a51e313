"""What a run asks of a named model, whether it is in this process, sharded over ranks, or hosted."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from atoll.core.records import Sample, Top
from atoll.model.weights import Part, Receiver, Weights


@dataclass(frozen=True)
class Update:
    """What one step did. `skipped` says why the weights did not move, if they did not."""

    loss: float | None
    grad_norm: float | None
    skipped: str | None
    tokens: int  # trained: the loss's denominator
    flat_tokens: int  # what separate rows would have cost
    computed_tokens: int
    scores: dict[int, list[float]]  # `score` of each sample that was computed, before the update


class Learning(Protocol):
    """Calls block. On several ranks, all make each call with the same arguments, and the first one's result counts."""

    def score(self, samples: Sequence[Sample]) -> list[list[float]]:
        """For each trained token: the actor's log-probability, or the critic's value."""

    def step(self, samples: Sequence[Sample]) -> Update:
        """One update on the mean loss of all trained tokens."""

    def save(self, folder: Path) -> None:
        """Weights and optimizer, into a folder of this model's own. Each rank writes its own files."""

    def load(self, folder: Path, weights_only: bool = False) -> None: ...

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the weights that train."""

    def read(self, names: Sequence[str]) -> Part:
        """Whole fp32 copies on the CPU."""

    def write(self, part: Part) -> None:
        """Replace these weights. The optimizer's state stays."""

    def offload(self) -> None:
        """Leave the GPU to a sampler."""

    def wake(self) -> None: ...


class Acting(Learning, Protocol):
    shares_prefixes: bool  # whether it computes a shared prefix once

    def score_base(self, samples: Sequence[Sample]) -> list[list[float]]:
        """As `score`, with the adapter off."""

    def score_top(self, samples: Sequence[Sample], k: int, vocabulary: int) -> list[Top]:
        """The `k` likeliest of the first `vocabulary` ids, or its own log-probabilities of a sample's `top`."""

    def publish(self, version: int, receivers: Sequence[Receiver] = ()) -> Weights:
        """Hand the weights, in the precision that they compute in, to each receiver."""

    def export(self, folder: Path, merged: bool = False) -> None:
        """Write what transformers opens: the model or its adapter, or on request the two merged."""
