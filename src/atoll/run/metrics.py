"""What the learners report of one training step. The names of the fields are their keys in the `step` event."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class CriticMetrics:
    loss: float | None  # of the step's first update
    skipped: str | None  # why an update left the weights as they were, if one did
    explained_variance: float | None  # of the returns, by the values from before the critic saw this batch


@dataclass(frozen=True)
class ActorMetrics:
    """Means and totals over the step's updates."""

    loss: float | None
    grad_norm: float | None  # before clipping
    masked: float | None  # the share of tokens with an advantage that the loss gave no gradient
    tokens: int  # how many were trained on
    flat_tokens: int  # what the step would have cost if no prefix were shared
    computed_tokens: int  # what it cost, with each shared prefix computed once
    early_tokens: int  # the part of that cost which was computed while rollouts were still running
    updates: int  # how many moved the weights


@dataclass
class StepMetrics:
    actor: ActorMetrics | None = None  # None during a critic's warm-up
    critic: CriticMetrics | None = None
    replayed: int | None = None  # how many successes were trained again, with `algorithm.replay`
    skipped: str | None = None  # why the policy did not move, if it did not
    skipped_batches: list[str | None] = field(default_factory=list)  # likewise by mini-batch; it is not in the event
    gap: dict[str, dict] = field(default_factory=dict)  # between the learner's and sampler's log-probabilities, by lag
    sync: dict[str, Any] | None = None  # what the islands' sync returned

    def as_event(self) -> dict[str, Any]:
        event: dict[str, Any] = {"skipped": self.skipped, "gap": self.gap}
        if self.actor:
            event |= asdict(self.actor)
        if self.critic:
            event["critic"] = asdict(self.critic)
        if self.replayed is not None:
            event["replayed"] = self.replayed
        if self.sync is not None:
            event["sync"] = self.sync
        return event
