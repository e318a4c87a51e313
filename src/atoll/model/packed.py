"""Faster linear layers for sampling on a CPU.

oneDNN packs a weight into its own layout before it multiplies by it. With the few rows of a decoding step, that costs
as much as the product. So we keep a packed copy of each large weight, made once for each policy version.
"""

import platform
from functools import partial

import torch
from torch import Tensor, nn

SMALLEST = 2**16  # a weight with fewer values is not worth packing
MAX_BYTES = 2**32  # for all copies together


class PackedWeights:
    """The packed copies of a model's weights. They are used only in `inference_mode`, which only the sampler enters."""

    def __init__(self) -> None:
        self._copies: dict[nn.Linear, Tensor] = {}
        self._layers: list[nn.Linear] = []

    def attach(self, model: nn.Module) -> None:
        """Replace the forward pass of the model's large linear layers."""
        if not torch.backends.mkldnn.is_available() or platform.machine() not in ("x86_64", "AMD64"):
            return
        bytes_left = MAX_BYTES
        for layer in model.modules():
            if type(layer) is not nn.Linear or layer.weight.numel() < SMALLEST or layer.weight.nbytes > bytes_left:
                continue
            if layer.weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
                bytes_left -= layer.weight.nbytes
                self._layers.append(layer)
                layer.forward = partial(self._forward, layer)  # type: ignore[method-assign]

    @property
    def is_attached(self) -> bool:
        return bool(self._layers)

    def clear(self) -> None:
        """Drop the copies. Call this whenever the weights change."""
        self._copies.clear()

    def read_back(self, weight: Tensor) -> Tensor:
        """Return the values that the sampler really multiplies by in place of `weight`."""
        layer = next((layer for layer in self._layers if layer.weight is weight), None)
        return weight if layer is None else self._packed_copy(layer).to_dense()

    def _packed_copy(self, layer: nn.Linear) -> Tensor:
        if layer not in self._copies:
            self._copies[layer] = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
        return self._copies[layer]

    def _forward(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        if not torch.is_inference_mode_enabled() or not inputs.numel():
            return nn.functional.linear(inputs, layer.weight, layer.bias)
        return torch.ops.mkldnn._linear_pointwise.default(inputs, self._packed_copy(layer), layer.bias, "none", [], "")
