"""The sampler's forward pass as one call to `model/native/decode.c`.

With few rows, torch's products first wait for a weight and then compute with it. The kernel does both at once.
"""

from typing import Self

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
    """It reads the network's own tensors, which change only in place, so it has no copy to renew."""

    def __init__(self, network: Network, library: Library) -> None:
        self.network, self.library, self.spare = network, library, torch.empty(0)
        layers = [{name: each.detach() for name, each in layer.named_parameters()} for layer in network.body.layers]
        assert all(each.is_contiguous() for layer in layers for each in layer.values())
        self.layers = layers  # keeps the addresses valid
        self.addresses = torch.tensor([[each[n].data_ptr() if n in each else 0 for n in PARTS] for each in layers])

    @classmethod
    def build(cls, network: Network) -> Self | None:
        """None if the model has no kernels, or weights that this one does not read, such as an adapter's."""
        if not network.native or type(network.model.get_output_embeddings()) is not torch.nn.Linear:
            return None
        others = {name for layer in network.body.layers for name, _ in layer.named_parameters()} - {*PARTS}
        return None if others else cls(network, network.native)

    def logits(self, inputs: dict[str, Tensor], store: Store, spans: list[Span], slots: int, rows: list[int]) -> Tensor:
        """For `rows` of the spans' tokens, whose keys and values all go into `store`."""
        body, sizes, depth = self.network.body, self.library.sizes, len(self.layers)
        x = (body.embed_tokens(inputs["input_ids"]) if "input_ids" in inputs else inputs["inputs_embeds"])[0]
        cos, sin = (self._panels(each[0]) for each in body.rotary_emb(x, inputs["position_ids"]))
        # All at once, since growing would copy every layer's. A page takes memory only once it is written.
        like = torch.empty(depth * 2 * sizes["KEY_HEADS"], 0, sizes["SIZE"])
        cache = store.room((0, "all"), like, max(slots, store.capacity))
        seen = torch.from_numpy(np.concatenate([span.slots for span in spans]))
        starts = np.cumsum([0, *(len(span.slots) for span in spans[:-1])]).tolist()
        pairs = zip(starts, spans, strict=True)
        paths = torch.tensor([(start, n + 1) for start, span in pairs for n in range(span.start, len(span.slots))])
        width = sizes["WIDTH"] + (sizes["HEADS"] + 2 * sizes["KEY_HEADS"]) * sizes["SIZE"] + 2 * sizes["INNER"]
        spare = self._spare(hidden := self._panels(x), width)
        self.library("body", hidden, cos, sin, seen, paths, self.addresses, cache, spare, depth, cache.shape[1], len(x))

        last, logits = self._panels(hidden.mT.flatten(0, 1)[rows]), torch.empty(len(rows), sizes["VOCABULARY"])
        head, spare = self.network.model.get_output_embeddings().weight, self._spare(last, sizes["VOCABULARY"])
        self.library("head", logits, last, body.norm.weight, head, spare, len(rows))
        return logits

    def _panels(self, rows: Tensor) -> Tensor:
        """[tokens, width] as [panels, width, lanes]."""
        padded = torch.nn.functional.pad(rows.float(), (0, 0, 0, -len(rows) % self.library.lanes))
        return padded.unflatten(0, (-1, self.library.lanes)).mT.contiguous()

    def _spare(self, panels: Tensor, width: int) -> Tensor:
        if len(self.spare) < (size := len(panels) * width * self.library.lanes):
            self.spare = torch.empty(size)
        return self.spare
