"""The policy's learner."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from atoll.core.errors import RunError
from atoll.core.records import Sample
from atoll.learn.learner import Learner
from atoll.learn.losses import Loss, total
from atoll.learn.optimizer import Schedule
from atoll.learn.settings import LearnerSettings
from atoll.model import saving
from atoll.model.loading import by_layer
from atoll.model.network import Network
from atoll.model.weights import PROBE, Digest, Part, Receiver, Weights

# Logits held at once: 128 MB in fp32.
LOGIT_CHUNK = 2**25
# The most that a receiver is handed at once, unless one tensor is larger.
PART_BYTES = 2**29


class Actor(Learner):
    """`skips_idle_rows` promises that `loss` has no gradient on a row whose advantages are all zero.

    Unless it `trains`, it keeps no masters, gradients or optimizer state.
    """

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
        trains: bool = True,
    ) -> None:
        super().__init__(network, settings, dict.fromkeys(network.published(), lr), clip, schedule, trains)
        self.loss, self.temperature, self.skips_idle_rows = loss, temperature, skips_idle_rows
        self.shares_prefixes = network.shares_prefixes

    def score_base(self, samples: Sequence[Sample]) -> list[list[float]]:
        if not self.network.adapter:
            raise RunError("the model has no adapter to turn off")
        with self.network.adapter.off():
            return self.score(samples)

    def publish(self, version: int, receivers: Sequence[Receiver] = ()) -> Weights:
        adapter, digest = self.network.adapter, Digest()
        probed = self.ranks.collect(any(receiver.as_saved for receiver in receivers))[0]
        probe = self._probe() if probed else []
        buffers = {} if adapter else self.network.buffers()
        with self._layers([*self.held.shapes, *buffers], exact=False) as layers:
            for layer in layers:
                weights = {name: tensor for name, tensor in layer.items() if name not in buffers}
                digest.add(weights)
                saved = saving.as_saved(self.network, layer) if probed else {}
                for receiver in receivers:
                    for part in saving.bounded((saved if receiver.as_saved else weights).items(), PART_BYTES):
                        receiver(part)
        return Weights(version, digest.hex(), probe, adapter.config if adapter else None)

    def _probe(self) -> list[float]:
        temperature, self.temperature = self.temperature, 1.0
        try:
            return self.score([Sample(PROBE, list(range(1, len(PROBE))), [], [], [])])[0]
        finally:
            self.temperature = temperature

    def export(self, folder: Path, merged: bool = False) -> None:
        network, adapter = self.network, self.network.adapter
        alone = adapter and not merged
        names = self.held.shapes if alone else [*self.held.parameters, *network.buffers()]
        with self._layers(names, exact=True) as layers:
            if self.ranks.rank == 0 and alone:
                saving.write_adapter(network, layers, folder)
            elif self.ranks.rank == 0:
                saving.write_model(network, map(adapter.merged, layers) if adapter else layers, folder)

    @contextmanager
    def _layers(self, names: Iterable[str], exact: bool) -> Iterator[Iterator[Part]]:
        """Whole weights, a layer at a time, for the first rank. The others help to gather them, and are given none."""
        buffers = self.network.buffers()
        layers = (
            {name: buffers[name] if name in buffers else self.held.whole(name, exact) for name in layer}
            for layer in by_layer(names)
        )
        try:
            yield iter(()) if self.ranks.rank else layers
        finally:
            deque(layers, maxlen=0)  # even if the first rank fails, so that none waits for it

    def _has_gradient(self, sample: Sample) -> bool:
        return any(sample.targets) or not self.skips_idle_rows

    def _given(self, samples: list[Sample]) -> Tensor:
        return self._tensor([sample.ids[position] for sample in samples for position in sample.positions])

    def _outputs(self, hidden: Tensor, nodes: Tensor, tokens: Tensor) -> Tensor:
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
