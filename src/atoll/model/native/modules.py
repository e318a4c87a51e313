"""Put the kernels into a model's modules. The matrix products stay PyTorch's."""

from functools import partial
from typing import Any

from torch import Tensor

from atoll.model.attention import Attend
from atoll.model.native.functions import Attention, Gated, Norm, Rotate
from atoll.model.native.library import Library


def attach(library: Library, body: Any) -> None:
    for module in body.modules():
        for ending, forward in (("RMSNorm", _norm), ("MLP", _mlp), ("Attention", _attention)):
            if type(module).__name__.endswith(ending):
                module.forward = partial(forward, library, module)
        if hasattr(module, "lora_A"):
            module.forward = partial(_adapted, module)


def tree_attention(library: Library, ends: Tensor) -> Attend:
    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        return Attention.apply(library, ends, *(each.transpose(0, 1) for each in (query, key, value))).transpose(0, 1)

    return attend


def _norm(library: Library, norm: Any, x: Tensor) -> Tensor:
    return Norm.apply(library, x, norm.weight)


def _adapted(layer: Any, x: Tensor) -> Tensor:
    """A LoRA layer that adds in place. peft's makes three more tensors as large, which fragment the heap."""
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
    own: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attend: Attend,
    **_: Any,
) -> tuple[Tensor, None]:
    """For one row of tokens."""
    shape = 1, hidden_states.shape[1], -1, own.head_dim
    query, key, value = (projection(hidden_states).view(shape) for projection in (own.q_proj, own.k_proj, own.v_proj))
    if hasattr(own, "q_norm"):
        query, key = own.q_norm(query), own.k_norm(key)
    query, key = (Rotate.apply(library, each, *position_embeddings, 1) for each in (query, key))
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    out = attend(own.layer_idx, query, key, value, own.scaling, 0)
    return own.o_proj(out.transpose(0, 1).reshape(shape[:3])), None
