"""The policy's learner."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from atoll.core.errors import RunError
from atoll.core.records import Sample
from atoll.learn.learner import Learner
from atoll.learn.losses import Loss, total
from atoll.learn.optimizer import Optimizer, Schedule
from atoll.learn.settings import LearnerSettings
from atoll.model.network import Network
from atoll.model.weights import PROBE, Receiver, Weights, content_hash

# Logits held at once: 128 MB in fp32.
LOGIT_CHUNK = 2**25


class Actor(Learner):
    """`skips_idle_rows` promises that `loss` has no gradient on a row whose advantages are all zero."""

    def __init__(
        self,
        network: Network,
        settings: LearnerSettings,
        *,
        loss: Loss,
        lr: float,
        schedule: Schedule | None = None,
        clip: float = 1.0,
        temperature: float = 1.0,
        skips_idle_rows: bool = True,
    ) -> None:
        super().__init__(network, settings)
        self.loss, self.temperature, self.skips_idle_rows = loss, temperature, skips_idle_rows
        self.shares_prefixes = network.shares_prefixes
        masters = network.lower_precision()
        self.optimizer = Optimizer(network.parameters(), masters, dict.fromkeys(masters, lr), clip, schedule)

    def score_base(self, samples: Sequence[Sample]) -> list[list[float]]:
        raise RunError("the model has no adapter to turn off")

    def publish(self, version: int, receivers: Sequence[Receiver] = ()) -> Weights:
        tensors = self.network.parameters()
        for receiver in receivers:
            receiver(tensors)
        probed = any(receiver.as_saved for receiver in receivers)
        return Weights(version, content_hash(tensors), self._probe() if probed else [])

    def _probe(self) -> list[float]:
        temperature, self.temperature = self.temperature, 1.0
        try:
            return self.score([Sample(PROBE, list(range(1, len(PROBE))), [], [], [])])[0]
        finally:
            self.temperature = temperature

    def export(self, folder: Path, merged: bool = False) -> None:
        self.network.save(folder, self.optimizer.masters)

    def _has_gradient(self, sample: Sample) -> bool:
        return any(sample.targets) or not self.skips_idle_rows

    def _outputs(self, hidden: Tensor, nodes: Tensor, samples: list[Sample]) -> Tensor:
        tokens = self._tensor([sample.ids[position] for sample in samples for position in sample.positions])
        unique, rows = nodes.unique(return_inverse=True)
        size = max(1, LOGIT_CHUNK // self.network.config.vocab_size)
        if len(unique) <= size:
            return self._logprobs(hidden.index_select(0, unique), rows, tokens)
        logprobs = torch.zeros(len(tokens), device=tokens.device)
        for n, part in enumerate(hidden.index_select(0, unique).split(size)):
            (inside,) = torch.where(rows // size == n)
            values = checkpoint(self._logprobs, part, rows[inside] % size, tokens[inside], use_reentrant=False)
            logprobs = logprobs.index_copy(0, inside, values)
        return logprobs

    def _logprobs(self, hidden: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        logits = self.network.logits(hidden)
        logprobs = (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)
        # Not [rows, tokens]: on a CPU, that sums repeated entries' gradients in an order that varies.
        return logprobs.flatten().index_select(0, rows * logits.shape[1] + tokens)

    def _loss(self, outputs: Tensor, samples: list[Sample]) -> Tensor:
        return total(self.loss, outputs, samples)


def gap_by_lag(samples: Sequence[Sample], scores: Mapping[int, list[float]], version: int) -> dict[str, dict]:
    """|learner − sampler| log-probability, by how many versions old the sampling weights were."""
    gaps: dict[int, list[float]] = {}
    for index, logprobs in scores.items():
        sample = samples[index]
        for own, sampled, sampled_by in zip(logprobs, sample.logprobs, sample.versions, strict=True):
            gaps.setdefault(version - sampled_by, []).append(abs(own - sampled))
    return {
        str(lag): {"mean": sum(values) / len(values), "max": max(values), "tokens": len(values)}
        for lag, values in sorted(gaps.items())
    }
