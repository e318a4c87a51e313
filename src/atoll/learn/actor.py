"""The policy's learner."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from atoll.core.errors import RunError
from atoll.core.records import Sample, Top
from atoll.core.vocabulary import Mask, vocabulary_of
from atoll.learn.learner import Learner
from atoll.learn.losses import Loss, total
from atoll.learn.optimizer import Schedule
from atoll.learn.settings import LearnerSettings
from atoll.model import saving
from atoll.model.loading import by_layer
from atoll.model.masks import forbid
from atoll.model.native.functions import Logprobs
from atoll.model.network import Network
from atoll.model.weights import PROBE, Digest, Part, Receiver, Weights

# Logits held at once: 128 MB in fp32.
LOGIT_CHUNK = 2**25
# With the CPU kernels, this many chunks are kept for the backward pass. Any others are computed again.
KEPT_CHUNKS = 4
# The most that a receiver is handed at once, unless one tensor is larger.
PART_BYTES = 2**29


class Actor(Learner):
    """`skips_idle_rows` promises that `loss` has no gradient on a row whose advantages are all zero.

    Unless it `trains`, it keeps no masters, gradients or optimizer state. With `entropy`, the loss is given that too.
    A teacher's top tokens are compared at `top_temperature`.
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
        entropy: bool = False,
        top_temperature: float = 1.0,
    ) -> None:
        super().__init__(network, settings, dict.fromkeys(network.published(), lr), clip, schedule, trains)
        self.loss, self.temperature, self.skips_idle_rows = loss, temperature, skips_idle_rows
        self.shares_prefixes, self.entropy, self.top_temperature = network.shares_prefixes, entropy, top_temperature
        self._top: tuple[int, int] | None = None  # the arguments of `score_top`, while it runs

    def score_base(self, samples: Sequence[Sample]) -> list[list[float]]:
        if not self.network.adapter:
            raise RunError("the model has no adapter to turn off")
        with self.network.adapter.off():
            return self.score(samples)

    def score_top(self, samples: Sequence[Sample], k: int, vocabulary: int) -> list[Top]:
        self._top = k, vocabulary
        try:
            rows: list[Any] = self.score(samples)
        finally:
            self._top = None
        return [Top([[*map(int, each[:k])] for each in row], [each[k:] for each in row]) for row in rows]

    def publish(self, version: int, receivers: Sequence[Receiver] = ()) -> Weights:
        adapter, digest = self.network.adapter, Digest()
        probed = self.ranks.collect(any(receiver.as_saved for receiver in receivers))[0]
        probe = self._probe() if probed else []
        buffers = {} if adapter else self.network.buffers()
        tower = sorted(self.network.frozen) if probed and not adapter else []  # a server reloads the whole model
        with self._layers([*self.held.shapes, *buffers, *tower], exact=False) as layers:
            for layer in layers:
                weights = {name: tensor for name, tensor in layer.items() if name in self.held.shapes}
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
        """Each trained token, and then any tokens that a teacher finds likely in its place."""
        tokens = self._tensor([[sample.ids[position]] for sample in samples for position in sample.positions])
        tops = [ids for sample in samples if sample.top for ids in sample.top.ids]
        return torch.cat([tokens, self._tensor(tops)], dim=1) if tops else tokens

    def _masks(self, samples: list[Sample]) -> tuple[Tensor, list[Mask | None]]:
        """For each trained token the number of its mask, and the different masks. Number 0 is no mask."""
        vocabulary = vocabulary_of(self.network.folder)
        numbers: dict[Mask | None, int] = {None: 0}
        each = []
        for sample in samples:
            at: dict[int, int] = {}
            for start, end, grammar in sample.grammars:
                for position, mask in enumerate(vocabulary.masks(grammar, sample.ids[start:end]), start):
                    at[position] = numbers.setdefault(mask, len(numbers))
            each += [at.get(position, 0) for position in sample.positions]
        return self._tensor(each), list(numbers)

    def _outputs(self, hidden: Tensor, nodes: Tensor, samples: list[Sample], own: Tensor) -> Tensor:
        given, (numbers, table) = self._given(samples)[own], self._masks(samples)
        # Tokens share a row of logits if they have the same node and the same mask.
        unique, rows = (nodes * len(table) + numbers[own]).unique(return_inverse=True)
        hidden = hidden.index_select(0, unique // len(table))
        masks = [table[number] for number in (unique % len(table)).tolist()]
        size = max(1, LOGIT_CHUNK // self.network.config.vocab_size)
        if len(unique) <= size:
            return self._columns(hidden, masks, rows, given)
        order, parts = [], []
        for n, part in enumerate(hidden.split(size)):
            (inside,) = torch.where(rows // size == n)
            arguments = part, masks[n * size : (n + 1) * size], rows[inside] % size, given[inside]
            if self.network.native and n < KEPT_CHUNKS:
                parts.append(self._columns(*arguments))
            else:
                parts.append(checkpoint(self._columns, *arguments, use_reentrant=False))
            order.append(inside)
        return torch.cat(parts).index_select(0, torch.cat(order).argsort())

    def _columns(self, hidden: Tensor, masks: list[Mask | None], rows: Tensor, given: Tensor) -> Tensor:
        """The log-probability of each token given, and then any entropy. For `score_top`, ids and log-probabilities."""
        if (native := self.network.native) and not (self._top or self.entropy) and given.shape[1] == 1:
            logits = self.network.model.get_output_embeddings()(hidden)
            forbid(logits, masks)
            temperature = self.temperature / self.network.logit_scale
            return Logprobs.apply(native, logits, rows[:, None] * logits.shape[1] + given, temperature)
        logits = self.network.logits(hidden)
        forbid(logits, masks)

        def at(temperature: float) -> Tensor:
            return (logits if temperature == 1 else logits / temperature).log_softmax(-1)

        def pick(logprobs: Tensor, ids: Tensor) -> Tensor:
            # Not [rows, ids]: on a CPU, that sums repeated entries' gradients in an order that varies.
            places = rows[:, None] * logits.shape[1] + ids
            return logprobs.flatten().index_select(0, places.flatten()).view_as(places)

        if self._top:
            k, vocabulary = self._top
            ids = given[:, 1:] if given.shape[1] > 1 else logits[:, :vocabulary].topk(k).indices[rows]
            return torch.cat([ids.float(), pick(at(self.top_temperature), ids)], dim=1)
        logprobs = at(self.temperature)
        if given.shape[1] == 1 or self.top_temperature == self.temperature:
            columns = [pick(logprobs, given)]
        else:
            columns = [pick(logprobs, given[:, :1]), pick(at(self.top_temperature), given[:, 1:])]
        if self.entropy:
            columns.append(-(logprobs.exp() * logprobs).sum(-1, keepdim=True).index_select(0, rows))
        return torch.cat(columns, dim=1)

    def _scores(self, outputs: Tensor) -> Tensor:
        return outputs if self._top else outputs[:, 0]

    def _loss(self, outputs: Tensor, samples: list[Sample]) -> Tensor:
        top = outputs[:, 1 : outputs.shape[1] - self.entropy] if samples[0].top else None
        return total(self.loss, outputs[:, 0], samples, outputs[:, -1] if self.entropy else None, top)


def gap_by_lag(samples: Sequence[Sample], scores: Mapping[int, list[float]], version: int) -> dict[str, dict]:
    """|learner − sampler| log-probability, by how many versions old the sampling weights were."""
    gaps: dict[int, list[float]] = {}
    for index, logprobs in scores.items():
        if not (sample := samples[index]).versions:
            continue
        for own, sampled, sampled_by in zip(logprobs, sample.logprobs, sample.versions, strict=True):
            gaps.setdefault(version - sampled_by, []).append(abs(own - sampled))
    return {
        str(lag): {"mean": sum(values) / len(values), "max": max(values), "tokens": len(values)}
        for lag, values in sorted(gaps.items())
    }
