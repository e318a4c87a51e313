"""The sampler's forward pass as one call to `model/native/decode.c`.

With few rows, torch's products first wait for a weight and then compute with it. The kernel does both at once.
"""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from atoll.model.native.library import Library
from atoll.model.network import Network
from atoll.sample.store import Span, Store

PARTS = [
    "input_layernorm.weight",
    *(f"self_attn.{name}_proj.{part}" for name in "qkv" for part in ("weight", "bias")),
    *(f"self_attn.{name}.weight" for name in ("q_norm", "k_norm", "o_proj")),
    "post_attention_layernorm.weight",
    *(f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")),
]


class Kernel:
    """It reads the network's own tensors, so it has no copy to renew when they change."""

    def __init__(self, network: Network, library: Library) -> None:
        self.network, self.library, self.lanes, self.sizes = network, library, library.lanes, library.sizes
        self.layers = [[*map(dict(layer.named_parameters()).get, PARTS)] for layer in network.body.layers]
        self.spare = torch.empty(0)

    @classmethod
    def build(cls, network: Network) -> Self | None:
        """None if the model has no kernels, or weights that this one does not read, such as an adapter's."""
        if not network.native or type(network.model.get_output_embeddings()) is not torch.nn.Linear:
            return None
        others = {name for layer in network.body.layers for name, _ in layer.named_parameters()} - {*PARTS}
        return None if others else cls(network, network.native)

    def logits(self, inputs: dict[str, Tensor], store: Store, spans: list[Span], slots: int, rows: list[int]) -> Tensor:
        """For `rows` of the spans' tokens, whose keys and values all go into `store`."""
        body, sizes = self.network.body, self.sizes
        x = (body.embed_tokens(inputs["input_ids"]) if "input_ids" in inputs else inputs["inputs_embeds"])[0]
        cos, sin = (self._panels(each[0]) for each in body.rotary_emb(x, inputs["position_ids"]))
        like = torch.empty(sizes["KEY_HEADS"], 0, sizes["SIZE"])
        cache = [[store.room((n, kind), like, slots) for kind in ("key", "value")] for n in range(len(self.layers))]
        paths = [span.slots[:stop] for span in spans for stop in range(span.start + 1, len(span.slots) + 1)]
        written, keys = torch.tensor([path[-1] for path in paths]), self._keys(paths, slots)
        hidden, weights = self._panels(x), (_addresses(self.layers), _addresses(cache))
        width = sizes["WIDTH"] + (sizes["HEADS"] + 2 * sizes["KEY_HEADS"]) * sizes["SIZE"] + 2 * sizes["INNER"]
        spare = self._spare(hidden, width)
        self.library(
            "body", hidden, cos, sin, written, *keys, *weights, spare, len(cache), cache[0][0].shape[1], len(x)
        )

        last, logits = self._panels(hidden.mT.flatten(0, 1)[rows]), torch.empty(len(rows), sizes["VOCABULARY"])
        head, spare = self.network.model.get_output_embeddings().weight, self._spare(last, sizes["VOCABULARY"])
        self.library("head", logits, last, body.norm.weight, head, spare, len(rows))
        return logits

    def _panels(self, rows: Tensor) -> Tensor:
        """[tokens, width] as [panels, width, lanes]."""
        padded = torch.nn.functional.pad(rows.float(), (0, 0, 0, -len(rows) % self.lanes))
        return padded.unflatten(0, (-1, self.lanes)).mT.contiguous()

    def _keys(self, paths: list[np.ndarray], slots: int) -> tuple[Tensor, Tensor]:
        """Every bundle's `Key`s in one list, and where each bundle's start."""
        seen, lists = np.zeros(slots, dtype=np.int32), []
        queries = [path for path in paths for _ in range(self.sizes["HEADS"] // self.sizes["KEY_HEADS"])]
        for start in range(0, len(queries), self.lanes):
            for lane, path in enumerate(queries[start : start + self.lanes]):
                seen[path] |= 1 << lane
            found = np.flatnonzero(seen)
            lists.append(np.stack([found, seen[found]], axis=1))
            seen[found] = 0
        return torch.from_numpy(np.concatenate(lists)), torch.tensor([0, *map(len, lists)]).cumsum(0)

    def _spare(self, panels: Tensor, width: int) -> Tensor:
        if len(self.spare) < (size := len(panels) * width * self.lanes):
            self.spare = torch.empty(size)
        return self.spare


def _addresses(table: list[list[Any]]) -> Tensor:
    assert all(each is None or each.is_contiguous() for row in table for each in row)
    return torch.tensor([[0 if each is None else each.data_ptr() for each in row] for row in table])
