"""One named model that learns from samples. It knows nothing of groups, agents or rewards."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from atoll.core.records import Sample
from atoll.learn.optimizer import Optimizer
from atoll.learn.pack import Pack, pack_rows, pack_trees
from atoll.learn.protocol import Update
from atoll.learn.settings import LearnerSettings
from atoll.model.attention import TreeAttention
from atoll.model.network import Network
from atoll.model.weights import Part


class Learner(ABC):
    optimizer: Optimizer

    def __init__(self, network: Network, settings: LearnerSettings) -> None:
        self.network, self.settings = network, settings
        self.budget = settings.micro_batch_tokens or (1024 if network.device.type == "cpu" else 8192)

    @abstractmethod
    def _outputs(self, hidden: Tensor, nodes: Tensor, samples: list[Sample]) -> Tensor:
        """One output for each trained token of `samples`, from the hidden state at its node."""

    @abstractmethod
    def _loss(self, outputs: Tensor, samples: list[Sample]) -> Tensor:
        """The sum over the tokens."""

    def _scores(self, outputs: Tensor) -> Tensor:
        return outputs

    def _has_gradient(self, sample: Sample) -> bool:
        return True

    @torch.no_grad()
    def score(self, samples: Sequence[Sample]) -> list[list[float]]:
        """For each trained token: the actor's log-probability, or the critic's value."""
        scores: dict[int, list[float]] = {}
        for pack, outputs in self._forward(samples):
            scores.update(zip(pack.samples, self._split(pack, outputs), strict=True))
        return [scores[index] for index in range(len(samples))]

    def step(self, samples: Sequence[Sample]) -> Update:
        """One update on the mean loss of all trained tokens, however they are packed."""
        tokens = sum(len(sample.positions) for sample in samples)
        active = [index for index, sample in enumerate(samples) if self._has_gradient(sample)]
        loss, computed = 0.0, 0
        scores: dict[int, list[float]] = {}
        for pack, outputs in self._forward([samples[index] for index in active]):
            members = [active[index] for index in pack.samples]
            share = self._loss(outputs, [samples[index] for index in members]) / tokens
            share.backward()
            loss, computed = loss + share.item(), computed + pack.ids.size
            scores.update(zip(members, self._split(pack, outputs), strict=True))
        flat = sum(len(sample.ids) for sample in samples)
        if not active:
            # One row is still scored, so that every step compares the learner with the sampler.
            return Update(0.0, 0.0, "no gradient", tokens, flat, 0, dict(enumerate(self.score(samples[:1]))))
        norm = self.optimizer.step()
        if not math.isfinite(norm):
            return Update(None, None, "not finite", tokens, flat, computed, {})
        return Update(loss if math.isfinite(loss) else None, norm, None, tokens, flat, computed, scores)

    def save(self, folder: Path) -> None:
        self.optimizer.save(folder)

    def load(self, folder: Path, weights_only: bool = False) -> None:
        self.optimizer.load(folder, weights_only)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(self.optimizer.masters[name].shape) for name in self.optimizer.trained}

    def read(self, names: Sequence[str]) -> Part:
        return {name: self.optimizer.masters[name].to("cpu", copy=True) for name in names}

    def write(self, part: Part) -> None:
        self.optimizer.write(part)

    def offload(self) -> None:
        self.network.model.to("cpu")

    def wake(self) -> None:
        self.network.model.to(self.network.device)

    def _forward(self, samples: Sequence[Sample]) -> Iterator[tuple[Pack, Tensor]]:
        network = self.network
        for pack in (pack_trees if network.shares_prefixes else pack_rows)(samples, self.budget):
            recompute = self.settings.gradient_checkpointing
            if recompute is None:
                recompute = pack.ids.size > self.budget
            with network.checkpointing(recompute and torch.is_grad_enabled()):
                if pack.ends is None:
                    hidden = network.hidden_rows(self._tensor(pack.ids))
                else:
                    ids, positions, ends = map(self._tensor, (pack.ids, pack.positions, pack.ends))
                    hidden = network.hidden(ids, positions, TreeAttention(ends, positions))
            nodes = self._tensor(np.concatenate(pack.nodes))
            yield pack, self._outputs(hidden, nodes, [samples[index] for index in pack.samples])

    def _split(self, pack: Pack, outputs: Tensor) -> list[list[float]]:
        return [part.tolist() for part in self._scores(outputs.detach()).cpu().split(list(map(len, pack.nodes)))]

    def _tensor(self, values: object, dtype: torch.dtype | None = None) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.network.device)
