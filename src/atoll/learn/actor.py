"""The policy's learner, whose outputs are the log-probabilities of tokens. It also publishes and exports weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from atoll.core.errors import RunError
from atoll.core.records import Sample, TopTokens
from atoll.core.vocabulary import Mask, vocabulary_of
from atoll.learn import publication
from atoll.learn.learner import Learner
from atoll.learn.logits import KEPT_CHUNKS, chunk_rows, plan_chunks
from atoll.learn.losses import Loss, total
from atoll.learn.optimizer import Schedule
from atoll.learn.pack import Pack
from atoll.learn.protocol import Update
from atoll.learn.replay import Replay
from atoll.learn.settings import LearnerSettings
from atoll.model import saving
from atoll.model.loading import by_layer
from atoll.model.masks import apply_masks
from atoll.model.native.functions import Logprobs
from atoll.model.network import Network
from atoll.model.transfers import to_device
from atoll.model.weight_probe import probe_sample
from atoll.model.weights import Part, Receiver, Weights


class _TopQuery(NamedTuple):
    k: int
    vocabulary: int


class Actor(Learner):
    """Implements `ActorProtocol`, for the policy, a reference model or a teacher.

    Unless it `trains`, it keeps no master weights, gradients or optimizer state.
    `skips_zero_advantage_rows` promises that `loss` has no gradient on a row whose advantages are all zero.
    With `entropy`, the loss is also given each token's entropy.
    `top_temperature` is the temperature at which a teacher's likeliest tokens are scored.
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
        skips_zero_advantage_rows: bool = True,
        trains: bool = True,
        entropy: bool = False,
        top_temperature: float = 1.0,
    ) -> None:
        rates = dict.fromkeys(network.trainable_parameters(), lr)
        super().__init__(network, settings, rates, clip, schedule, trains)
        self.replay = Replay(network.routers, self.ranks)
        self.loss = loss
        self.temperature = temperature
        self.skips_zero_advantage_rows = skips_zero_advantage_rows
        self.entropy = entropy
        self.top_temperature = top_temperature
        self.shares_prefixes = network.trains_on_trees
        self._top_query: _TopQuery | None = None  # is set only while `score_top` runs

    def score(self, samples: Sequence[Sample]) -> list[list[float]]:
        self.replay.check(samples)
        return super().score(samples)

    def tokens_per_pass(self) -> int:
        return self.budget * self.ranks.size // self.ranks.model_size

    def accumulate(self, samples: Sequence[Sample]) -> None:
        self.replay.check(samples)
        super().accumulate(samples)

    def step(self, samples: Sequence[Sample]) -> Update:
        self.replay.check(samples)
        update = super().step(samples)
        return replace(update, disagreement=self.replay.take_disagreement())

    def score_base(self, samples: Sequence[Sample]) -> list[list[float]]:
        if not self.network.adapter:
            raise RunError("the model has no adapter to turn off")
        with self.network.adapter.disabled():
            return self.score(samples)

    def score_top(self, samples: Sequence[Sample], k: int, vocabulary: int) -> list[TopTokens]:
        self._top_query = _TopQuery(k, vocabulary)
        try:
            rows: list[Any] = self.score(samples)  # each token now has k ids, and then their k log-probabilities
        finally:
            self._top_query = None
        tops = []
        for row in rows:
            ids = [[int(value) for value in columns[:k]] for columns in row]
            logprobs = [columns[k:] for columns in row]
            tops.append(TopTokens(ids, logprobs))
        return tops

    def publish(self, version: int, receivers: Sequence[Receiver] = ()) -> Weights:
        return publication.publish(self.weights, self.ranks, version, receivers, self._score_probe)

    def _score_probe(self) -> list[float]:
        return self.score([replace(probe_sample(), temperature=1.0)])[0]

    def export(self, folder: Path, merged: bool = False) -> None:
        network, adapter = self.network, self.network.adapter
        adapter_only = adapter is not None and not merged
        names = self.weights.shapes if adapter_only else [*self.weights.parameters, *network.saved_buffers()]
        # Frozen weights come from the model's files, since in memory they may have been rounded to bf16.
        frozen = set() if adapter else network.frozen
        with self._gather_layers([name for name in names if name not in frozen], master=True) as layers:
            if self.ranks.rank != 0:
                return
            if adapter_only:
                saving.write_adapter(network, layers, folder)
            elif adapter:
                saving.write_model(network, (adapter.merged(layer) for layer in layers), folder)
            else:
                saving.write_model(network, chain(layers, network.stored_weights(frozen)), folder)

    @contextmanager
    def _gather_layers(self, names: Iterable[str], master: bool) -> Iterator[Iterator[Part]]:
        """Give the first rank unsharded weights, a layer at a time. The others help to gather them, and get none."""
        buffers = self.network.saved_buffers()
        layers = (
            {name: buffers[name] if name in buffers else self.weights.full(name, master) for name in layer}
            for layer in by_layer(names)
        )
        try:
            yield layers if self.ranks.rank == 0 else iter(())
        finally:
            # Every rank gathers every layer, even if the first rank has failed, so that none is left waiting.
            for _ in layers:
                pass

    def _hidden(self, pack: Pack, samples: list[Sample]) -> tuple[Tensor, np.ndarray]:
        with self.replay.forcing(pack, samples):
            return super()._hidden(pack, samples)

    def _has_gradient(self, sample: Sample) -> bool:
        return any(sample.targets) or not self.skips_zero_advantage_rows

    def _outputs(self, hidden: Tensor, nodes: np.ndarray, samples: list[Sample], selected: np.ndarray) -> Tensor:
        """Return the columns that `_chunk_outputs` describes. Only one chunk of the logits is computed at a time."""
        device = hidden.device
        ids = _ids_to_score(samples)[selected]
        mask_numbers, distinct_masks = self._grammar_masks(samples)
        size = chunk_rows(device, self.network.config.vocab_size)
        lengths = [len(sample.positions) for sample in samples]
        temperatures = np.repeat([sample.temperature or self.temperature for sample in samples], lengths)
        chunks = plan_chunks(nodes, mask_numbers[selected], temperatures[selected], size)
        hidden = hidden.index_select(0, to_device(np.concatenate([chunk.nodes for chunk in chunks]), device))
        hidden_by_chunk = hidden.split([len(chunk.nodes) for chunk in chunks])

        outputs = []
        for number, (chunk, chunk_hidden) in enumerate(zip(chunks, hidden_by_chunk, strict=True)):
            masks = [distinct_masks[mask] for mask in chunk.masks.tolist()]
            rows = to_device(chunk.rows, device)
            arguments = (chunk_hidden, masks, rows, to_device(ids[chunk.tokens], device), chunk.temperature)
            # The backward pass starts with the last chunk, so to keep that one takes no more memory.
            if chunk is chunks[-1] or (self.network.native and number < KEPT_CHUNKS):
                outputs.append(self._chunk_outputs(*arguments))
            else:
                outputs.append(checkpoint(self._chunk_outputs, *arguments, use_reentrant=False))
        order = np.concatenate([chunk.tokens for chunk in chunks]).argsort()
        return torch.cat(outputs).index_select(0, to_device(order, device))

    def _grammar_masks(self, samples: list[Sample]) -> tuple[np.ndarray, list[Mask | None]]:
        """Return each trained token's index into a list of the distinct masks, and that list. Index 0 means no mask."""
        vocabulary = vocabulary_of(self.network.folder)
        number_of_mask: dict[Mask | None, int] = {None: 0}
        numbers = []
        for sample in samples:
            number_at: dict[int, int] = {}
            for start, end, grammar in sample.grammars:
                for position, mask in enumerate(vocabulary.masks(grammar, sample.ids[start:end]), start):
                    number_at[position] = number_of_mask.setdefault(mask, len(number_of_mask))
            numbers += [number_at.get(position, 0) for position in sample.positions]
        return np.array(numbers), list(number_of_mask)

    def _chunk_outputs(
        self, hidden: Tensor, masks: list[Mask | None], rows: Tensor, ids: Tensor, temperature: float
    ) -> Tensor:
        """Return [tokens, columns]: the log-probability of each of a token's `ids`, and then its entropy if wanted.

        During `score_top`, the columns are instead `k` ids and then their log-probabilities.
        `hidden` is [rows, width], and `masks` has an entry for each row. `rows` gives the row of each token.
        """
        network = self.network
        has_top_ids = ids.shape[1] > 1
        if network.native and not (self._top_query or self.entropy or has_top_ids):
            logits = network.model.get_output_embeddings()(hidden)
            apply_masks(logits, masks)
            indices = rows[:, None] * logits.shape[1] + ids
            return Logprobs.apply(network.native, logits, indices, temperature / network.logit_scale)

        logits = network.logits(hidden)  # [rows, vocabulary]
        apply_masks(logits, masks)
        if self._top_query:
            k, vocabulary = self._top_query
            top_ids = ids[:, 1:] if has_top_ids else logits[:, :vocabulary].topk(k).indices[rows]
            top_logprobs = _pick(_log_softmax(logits, self.top_temperature), rows, top_ids)
            return torch.cat([top_ids.float(), top_logprobs], dim=1)

        logprobs = _log_softmax(logits, temperature)
        if has_top_ids and self.top_temperature != temperature:
            columns = [_pick(logprobs, rows, ids[:, :1])]
            columns.append(_pick(_log_softmax(logits, self.top_temperature), rows, ids[:, 1:]))
        else:
            columns = [_pick(logprobs, rows, ids)]
        if self.entropy:
            columns.append(-(logprobs.exp() * logprobs).sum(-1, keepdim=True).index_select(0, rows))
        return torch.cat(columns, dim=1)

    def _scores(self, outputs: Tensor) -> Tensor:
        return outputs if self._top_query else outputs[:, 0]

    def _loss(self, outputs: Tensor, samples: list[Sample]) -> Tensor:
        top_stop = -1 if self.entropy else None
        top_logprobs = outputs[:, 1:top_stop] if samples[0].top else None
        logprobs = outputs[:, 0]
        entropy = outputs[:, -1] if self.entropy else None
        return total(self.loss, logprobs, samples, entropy, top_logprobs)


