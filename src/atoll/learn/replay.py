"""Routing replay in the learner: compute a pack with the experts that the sampler chose, and count disagreements."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from atoll.core.errors import RunError
from atoll.core.records import Sample
from atoll.learn.pack import Pack
from atoll.learn.protocol import Disagreement
from atoll.learn.ranks import Ranks
from atoll.model.routing import FREE, RoutedPass, Routers
from atoll.model.transfers import to_device


class Replay:
    """One rank's part. A sample with no `experts` routes for itself, as every sample does if `routers` is None."""

    def __init__(self, routers: Routers | None, ranks: Ranks) -> None:
        self.routers = routers
        self.ranks = ranks
        # Each pass adds an entry to both. The counts stay on the device, so that no pass waits for them.
        self._counts: list[Tensor] = []  # [trained tokens, 2]: the layers that differ, and those that were compared
        self._versions: list[np.ndarray] = []  # the policy version that sampled each of those tokens

    def check(self, samples: Sequence[Sample]) -> None:
        """Raise `RunError` if a sample's experts cannot be this model's. Every rank checks every sample."""
        routers = self.routers
        for sample in samples:
            if not routers or sample.experts is None:
                continue
            _, layers, k = sample.experts.shape
            highest = int(sample.experts.max())
            if (layers, k) != (routers.layers, routers.k) or highest >= routers.experts:
                raise RunError(
                    f"the sampler gave {k} experts, numbered up to {highest}, for each of {layers} layers, but the"
                    f" model takes {routers.k} of {routers.experts} in {routers.layers} layers:"
                    " set sampling.routing_replay = false"
                )

    @contextmanager
    def forcing(self, pack: Pack, samples: Sequence[Sample]) -> Iterator[None]:
        """Give the forward pass inside the sampler's experts. `samples` are those of the pack, in its order."""
        if not self.routers or all(sample.experts is None for sample in samples):
            yield
            return
        local = self._local_tokens(pack)
        # Any token beyond the pack is padding, and takes the last row.
        forced = _experts_of_pack(self.routers, pack, samples)[np.minimum(local, pack.ids.size)]
        with self.routers.replay(to_device(forced, self.routers.device).transpose(0, 1)) as routed:
            yield
        self._count(routed, local, pack, samples)

    def take_disagreement(self) -> Disagreement:
        """Return the disagreement in all ranks' passes since the last call. Every rank must call this."""
        if not self.routers:
            return {}
        differing: Counter[int] = Counter()
        compared: Counter[int] = Counter()
        # Tensor-parallel ranks all count the same choices, which leaves the shares as they are.
        for differing_of_rank, compared_of_rank in self.ranks.all_gather(self._take_counts()):
            differing += differing_of_rank
            compared += compared_of_rank
        return {version: differing[version] / count for version, count in compared.items()}

    def _take_counts(self) -> tuple[Counter[int], Counter[int]]:
        """Return the choices on this rank that differed, and those that were compared, by version."""
        differing: Counter[int] = Counter()
        compared: Counter[int] = Counter()
        if self._counts:
            counts = torch.cat(self._counts).cpu().numpy()
            versions = np.concatenate(self._versions)
            for version in np.unique(versions).tolist():
                differing[version], compared[version] = counts[versions == version].sum(0).tolist()
        self._counts, self._versions = [], []
        return differing, compared

    def _local_tokens(self, pack: Pack) -> np.ndarray:
        """Return the indices of the tokens that this rank computes, in its order. Context ranks pad a tree."""
        size, ranks = pack.ids.size, self.ranks
        if ranks.context_size == 1:
            return np.arange(size)
        padded = size + -size % (2 * ranks.context_size)
        return np.concatenate(ranks.context_spans(padded)[ranks.context_rank])

    def _count(self, routed: RoutedPass, local: np.ndarray, pack: Pack, samples: Sequence[Sample]) -> None:
        assert routed.forced is not None
        sampled = [index for index, sample in enumerate(samples) if sample.versions]
        if not sampled:
            return
        row_of_token = np.full(max(pack.ids.size, local.max() + 1), -1)
        row_of_token[local] = np.arange(len(local))
        rows = row_of_token[np.concatenate([pack.nodes[index] for index in sampled])]
        is_local = rows >= 0
        device = routed.forced.device
        # Only the layers that have a router, and are in this rank's stage, have made a choice.
        where = to_device(sorted(routed.layers), device, torch.int64)[:, None], to_device(rows[is_local], device)
        forced, chosen = routed.forced[where], routed.chosen[where]
        is_forced = forced[..., 0] != FREE
        differs = is_forced & (chosen.sort().values != forced.sort().values).any(-1)
        self._counts.append(torch.stack([differs.sum(0), is_forced.sum(0)], dim=1))
        self._versions.append(np.concatenate([samples[index].versions for index in sampled])[is_local])


def _experts_of_pack(routers: Routers, pack: Pack, samples: Sequence[Sample]) -> np.ndarray:
    """Return [tokens + 1, layers, k]: the experts for each of the pack's flattened ids, and then a free row."""
    experts = np.full((pack.ids.size + 1, routers.layers, routers.k), FREE, dtype=np.int16)
    for index, (sample, nodes) in enumerate(zip(samples, pack.nodes, strict=True)):
        # A sample's own tokens are consecutive, and end with the one that predicts its last trained token.
        start = pack.starts[index] if pack.starts else 0
        stop = sample.positions[-1]
        end = nodes[-1] + 1
        if sample.experts is not None:
            experts[end - (stop - start) : end] = sample.experts[start:stop]
    if routers.k > 1:
        # A server leaves zeros for a layer whose kernel does not report its choices. No router takes an expert twice.
        experts[experts[..., 0] == experts[..., 1]] = FREE
    return experts
