"""The sampler's forward pass as one call to `kernel.c`, which is compiled for this processor and this model.

With few rows, torch's products first wait for a weight and then compute with it. The kernel does both at once.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from atoll.model.network import Network
from atoll.sample.store import Span, Store

COMPILE = ["gcc", "-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
PARTS = [
    "input_layernorm.weight",
    *(f"self_attn.{name}_proj.{part}" for name in "qkv" for part in ("weight", "bias")),
    *(f"self_attn.{name}.weight" for name in ("q_norm", "k_norm", "o_proj")),
    "post_attention_layernorm.weight",
    *(f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")),
]


class Kernel:
    """It reads the network's own tensors, so it has no copy to renew when they change."""

    def __init__(self, network: Network, library: ctypes.CDLL, sizes: dict[str, Any]) -> None:
        self.network, self.library, self.sizes = network, library, sizes
        self.lanes = ctypes.c_int.in_dll(library, "lanes").value
        self.layers = [[*map(dict(layer.named_parameters()).get, PARTS)] for layer in network.body.layers]
        self.spare = torch.empty(0)

    @classmethod
    def build(cls, network: Network) -> Self | None:
        """None unless the model fits it, and GCC is here to compile it."""
        config, head = network.config, network.model.get_output_embeddings()
        if not network.is_direct or network.hardware.precision != "fp32" or type(head) is not torch.nn.Linear:
            return None
        layer = network.body.layers[0]
        sizes = {
            "WIDTH": config.hidden_size,
            "INNER": config.intermediate_size,
            "SIZE": layer.self_attn.head_dim,
            "VOCABULARY": head.out_features,
        }
        if any(size % 8 for size in sizes.values()) or dict(layer.named_parameters()).keys() - PARTS:
            return None
        sizes |= {"LAYERS": len(network.body.layers), "EPSILON": config.rms_norm_eps, "SCALE": layer.self_attn.scaling}
        sizes |= {"HEADS": config.num_attention_heads, "KEY_HEADS": config.num_key_value_heads}
        library = _compiled(*COMPILE, *(f"-D{name}={value}" for name, value in sizes.items()))
        return cls(network, library, sizes) if library else None

    def logits(self, inputs: dict[str, Tensor], store: Store, spans: list[Span], slots: int, rows: list[int]) -> Tensor:
        """For `rows` of the spans' tokens, whose keys and values all go into `store`."""
        body, sizes = self.network.body, self.sizes
        x = (body.embed_tokens(inputs["input_ids"]) if "input_ids" in inputs else inputs["inputs_embeds"])[0]
        cos, sin = (self._panels(each[0]) for each in body.rotary_emb(x, inputs["position_ids"]))
        like = x.new_empty(sizes["KEY_HEADS"], 0, sizes["SIZE"])
        cache = [[store.room((n, kind), like, slots) for kind in ("key", "value")] for n in range(sizes["LAYERS"])]
        paths = [span.slots[:stop] for span in spans for stop in range(span.start + 1, len(span.slots) + 1)]
        written, keys = torch.tensor([path[-1] for path in paths]), self._keys(paths, slots)
        hidden, weights = self._panels(x), (_addresses(self.layers), _addresses(cache))
        width = sizes["WIDTH"] + (sizes["HEADS"] + 2 * sizes["KEY_HEADS"]) * sizes["SIZE"] + 2 * sizes["INNER"]
        spare = self._spare(hidden, width)
        _call(self.library.body, hidden, cos, sin, written, *keys, *weights, spare, cache[0][0].shape[1], len(x))

        last, logits = self._panels(hidden.mT.flatten(0, 1)[rows]), x.new_empty(len(rows), sizes["VOCABULARY"])
        head, spare = self.network.model.get_output_embeddings().weight, self._spare(last, sizes["VOCABULARY"])
        _call(self.library.head, logits, last, body.norm.weight, head, spare, len(rows))
        return logits

    def _panels(self, rows: Tensor) -> Tensor:
        """[tokens, width] as [panels, width, lanes]."""
        padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % self.lanes))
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


def _call(function: Any, *arguments: Tensor | int) -> None:
    """Each function takes the number of threads last."""
    assert all(isinstance(each, int) or each.is_contiguous() for each in arguments)
    words = [ctypes.c_int64(each) if isinstance(each, int) else ctypes.c_void_p(each.data_ptr()) for each in arguments]
    function(*words, ctypes.c_int64(torch.get_num_threads()))


@cache
def _compiled(*command: str) -> ctypes.CDLL | None:
    """It takes about a second. Nothing is stored, so no other processor can be handed this one's code."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            files = [Path(__file__).with_suffix(".c"), "-o", library := f"{folder}/kernel.so", "-lm"]
            subprocess.run([*command, *map(str, files)], check=True, capture_output=True)
            return ctypes.CDLL(library)
        except (OSError, subprocess.CalledProcessError):
            return None
