"""One named model that learns from samples. It knows nothing of groups, agents or rewards."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from atoll.core.errors import RunError, UserError, describe
from atoll.core.records import Sample
from atoll.learn import checkpoint
from atoll.learn.held import Held
from atoll.learn.optimizer import Optimizer, Schedule
from atoll.learn.pack import SLACK, Pack, deal, pack_rows, pack_trees
from atoll.learn.protocol import Update
from atoll.learn.ranks import Ranks
from atoll.learn.settings import LearnerSettings
from atoll.model.attention import separate_rows
from atoll.model.kernels import for_network, for_tree
from atoll.model.network import Network
from atoll.model.tower import Run
from atoll.model.weights import Part

# What a team with no pack computes, with no weight, so that it takes part in every collective.
FILLER = Sample([3, 4, 5], [2], [0.0], [0.0], [0])


class Learner(ABC):
    """Loads `network`, sharded if torch.distributed has several ranks. The weights in `rates` train."""

    def __init__(
        self,
        network: Network,
        settings: LearnerSettings,
        rates: Mapping[str, float],
        clip: float,
        schedule: Schedule | None = None,
        trains: bool = True,
    ) -> None:
        self.network, self.settings = network, settings
        self.ranks = ranks = Ranks.find(settings, network.device.type)
        self.budget = settings.budget(network.device.type) * ranks.context
        if ranks.context > 1 and not network.shares_prefixes:
            kind = type(network.model).__name__
            raise UserError(f"learner.context_parallel needs plain attention in every layer, which {kind} lacks")
        if ranks.size == 1:
            self.held = Held(network, list(rates), trains, settings.offload_optimizer)
        else:
            from atoll.learn.sharded import Sharded

            self.held = Sharded(network, list(rates), trains, settings.offload_optimizer, ranks)
        self.optimizer = Optimizer(self.held, rates, clip, schedule) if trains else None

    @abstractmethod
    def _outputs(self, hidden: Tensor, nodes: Tensor, samples: list[Sample], own: Tensor) -> Tensor:
        """One output for each of the samples' trained tokens that `own` numbers, from the hidden state at its node."""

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
        own: dict[int, list[float]] = {}
        for pack, outputs in self._forward(samples):
            if pack:
                own.update(zip(pack.samples, self._split(pack, outputs), strict=True))
        scores = {index: row for team in self.ranks.collect(own) for index, row in team.items()}
        return [scores[index] for index in range(len(samples))]

    def step(self, samples: Sequence[Sample]) -> Update:
        """One update on the mean loss of all trained tokens, however they are packed."""
        assert self.optimizer, "this model does not train"
        tokens, flat = sum(len(sample.positions) for sample in samples), sum(len(sample.ids) for sample in samples)
        active = [index for index, sample in enumerate(samples) if self._has_gradient(sample)]
        if not active:
            # One row is still scored, so that every step compares the learner with the sampler.
            return Update(0.0, 0.0, "no gradient", tokens, flat, 0, dict(enumerate(self.score(samples[:1]))))
        loss, computed, failure = 0.0, 0, None
        scores: dict[int, list[float]] = {}
        for pack, outputs in self._forward([samples[index] for index in active]):
            share = outputs.sum() * 0
            if pack:
                members = [active[index] for index in pack.samples]
                try:
                    share = self._loss(outputs, [samples[index] for index in members]) / tokens
                except Exception as error:
                    if self.ranks.size == 1:
                        raise
                    failure = str(error) if isinstance(error, RunError) else describe(error)  # the others wait for us
                loss, computed = loss + share.item(), computed + pack.ids.size
                scores.update(zip(members, self._split(pack, outputs), strict=True))
            (share / self.ranks.team_size).backward()
        teams = self.ranks.collect((loss, computed, scores, failure))
        if failure := next((team[3] for team in teams if team[3]), None):
            self.held.finish_gradients()
            raise RunError(failure)
        teams = teams[:: self.ranks.team_size]
        loss, computed = sum(team[0] for team in teams), sum(team[1] for team in teams)
        scores = {index: row for team in teams for index, row in team[2].items()}
        norm = self.optimizer.step()
        if not math.isfinite(norm):
            return Update(None, None, "not finite", tokens, flat, computed, {})
        return Update(loss if math.isfinite(loss) else None, norm, None, tokens, flat, computed, scores)

    def save(self, folder: Path) -> None:
        self.held.save(folder, self.optimizer.moments() if self.optimizer else {})

    def load(self, folder: Path, weights_only: bool = False) -> None:
        stored = checkpoint.contents(folder, self.held.shapes)
        self.held.restore(folder, self.optimizer.make_room(stored) if self.optimizer and not weights_only else {})

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self.held.shapes)

    def read(self, names: Sequence[str]) -> Part:
        wholes = ((name, self.held.whole(name, exact=True)) for name in names)
        return {name: whole.to("cpu", torch.float32, copy=True) for name, whole in wholes if self.ranks.rank == 0}

    def write(self, part: Part) -> None:
        self.held.write(part)

    def offload(self) -> None:
        self.held.offload()
        torch.cuda.empty_cache()

    def wake(self) -> None:
        self.held.wake()

    def _forward(self, samples: Sequence[Sample]) -> Iterator[tuple[Pack | None, Tensor]]:
        """This team's pack in each round, with all its outputs."""
        packer, size = pack_trees if self.network.shares_prefixes else pack_rows, self.ranks.team_size
        team = self.ranks.rank // size
        for packs in deal(packer, samples, self.budget, self.ranks.size // size):
            pack = packs[team] if team < len(packs) else None
            members = [samples[index] for index in pack.samples] if pack else [FILLER]
            yield pack, self.held.run(partial(self._compute, pack or next(packer(members, self.budget)), members))

    def _compute(self, pack: Pack, samples: list[Sample]) -> Tensor:
        settings, ranks, training = self.settings, self.ranks, torch.is_grad_enabled()
        recompute = settings.gradient_checkpointing
        if recompute is None:
            recompute = pack.ids.size > self.budget * (1 + SLACK) or settings.offload_activations
        offloads = settings.offload_activations and training
        with (
            self.network.checkpointing(recompute and training),
            torch.autograd.graph.save_on_cpu(pin_memory=ranks.device == "cuda") if offloads else nullcontext(),
        ):
            hidden, nodes = self._hidden(pack, samples)
        if ranks.team_size == 1:
            return self._outputs(hidden, nodes, samples, torch.arange(len(nodes), device=nodes.device))
        # Tensor ranks hold the same hidden states, so they take turns at the nodes.
        (own,) = torch.where((nodes >= 0) & (nodes < len(hidden)) & (nodes % ranks.tensor == ranks.rank % ranks.tensor))
        outputs = self._outputs(hidden, nodes[own], samples, own)
        return ranks.total(outputs.new_zeros(len(nodes), *outputs.shape[1:]).index_copy(0, own, outputs), "team")

    def _hidden(self, pack: Pack, samples: list[Sample]) -> tuple[Tensor, Tensor]:
        """This rank's hidden states, and where each node lies in them. Another context rank's lie outside."""
        network, ranks = self.network, self.ranks
        ids, nodes = self._tensor(pack.ids), self._tensor(np.concatenate(pack.nodes))
        if pack.starts is None:
            sight = network.sight([Run(each.ids, each.images, 0, ids.shape[1]) for each in samples])
            attend = for_tree(*separate_rows(ids), network.kernel) if network.takes_kernel else None
            return network.hidden_rows(ids, attend, sight), nodes
        pairs = zip(samples, pack.starts, strict=True)
        sight = network.sight([Run(each.ids, each.images, start, each.positions[-1]) for each, start in pairs])
        positions, ends = self._tensor(pack.positions), self._tensor(pack.ends)
        if ranks.context == 1:
            return network.hidden(ids, positions, for_network(network, ends, positions), sight), nodes
        # Lone tokens at the end give every rank the same number.
        extra = torch.arange(-len(ids) % (2 * ranks.context), device=ids.device)
        ends = torch.cat([ends, len(ids) + extra + 1])
        ids, positions = torch.cat([ids, extra * 0]), torch.cat([positions, extra * 0])
        spans, rank = ranks.spans(len(ids)), ranks.rank // ranks.tensor % ranks.context
        dealt = self._tensor(np.array([np.concatenate(each) for each in spans]))
        own, order = dealt[rank], dealt.flatten().argsort()
        attend = ranks.with_all_keys(for_tree(ends, positions, network.kernel, spans[rank]), order)
        return network.hidden(ids[own], positions[own], attend, sight and sight.part(own)), order[nodes] - rank * len(
            own
        )

    def _split(self, pack: Pack, outputs: Tensor) -> list[list[float]]:
        return [part.tolist() for part in self._scores(outputs.detach()).cpu().split(list(map(len, pack.nodes)))]

    def _tensor(self, values: object, dtype: torch.dtype | None = None) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.network.device)
