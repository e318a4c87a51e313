"""The sampler's forward pass on a CPU, as one call to the C kernel in `model/native/decode.c`.

With few rows, a matrix product in torch first waits for a weight to arrive from memory, and then computes with it. The
kernel does both at once.
"""

from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from atoll.model.native.library import Library
from atoll.model.network import Network
from atoll.sample.kv_cache import KVCache, Span

RANK_MULTIPLE = 16  # the kernel's products take whole SIMD vectors, so an adapter's rank is padded with zeros
Fields = list[Tensor | None]  # the tensors behind the pointers of a C struct, in order


class _WeightTable(NamedTuple):
    addresses: Tensor  # [layers, fields]: the array of `Layer` structs that the kernel reads
    tensors: list[Fields]  # these references keep the addresses valid


class NativeForward:
    """The kernel reads the network's own weights, which change only in place. Only an adapter's matrices are copied."""

    def __init__(self, network: Network, library: Library) -> None:
        self.network = network
        self.library = library
        rank = network.adapter.config["r"] if network.adapter else 0
        self.padded_rank = rank + -rank % RANK_MULTIPLE
        self._table: _WeightTable | None = None
        self._scratch = torch.empty(0)

    @classmethod
    def build(cls, network: Network) -> Self | None:
        """Return None if the model cannot use the C kernels."""
        return cls(network, network.native) if network.native else None

    def clear(self) -> None:
        """Drop the copies. Call this whenever the weights change."""
        self._table = None

    def logits(
        self, inputs: dict[str, Tensor], cache: KVCache, spans: list[Span], slot_count: int, rows: list[int]
    ) -> Tensor:
        """Compute the spans' tokens, and put their keys and values in `cache`, which uses `slot_count` slots.

        Return the logits, [rows, vocabulary], of the tokens whose indices are in `rows`.
        """
        hidden = self._run_layers(inputs, cache, spans, slot_count)
        return self._run_head(hidden[rows])

    def _run_layers(self, inputs: dict[str, Tensor], cache: KVCache, spans: list[Span], slot_count: int) -> Tensor:
        """Return the last layer's output, as [tokens rounded up to whole panels, width]."""
        body, sizes = self.network.body, self.library.sizes
        addresses = self._weight_table().addresses
        layers = len(addresses)
        embeddings = body.embed_tokens(inputs["input_ids"]) if "input_ids" in inputs else inputs["inputs_embeds"]
        embeddings = embeddings[0] * getattr(body, "embedding_multiplier", 1)
        cos, sin = (self._panels(table[0]) for table in body.rotary_emb(embeddings, inputs["position_ids"]))
        # The whole cache is allocated at once, since growing would copy all layers. A page takes memory once written.
        like = torch.empty(layers * 2 * sizes["KEY_HEADS"], 0, sizes["SIZE"])
        keys_and_values = cache.reserve((0, "all"), like, max(slot_count, cache.capacity))
        slots, paths = _paths(spans)
        hidden = self._panels(embeddings)
        attention_width = (sizes["HEADS"] + 2 * sizes["KEY_HEADS"]) * sizes["SIZE"]
        scratch = self._scratch_for(hidden, sizes["WIDTH"] + attention_width + 2 * sizes["INNER"] + self.padded_rank)
        counts = (layers, keys_and_values.shape[1], self.padded_rank, len(embeddings))
        self.library("body", hidden, cos, sin, slots, paths, addresses, keys_and_values, scratch, *counts)
        return hidden.mT.flatten(0, 1)

    def _run_head(self, hidden: Tensor) -> Tensor:
        """Apply the last norm and the output layer to [rows, width]."""
        vocabulary = self.library.sizes["VOCABULARY"]
        panels = self._panels(hidden)
        logits = torch.empty(len(hidden), vocabulary)
        norm = self.network.body.norm.weight
        head = self.network.model.get_output_embeddings().weight
        scale = torch.tensor(self.network.logit_scale)
        self.library("head", logits, panels, norm, head, self._scratch_for(panels, vocabulary), scale, len(hidden))
        return logits

    def _panels(self, rows: Tensor) -> Tensor:
        """Lay out [tokens, width] as [panels, width, lanes]. A panel has one token in each lane of a SIMD vector."""
        padded = pad(rows.float(), (0, 0, 0, -len(rows) % self.library.lanes))
        return padded.unflatten(0, (-1, self.library.lanes)).mT.contiguous()

    def _scratch_for(self, panels: Tensor, width: int) -> Tensor:
        size = len(panels) * width * self.library.lanes
        if len(self._scratch) < size:
            self._scratch = torch.empty(size)
        return self._scratch

    def stale_weights(self) -> dict[str, Tensor]:
        """Return any tensors that the kernel would read and that differ from the network's current weights."""
        table = self._weight_table()
        stale = {}
        for number, layer in enumerate(self.network.body.layers):
            for field, (used, current) in enumerate(zip(table.tensors[number], self._layer_fields(layer), strict=True)):
                if used is None or current is None:
                    continue
                is_in_table = table.addresses[number, field] == used.data_ptr()
                is_current = used.data_ptr() == current.data_ptr() or torch.equal(used, current)
                if not (is_in_table and is_current):
                    stale[f"kernel.{number}.{field}"] = used
        return stale

    def _weight_table(self) -> _WeightTable:
        if self._table is None:
            layers = [self._layer_fields(layer) for layer in self.network.body.layers]
            assert all(tensor is None or tensor.is_contiguous() for fields in layers for tensor in fields)
            addresses = [[0 if tensor is None else tensor.data_ptr() for tensor in fields] for fields in layers]
            self._table = _WeightTable(torch.tensor(addresses), layers)
        return self._table

    def _layer_fields(self, layer: Any) -> Fields:
        """Return the fields of the kernel's `Layer` struct."""
        attention = layer.self_attn
        norms = (
            layer.input_layernorm,
            getattr(attention, "q_norm", None),
            getattr(attention, "k_norm", None),
            layer.post_attention_layernorm,
        )
        fields: Fields = [None if norm is None else norm.weight for norm in norms]
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj):
            fields += self._linear_fields(linear)
        if hasattr(layer, "shared_mlp"):  # Granite 4 has the gate's and the up projection's weights in one matrix
            inner = self.library.sizes["INNER"]
            fields += self._linear_fields(layer.shared_mlp.input_linear, slice(inner))
            fields += self._linear_fields(layer.shared_mlp.input_linear, slice(inner, None))
            fields += self._linear_fields(layer.shared_mlp.output_linear)
        else:
            for linear in (layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj):
                fields += self._linear_fields(linear)
        return fields

    def _linear_fields(self, linear: Any, rows: slice = slice(None)) -> Fields:
        """Return the fields of the kernel's `Linear` struct, for these rows of the weight."""
        weight = linear.weight[rows]
        bias = None if linear.bias is None else linear.bias[rows]
        if not hasattr(linear, "lora_A"):
            return [weight, bias, None, None]
        a = linear.lora_A["default"].weight  # [rank, inputs]
        b = linear.lora_B["default"].weight[rows] * linear.scaling["default"]  # [outputs, rank]
        padding = self.padded_rank - len(a)
        return [weight, bias, pad(a, (0, 0, 0, padding)), pad(b, (0, padding))]


def _paths(spans: list[Span]) -> tuple[Tensor, Tensor]:
    """Return the spans' concatenated slots, and for each new token the start and length of those that it attends to."""
    slots = torch.from_numpy(np.concatenate([span.slots for span in spans]))
    starts = accumulate((len(span.slots) for span in spans[:-1]), initial=0)
    paths = [
        (start, position + 1)
        for start, span in zip(starts, spans, strict=True)
        for position in range(span.start, len(span.slots))
    ]
    return slots, torch.tensor(paths)
