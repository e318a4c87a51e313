"""The base class of the actor and the critic: pack samples, run the model on each pack, and update the weights.

A learner sees only samples. It knows nothing of groups, agents or rewards.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from atoll.core.errors import RunError, describe
from atoll.core.records import Sample
from atoll.learn import checkpoint, early
from atoll.learn.micro_batches import MicroBatch, own_micro_batches
from atoll.learn.optimizer import Optimizer, Schedule
from atoll.learn.pack import SLACK, Pack, pack_rows, pack_trees
from atoll.learn.protocol import Update
from atoll.learn.ranks import Ranks
from atoll.learn.settings import LearnerSettings
from atoll.learn.stages import only_stage
from atoll.learn.weight_store import WeightStore
from atoll.model.attention import rows_as_tree
from atoll.model.kernels import make_attention, make_network_attention, prepare
from atoll.model.network import Network
from atoll.model.tower import ImageInputs, TokenRange
from atoll.model.transfers import saving_on_host, to_device
from atoll.model.weights import Part

# This takes a pack, or None for a dummy, and its outputs. It returns the start of any backward pass.
Finish = Callable[[Pack | None, Tensor], Tensor]


@dataclass
class _Totals:
    """The results of the forward and backward passes of one update, summed over packs."""

    loss: float = 0.0
    computed_tokens: int = 0
    scores: dict[int, list[float]] = field(default_factory=dict)
    failure: str | None = None  # the error that the loss raised on this rank

    def add(self, other: "_Totals", indices: Sequence[int]) -> None:
        """Add the results of other samples, given the index that each of them has here."""
        self.loss += other.loss
        self.computed_tokens += other.computed_tokens
        self.scores |= {indices[index]: row for index, row in other.scores.items()}


class Learner(ABC):
    """Implements `LearnerProtocol`. It loads `network`, and shards it if torch.distributed has several ranks.

    `rates` names the trainable weights, and gives the learning rate of each. `clip` is the largest gradient norm.
    A subclass turns hidden states into outputs, and outputs into a loss.
    """

    # A run sets this, to free the gradients after each update. Otherwise they can be inspected until the next.
    frees_gradients = False

    def __init__(
        self,
        network: Network,
        settings: LearnerSettings,
        rates: Mapping[str, float],
        clip: float,
        schedule: Schedule | None = None,
        trains: bool = True,
    ) -> None:
        self.network = network
        self.settings = settings
        self.ranks = Ranks.find(settings, network.device.type)
        self.budget = settings.budget(network.device.type) * self.ranks.context_size  # the tokens in a pack
        prepare(network)
        if self.ranks.size == 1:
            self.weights = WeightStore(network, list(rates), trains, settings.offload_optimizer)
        else:
            from atoll.learn.sharded import ShardedWeightStore

            self.weights = ShardedWeightStore(network, list(rates), trains, settings.offload_optimizer, self.ranks)
        self.optimizer = Optimizer(self.weights, rates, clip, schedule) if trains else None
        self._early_samples: list[Sample] = []  # those of `accumulate`, whose gradient the weights hold
        self._early_totals = _Totals()

    @abstractmethod
    def _outputs(self, hidden: Tensor, nodes: np.ndarray, samples: list[Sample], selected: np.ndarray) -> Tensor:
        """Return the outputs, [selected, columns], for some of the samples' trained tokens.

        `selected` indexes the concatenation of the samples' trained tokens. With a single rank it covers all of them.
        For each selected token, `nodes` gives the row of `hidden`, [tokens, width], that predicts it.
        """

    @abstractmethod
    def _loss(self, outputs: Tensor, samples: list[Sample]) -> Tensor:
        """Return the sum of the loss over the trained tokens."""

    @abstractmethod
    def _scores(self, outputs: Tensor) -> Tensor:
        """Return what `score` reports for each trained token."""

    def _has_gradient(self, sample: Sample) -> bool:
        return True

    @torch.no_grad()
    def score(self, samples: Sequence[Sample]) -> list[list[float]]:
        local_scores: dict[int, list[float]] = {}

        def keep_scores(pack: Pack | None, outputs: Tensor) -> Tensor:
            if pack:
                local_scores.update(zip(pack.samples, self._scores_by_sample(pack, outputs), strict=True))
            return outputs

        self._forward(samples, keep_scores)
        scores = {index: row for of_rank in self.ranks.all_gather(local_scores) for index, row in of_rank.items()}
        return [scores[index] for index in range(len(samples))]

    def accumulate(self, samples: Sequence[Sample]) -> None:
        active = [sample for sample in samples if self._has_gradient(sample)]
        if active:
            totals = self._sum_over_ranks(self._accumulate_gradients(active, list(range(len(active))), 1))
            count = len(self._early_samples)
            self._early_totals.add(totals, range(count, count + len(active)))
            self._early_samples += active

    def step(self, samples: Sequence[Sample]) -> Update:
        """Make one optimizer update on the mean loss of all trained tokens. Packing does not change the result."""
        assert self.optimizer, "this model does not train"
        tokens = sum(len(sample.positions) for sample in samples)
        flat_tokens = sum(len(sample.ids) for sample in samples)
        update = Update(None, None, None, tokens, flat_tokens, computed_tokens=0, scores={})
        active = [index for index, sample in enumerate(samples) if self._has_gradient(sample)]
        done = early.match(self._early_samples, samples)
        if not done:
            self._discard_early_gradient()
        if not active:
            # One sample is still scored, so that every step compares the learner with the sampler.
            scores = dict(enumerate(self.score(samples[:1])))
            return replace(update, loss=0.0, grad_norm=0.0, skipped="no gradient", scores=scores)

        # The early gradient is that of a plain sum. The rest is added on the same scale, and then all is rescaled.
        scale = done.factor / tokens if done else 1.0
        remaining = sorted(set(active) - set(done.indices)) if done else active
        totals = self._sum_over_ranks(self._accumulate_gradients(samples, remaining, done.factor if done else tokens))
        if done:
            totals.add(self._early_totals, done.indices)
            totals.loss *= scale
        update = replace(
            update, computed_tokens=totals.computed_tokens, early_tokens=self._early_totals.computed_tokens
        )
        self._early_samples, self._early_totals = [], _Totals()
        grad_norm = self.optimizer.step(scale)
        # Offloaded gradients are kept, since the host has room for them and allocating them again is slow.
        if self.frees_gradients and not self.settings.offload_optimizer:
            self.optimizer.adam.zero_grad()
        if not math.isfinite(grad_norm):
            return replace(update, skipped="not finite")
        loss = totals.loss if math.isfinite(totals.loss) else None
        return replace(update, loss=loss, grad_norm=grad_norm, scores=totals.scores)

    def _discard_early_gradient(self) -> None:
        if self._early_samples:
            self.weights.finish_gradients()
        self._early_samples, self._early_totals = [], _Totals()

    def _accumulate_gradients(self, samples: Sequence[Sample], active: list[int], divisor: float) -> _Totals:
        """Run the forward and backward pass on this rank's packs of the `active` samples, with their loss divided."""
        totals = _Totals()

        def share_of_loss(pack: Pack | None, outputs: Tensor) -> Tensor:
            loss = outputs.sum() * 0  # a rank that has no loss must still join the backward pass
            if pack:
                members = [active[index] for index in pack.samples]
                try:
                    loss = self._loss(outputs, [samples[index] for index in members]) / divisor
                except Exception as error:
                    if self.ranks.size == 1:
                        raise
                    # The other ranks are waiting for this one, so the error is raised later, on all of them.
                    totals.failure = str(error) if isinstance(error, RunError) else describe(error)
                totals.loss += loss.item()
                totals.computed_tokens += pack.ids.size
                totals.scores.update(zip(members, self._scores_by_sample(pack, outputs), strict=True))
            return loss / self.ranks.model_size

        self._forward([samples[index] for index in active], share_of_loss)
        return totals

    def _sum_over_ranks(self, local: _Totals) -> _Totals:
        by_rank = self.ranks.all_gather(local)
        for totals in by_rank:
            if totals.failure:
                self.weights.finish_gradients()  # so that they are not added to those of the next update
                self._early_samples, self._early_totals = [], _Totals()
                raise RunError(totals.failure)
        # The ranks of a model-parallel group have the same totals, and those before the last stage have none.
        by_group = by_rank[:: self.ranks.model_size]
        return _Totals(
            loss=sum(totals.loss for totals in by_group),
            computed_tokens=sum(totals.computed_tokens for totals in by_group),
            scores={index: row for totals in by_group for index, row in totals.scores.items()},
        )

    def save(self, folder: Path) -> None:
        self.weights.save(folder, self.optimizer.state() if self.optimizer else {})

    def load(self, folder: Path, weights_only: bool = False) -> None:
        self._discard_early_gradient()
        stored = checkpoint.verified_keys(folder, self.weights.shapes)
        optimizer_state = self.optimizer.reset_state(stored) if self.optimizer and not weights_only else {}
        self.weights.restore(folder, optimizer_state)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self.weights.shapes)

    def read(self, names: Sequence[str]) -> Part:
        copies = {}
        for name in names:
            weight = self.weights.full(name, master=True)  # every rank must help to gather it
            if self.ranks.rank == 0:
                copies[name] = weight.to("cpu", torch.float32, copy=True)
        return copies

    def write(self, part: Part) -> None:
        self._discard_early_gradient()
        self.weights.write(part)

    def offload(self) -> None:
        self.weights.offload()
        torch.cuda.empty_cache()

    def wake(self) -> None:
        self.weights.wake()

    def _forward(self, samples: Sequence[Sample], finish: Finish) -> None:
        """Compute this rank's packs, and give their outputs to `finish`. If gradients are on, run backward too."""
        ranks = self.ranks
        packer = pack_trees if self.network.trains_on_trees else pack_rows
        batches = own_micro_batches(packer, samples, self.budget, ranks)

        def run(batch: MicroBatch, received: Tensor | None = None) -> Tensor:
            outputs = self.weights.run(partial(self._forward_pack, batch, received))
            return finish(None if batch.is_dummy else batch.pack, outputs) if ranks.is_last_stage else outputs

        if ranks.pipeline_size > 1 and batches:
            from atoll.learn.pipeline import run_pipeline

            tokens = [ranks.context_tokens(batch.pack.ids.size) for batch in batches]
            run_pipeline(self.network, ranks, [partial(run, batch) for batch in batches], tokens)
            return
        for batch in batches:
            result = run(batch)
            if torch.is_grad_enabled():
                result.backward()

    def _forward_pack(self, batch: MicroBatch, received: Tensor | None) -> Tensor:
        """Return the outputs, [trained tokens, columns], of all the pack's samples.

        In a pipeline, it starts from the `received` hidden states, and a stage before the last returns its own.
        """
        ranks, pack, samples = self.ranks, batch.pack, batch.samples
        with self._save_memory(batch.largest), only_stage(self.network, ranks, received):
            hidden, nodes = self._hidden(pack, samples)
        if not ranks.is_last_stage:
            return hidden.clone()  # FSDP wants no view
        if ranks.model_size == 1:
            return self._outputs(hidden, nodes, samples, np.arange(len(nodes)))
        # A context rank has the hidden states of only some nodes. Its tensor ranks all have those, and divide them.
        is_local = (nodes >= 0) & (nodes < len(hidden))
        selected = np.flatnonzero(is_local & (nodes % ranks.tensor_size == ranks.tensor_rank))
        outputs = self._outputs(hidden, nodes[selected], samples, selected)
        padded = outputs.new_zeros(len(nodes), *outputs.shape[1:]).index_copy(0, self._tensor(selected), outputs)
        return ranks.all_reduce(padded, "model")

    def _save_memory(self, tokens: int) -> ExitStack:
        """Turn on gradient checkpointing and the offloading of activations, where a pack of this size needs them."""
        stack = ExitStack()
        if not torch.is_grad_enabled():
            return stack
        checkpointing = self.settings.gradient_checkpointing
        if checkpointing is None:
            checkpointing = tokens > self.budget * (1 + SLACK) or self.settings.offload_activations
        if checkpointing:
            stack.enter_context(self.network.gradient_checkpointing())
        if self.settings.offload_activations:
            stack.enter_context(saving_on_host())
        return stack

    def _hidden(self, pack: Pack, samples: list[Sample]) -> tuple[Tensor, np.ndarray]:
        """Return this rank's hidden states, [tokens, width], and the row of them that predicts each trained token.

        For a token that another context rank predicts, the row is out of range.
        """
        network = self.network
        ids = self._tensor(pack.ids)
        nodes = np.concatenate(pack.nodes)
        if pack.starts is None:  # the pack has separate rows
            ranges = [TokenRange(sample.ids, sample.images, 0, ids.shape[1]) for sample in samples]
            images = network.image_inputs(ranges)
            attend = make_attention(*rows_as_tree(ids), network.kernel) if network.accepts_attend else None
            return network.hidden_rows(ids, attend, images), nodes

        ranges = [
            TokenRange(sample.ids, sample.images, start, sample.positions[-1])
            for sample, start in zip(samples, pack.starts, strict=True)
        ]
        images = network.image_inputs(ranges)
        assert pack.positions is not None and pack.ends is not None
        if self.ranks.context_size == 1:
            attend = make_network_attention(network, pack.ends, pack.positions)
            return network.hidden(ids, self._tensor(pack.positions), attend, images), nodes
        hidden, row_of_token = self._context_parallel_hidden(pack.ids, pack.positions, pack.ends, images)
        return hidden, row_of_token[nodes]

    def _context_parallel_hidden(
        self, ids: np.ndarray, positions: np.ndarray, ends: np.ndarray, images: ImageInputs | None
    ) -> tuple[Tensor, np.ndarray]:
        """Compute this context rank's share of a tree. Return its hidden states, and each token's row in them."""
        ranks, rank = self.ranks, self.ranks.context_rank
        # The tree is padded with tokens that see only themselves, so that every rank gets the same number.
        padding = np.arange(ranks.context_tokens(len(ids)) * ranks.context_size - len(ids))
        ends = np.concatenate([ends, len(ids) + padding + 1])
        ids = np.pad(ids, (0, len(padding)))
        positions = np.pad(positions, (0, len(padding)))

        spans_by_rank = ranks.context_spans(len(ids))
        tokens_by_rank = np.array([np.concatenate(spans) for spans in spans_by_rank])
        local = tokens_by_rank[rank]
        order = tokens_by_rank.flatten().argsort()  # each token's index in the concatenation of the ranks' tokens
        attend = make_attention(ends, positions, self.network.kernel, spans_by_rank[rank])
        attend = ranks.with_gathered_keys(attend, self._tensor(order))
        local_images = images.select(self._tensor(local)) if images else None
        hidden = self.network.hidden(self._tensor(ids[local]), self._tensor(positions[local]), attend, local_images)
        return hidden, order - rank * len(local)

    def _scores_by_sample(self, pack: Pack, outputs: Tensor) -> list[list[float]]:
        scores = self._scores(outputs.detach()).cpu()
        return [row.tolist() for row in scores.split([len(nodes) for nodes in pack.nodes])]

    def _tensor(self, values: ArrayLike, dtype: torch.dtype | None = None) -> Tensor:
        return to_device(values, self.network.device, dtype)
