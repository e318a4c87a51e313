"""Run a hybrid model's recurrent layers over one flat row of tokens that belong to many sequences.

A mixer is the module that such a layer has in place of attention: gated DeltaNet, Mamba or a short convolution. All
that it knows of earlier tokens is a state of fixed size. We cut the row into segments, and call the model's own mixer
on each batch of equally long segments, with a transformers cache that holds the states from which they go on.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from atoll.model.attention import TREE_IMPLEMENTATION
from atoll.model.network import Network
from atoll.model.transfers import to_device
from atoll.sample.kv_cache import KVCache

EMPTY_SLOT = 0  # holds the state before any token, which is all zeros


class Segment(NamedTuple):
    """Consecutive tokens of one sequence. They go on from the state in `source`, or else from the segment `parent`."""

    rows: range  # the tokens' indices in the pass
    source: int | None  # a slot
    parent: int | None  # the index of an earlier segment of the pass
    target: int | None  # the slot for the state after the last token, if that is kept


@dataclass
class _Batch:
    """Equally long segments that go through a mixer in one call."""

    segments: list[int]  # their indices in the pass
    rows: Tensor  # of all their tokens
    sources: Tensor | None  # their slots, or None if they all have parents
    parents: list[int]
    kept: Tensor | slice  # which of the segments have targets
    targets: Tensor


class Mixer:
    """One layer's mixer. Its state is a list of tensors, each with one row for each sequence."""

    def __init__(self, module: Any, network: Network) -> None:
        self.module = module
        self.layer: int = module.layer_idx
        self._cache = DynamicCache(config=network.config)
        # transformers renamed this argument in 5.27.
        accepted = inspect.signature(type(module).forward).parameters
        self._cache_name = next(name for name in ("cache", "cache_params", "past_key_values") if name in accepted)
        # A first call makes the cache allocate the state, and so shows its shapes and types.
        self._tokens = network.model.get_input_embeddings().weight.new_ones(1, 2, network.config.hidden_size)
        module(self._tokens, **{self._cache_name: self._cache})
        layer: Any = self._cache.layers[self.layer]
        tables = (layer.conv_states, layer.recurrent_states)
        self._places = [(table, key) for table in tables for key in table if table[key] is not None]
        self.empty_state = [torch.zeros_like(table[key]) for table, key in self._places]

    def run(self, forward: Callable[..., Tensor], hidden: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the output for `hidden`, [sequences, length, width], and the new state. It may overwrite `state`."""
        for (table, key), tensor in zip(self._places, state, strict=True):
            table[key] = tensor
        output = forward(hidden, **{self._cache_name: self._cache})
        return output, [table.pop(key) for table, key in self._places]

    def reads_its_state(self) -> bool:
        """Return False if, given several tokens, the mixer ignores a part of its state, as if they began a sequence."""
        for index in range(len(self.empty_state)):
            state = [tensor.clone() for tensor in self.empty_state]
            state[index].fill_(torch.nan)
            output, _ = self.run(self.module, self._tokens, state)
            if output.isfinite().all():
                return False
        return True


class Mixers:
    """All of a model's mixers, and their states. A slot holds one state of each."""

    @torch.no_grad()
    def __init__(self, network: Network, max_bytes: int) -> None:
        self.network = network
        self.mixers = [Mixer(module, network) for module in network.body.modules() if _is_mixer(module)]
        if not self.mixers:
            raise NotImplementedError("recurrent layers without a convolution")
        slot_bytes = sum(tensor.nbytes for mixer in self.mixers for tensor in mixer.empty_state)
        self.capacity = max(max_bytes // slot_bytes, 2)  # one sequence always fits beside the empty slot
        self.store = KVCache(self.capacity)
        for mixer in self.mixers:
            for stored in self._stored(mixer, 1):
                stored[EMPTY_SLOT] = 0

    def flat_pass(self, segments: list[Segment], slot_count: int) -> AbstractContextManager[None]:
        """Let `Network.hidden` compute these segments."""
        return self._mixing(_batches(segments, self.network.device), slot_count)

    def single_tokens(self, sources: Tensor, targets: Tensor) -> AbstractContextManager[None]:
        """Like `flat_pass` for segments of one token each, but with no copy from the host, so a graph can capture it.

        Token `i` reads the state in slot `sources[i]`, and writes `targets[i]`. `store` must already have those slots.
        """
        rows = torch.arange(len(sources), device=sources.device)
        return self._mixing([_Batch(list(range(len(rows))), rows, sources, [], slice(None), targets)], slot_count=1)

    def snapshot(self, slots: Tensor) -> Callable[[], None]:
        """Return a function that gives these slots back the states that they have now."""
        saved = [(tensor, tensor.index_select(1, slots)) for tensor in self.store.tensors.values()]

        def restore() -> None:
            for tensor, states in saved:
                tensor.index_copy_(1, slots, states)

        return restore

    @contextmanager
    def _mixing(self, batches: list[_Batch], slot_count: int) -> Iterator[None]:
        """Make the mixers compute `batches`. The model may be the learner's, so it is restored afterwards."""
        config = self.network.config
        with ExitStack() as restore:
            restore.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = TREE_IMPLEMENTATION
            for mixer in self.mixers:
                module = mixer.module
                if "forward" in vars(module):
                    restore.callback(setattr, module, "forward", module.forward)
                else:
                    restore.callback(delattr, module, "forward")
                module.forward = partial(self._mix, mixer, module.forward, batches, slot_count)
            yield

    def _mix(
        self,
        mixer: Mixer,
        forward: Callable[..., Tensor],
        batches: list[_Batch],
        slot_count: int,
        hidden_states: Tensor,
        *_: Any,
        **__: Any,
    ) -> Tensor:
        """Take the place of a mixer's `forward`, for `hidden_states` of [1, tokens, width]."""
        stored = self._stored(mixer, slot_count)
        hidden = hidden_states[0]
        output = torch.empty_like(hidden)
        results: dict[int, tuple[list[Tensor], int]] = {}  # for each segment, its batch's new state and its row in that
        for batch in batches:
            if batch.sources is not None:
                state = [tensor.index_select(0, batch.sources) for tensor in stored]
            else:
                parents = [results[parent] for parent in batch.parents]
                state = [torch.stack([new[part][row] for new, row in parents]) for part in range(len(stored))]
            inputs = hidden.index_select(0, batch.rows).unflatten(0, (len(batch.segments), -1))
            mixed, state = mixer.run(forward, inputs, state)
            output.index_copy_(0, batch.rows, mixed.flatten(0, 1).to(output.dtype))
            results |= {segment: (state, row) for row, segment in enumerate(batch.segments)}
        # Nothing is stored until all is read, so one segment's target may be another's source.
        for batch in batches:
            state, _row = results[batch.segments[0]]
            for tensor, new in zip(stored, state, strict=True):
                tensor.index_copy_(0, batch.targets, new[batch.kept])
        return output[None]

    def _stored(self, mixer: Mixer, slot_count: int) -> list[Tensor]:
        """Return each part of a mixer's stored states, as [slots, ...]."""
        return [
            self.store.reserve((mixer.layer, str(part)), empty.reshape(1, 1, -1), slot_count).view(-1, *empty.shape[1:])
            for part, empty in enumerate(mixer.empty_state)
        ]


def _is_mixer(module: nn.Module) -> bool:
    return hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children())


def _batches(segments: list[Segment], device: torch.device) -> list[_Batch]:
    """Group the segments by their length, in an order in which each comes after its parent."""
    depths: list[int] = []
    groups: dict[tuple[int, int], list[int]] = {}
    for index, segment in enumerate(segments):
        depths.append(0 if segment.parent is None else depths[segment.parent] + 1)
        groups.setdefault((depths[index], len(segment.rows)), []).append(index)
    as_tensor = partial(to_device, dtype=torch.long, device=device)
    batches = []
    for (depth, _), indices in sorted(groups.items()):
        members = [segments[index] for index in indices]
        targets = {row: segment.target for row, segment in enumerate(members) if segment.target is not None}
        sources = [segment.source for segment in members if segment.source is not None]
        batch = _Batch(
            segments=indices,
            rows=as_tensor([row for segment in members for row in segment.rows]),
            sources=None if depth else as_tensor(sources),
            parents=[segment.parent for segment in members if segment.parent is not None],
            kept=slice(None) if len(targets) == len(members) else as_tensor(list(targets)),
            targets=as_tensor(list(targets.values())),
        )
        batches.append(batch)
    return batches
