"""Decode a hybrid model, such as Qwen3.5, over a trie.

Its attention layers cache each token's keys and values, as in `tree.py`. Its recurrent layers have one state for a
whole prefix, which is as large as the keys and values of about a thousand tokens. So only some nodes have a state, and
a sequence is computed from the last such node on its path. A state is kept as a checkpoint

- at the end of a reply, for the next turn;
- just before the end of a prompt, for a rollout of the same group that comes later;
- where a prompt branches from another, such as after a system prompt.
"""

from itertools import pairwise

import torch
from torch import Tensor

from atoll.core.sampling import Request
from atoll.model.architecture import trial_model
from atoll.model.network import Network
from atoll.model.routing import Routers
from atoll.model.tower import ImageInputs
from atoll.sample.mixers import Mixers, Segment
from atoll.sample.sequence import Sequence
from atoll.sample.states import StateIndex
from atoll.sample.tree import Pass, TreeDecoder, cache_capacity
from atoll.sample.trie import Node

RECURRENT_LAYER_TYPES = {"linear_attention", "conv"}
# A prompt's checkpoint is this many tokens before its end. A template that drops earlier reasoning also drops the
# `<think>` that ended the prompt, and the next turn can then still go on from the checkpoint.
PROMPT_MARGIN = 8
TRIAL_BYTES = 2**30  # only as much as the trial uses is allocated


class HybridDecoder(TreeDecoder):
    """A `Decoder` that has half of `cache_bytes` for keys and values, and half for states."""

    mixers: Mixers

    def __init__(self, network: Network, cache_bytes: int, routers: Routers | None = None) -> None:
        self.mixers = Mixers(network, cache_bytes // 2)
        attention_layers = network.config.layer_types.count("full_attention")
        super().__init__(network, cache_capacity(network, cache_bytes // 2, attention_layers), routers)

    def clear(self) -> None:
        super().clear()
        self.states = StateIndex(self.trie.root, self.mixers.capacity)
        self.trie.on_evict = self.states.drop
        self._reached: dict[Sequence, Node] = {}  # the node from whose state each sequence goes on after this pass
        self._wanted: dict[Sequence, list[Node]] = {}  # the checkpoints that each prompt has yet to make

    def admit(self, sequence: Sequence) -> bool:
        if len(self.paths) >= self.states.capacity - 1 or not super().admit(sequence):
            return False
        nodes = self.paths[sequence].nodes[: len(sequence.request.prompt_ids)]
        forks = [node for node in nodes if len(node.children) > 1]
        self._wanted[sequence] = forks[-1:] + nodes[:-PROMPT_MARGIN][-1:]
        return True

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._wanted.pop(sequence, None)
        self.states.checkpoint(self._reached.pop(sequence, self.trie.root))

    def _plan_pass(self) -> Pass:
        work = Pass()
        prefill_budget = self.prefill_tokens
        for sequence, path in self.paths.items():
            self._append_sampled(sequence, path)
            length = len(path.nodes)
            stop = length
            if path.nodes[-1] not in work.rows:
                start = self._first_to_compute(path.nodes, work)
                # A sequence that lacks only one token always gets it. Any other waits if the budget is spent.
                stop = start
                if prefill_budget or start == length - 1:
                    stop = min(length, start + 1 + prefill_budget)
                    prefill_budget -= stop - start - 1
                    work.add(sequence, path, start, stop)
            self._reached[sequence] = path.nodes[stop - 1] if stop else self.trie.root
            if stop == length:
                work.ending_at.setdefault(path.nodes[-1], []).append(sequence)
        work.segments = self._plan_segments(work)
        return work

    def _first_to_compute(self, nodes: list[Node], work: Pass) -> int:
        """Return the position after the last node that has a state or is in this pass, apart from the final one."""
        start = len(nodes) - 1
        while start > 0 and nodes[start - 1] not in self.states.slots and nodes[start - 1] not in work.rows:
            start -= 1
        return start

    def _hidden(self, ids: list[int], work: Pass, images: ImageInputs | None) -> Tensor:
        with self.mixers.flat_pass(work.segments, self.states.slot_count):
            return super()._hidden(ids, work, images)

    def _plan_segments(self, work: Pass) -> list[Segment]:
        """Choose the states to keep, and cut the pass wherever a state is kept or another sequence branches off."""
        nodes = list(work.rows)
        parents = [node.parent or self.trie.root for node in nodes]
        # The sources are looked up first, since their slots may be given to new states.
        sources = {parent: self.states.slots[parent] for parent in parents if parent in self.states.slots}
        self.states.use(self._reached.values())
        self._make_checkpoints(work)

        starts = {row for row, parent in enumerate(parents) if work.rows.get(parent) != row - 1}
        starts |= {work.rows[parents[row]] + 1 for row in starts if parents[row] in work.rows}
        starts |= {row + 1 for row, node in enumerate(nodes) if node in self.states.slots}
        bounds = sorted(starts | {len(nodes)})
        segments: list[Segment] = []
        segment_ending_at: dict[Node, int] = {}
        for start, stop in pairwise(bounds):
            parent, last = parents[start], nodes[stop - 1]
            segment_ending_at[last] = len(segments)
            earlier = None if parent in sources else segment_ending_at[parent]
            segments.append(Segment(range(start, stop), sources.get(parent), earlier, self.states.slots.get(last)))
        return segments

    def _make_checkpoints(self, work: Pass) -> None:
        """Give a slot to each wanted checkpoint that this pass computes, and renew those that exist already."""
        for sequence, nodes in list(self._wanted.items()):
            for node in nodes:
                if node in work.rows or node in self.states.slots:
                    self.states.checkpoint(node)
            if self._reached[sequence] is self.paths[sequence].nodes[-1]:
                del self._wanted[sequence]


def can_decode(network: Network) -> bool:
    """Return whether the model is a hybrid for which `HybridDecoder` reproduces its own logits."""
    layer_types = set(getattr(network.config, "layer_types", None) or ())
    # Another kind of attention may have a mask that a trial on a few tokens would not reveal.
    if layer_types - RECURRENT_LAYER_TYPES != {"full_attention"} or not layer_types & RECURRENT_LAYER_TYPES:
        return False
    with torch.no_grad(), trial_model(network):
        try:
            return _passes_trial(network)
        except (AttributeError, KeyError, NotImplementedError, RuntimeError, StopIteration, TypeError, ValueError):
            return False  # its layers take other arguments, or keep a cache of another form


def _passes_trial(network: Network) -> bool:
    """Decode prompts that branch, and then a token of each reply."""
    decoder = HybridDecoder(network, TRIAL_BYTES)
    if not all(mixer.reads_its_state() for mixer in decoder.mixers.mixers):
        return False
    prompts = [[3, 4, 5, 6, 7], [3, 4, 8, 9, 10]]
    replies = [11, 12]
    ids = torch.tensor([[*prompt, reply] for prompt, reply in zip(prompts, replies, strict=True)])
    expected = network.model(input_ids=ids.to(network.device), use_cache=False).logits[:, -2:]
    sequences = [Sequence(Request(prompt, max_tokens=2, seed=0)) for prompt in prompts]
    if not all(decoder.admit(sequence) for sequence in sequences):
        return False
    _, after_prompts = decoder.advance()
    for sequence, reply in zip(sequences, replies, strict=True):
        sequence.append(reply, logprob=0.0, version=0)
    _, after_replies = decoder.advance()
    error = (torch.stack([after_prompts, after_replies], dim=1) - expected).abs().max()
    return bool(error <= 1e-3 * expected.abs().max())