def _ids_to_score(samples: list[Sample]) -> np.ndarray:
    """Return [trained tokens, 1 + k]: each token's id, and then the `k` likeliest ids of a teacher, if any."""
    ids = np.array([sample.ids[position] for sample in samples for position in sample.positions])[:, None]
    top_ids = [row for sample in samples if sample.top for row in sample.top.ids]
    return np.concatenate([ids, top_ids], axis=1) if top_ids else ids


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def _pick(logprobs: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    """Return `logprobs[rows[:, None], ids]`."""
    # That indexing is avoided because, on a CPU, it sums the gradients of repeated entries in an order that varies.
    indices = rows[:, None] * logprobs.shape[1] + ids
    return logprobs.flatten().index_select(0, indices.flatten()).view_as(indices)


def gap_by_lag(samples: Sequence[Sample], scores: Mapping[int, list[float]], version: int) -> dict[str, dict]:
    """Summarise the absolute gaps between the learner's and the sampler's log-probabilities, for each lag.

    A token's lag is `version` minus the policy version that sampled it. `scores` has the learner's, by sample index.
    """
    gaps: dict[int, list[float]] = {}
    for index, logprobs in scores.items():
        sample = samples[index]
        if not sample.versions:
            continue
        for learner, sampler, sampled_by in zip(logprobs, sample.logprobs, sample.versions, strict=True):
            gaps.setdefault(version - sampled_by, []).append(abs(learner - sampler))
    return {
        str(lag): {"mean": sum(values) / len(values), "max": max(values), "tokens": len(values)}
        for lag, values in sorted(gaps.items())
    }
