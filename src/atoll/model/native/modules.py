"""Replace the forward passes of a model's modules with ones that call the C kernels.

PyTorch still computes the matrix products.
"""

from functools import partial
from typing import Any

from torch import Tensor

from atoll.model.attention import Attend
from atoll.model.native.functions import Attention, Gated, Norm, Rotate
from atoll.model.native.library import Library


def attach(library: Library, body: Any) -> None:
    forwards: dict[str, Any] = {"RMSNorm": _norm, "MLP": _mlp, "Attention": _attention}
    for module in body.modules():
        for class_suffix, forward in forwards.items():
            if type(module).__name__.endswith(class_suffix):
                module.forward = partial(forward, library, module)
        if hasattr(module, "lora_A"):
            module.forward = partial(_lora_linear, module)


def tree_attention(library: Library, ends: Tensor) -> Attend:
    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
        return Attention.apply(library, ends, query, key, value).transpose(0, 1)

    return attend


def _norm(library: Library, norm: Any, x: Tensor) -> Tensor:
    return Norm.apply(library, x, norm.weight)


def _lora_linear(layer: Any, x: Tensor) -> Tensor:
    """Add the adapter's output in place. peft makes three more tensors of that size, which fragment the heap."""
    rows = x.flatten(0, -2)
    out = layer.base_layer(rows)
    if not layer.disable_adapters:
        out.addmm_(layer.lora_A["default"](rows) * layer.scaling["default"], layer.lora_B["default"].weight.T)
    return out.unflatten(0, x.shape[:-1])


def _mlp(library: Library, mlp: Any, x: Tensor) -> Tensor:
    if hasattr(mlp, "input_linear"):  # Granite 4 has the gate's and the up projection's weights in one matrix
        return mlp.output_linear(Gated.apply(library, mlp.input_linear(x)))
    return mlp.down_proj(Gated.apply(library, mlp.gate_proj(x), mlp.up_proj(x)))


def _attention(
    library: Library,
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attend: Attend,
    **_: Any,
) -> tuple[Tensor, None]:
    """Run an attention module on `hidden_states` of [1, tokens, width]."""
    tokens = hidden_states.shape[1]
    shape = (1, tokens, -1, module.head_dim)
    query = module.q_proj(hidden_states).view(shape)
    key = module.k_proj(hidden_states).view(shape)
    value = module.v_proj(hidden_states).view(shape)
    if hasattr(module, "q_norm"):
        query = module.q_norm(query)
        key = module.k_norm(key)
    query = Rotate.apply(library, query, *position_embeddings, 1)
    key = Rotate.apply(library, key, *position_embeddings, 1)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    out = attend(module.layer_idx, query, key, value, module.scaling, 0)  # [heads, tokens, head size]
    return module.o_proj(out.transpose(0, 1).reshape(1, tokens, -1)), None
