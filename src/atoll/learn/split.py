"""Tensor parallelism (Shoeybi et al. 2019): each rank keeps some of the heads, columns or experts of each layer.

The model's own plan says which. A rank's slices are plain tensors, so peft's layers and FSDP need no special case.
Every rank has a share of the loss, so a weight that is not split gets a share of its gradient on each.
"""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from atoll.core.errors import UserError
from atoll.learn.ranks import Ranks
from atoll.model.lora import plain
from atoll.model.network import Network

# For each style in transformers' plans, the dimension on which each weight of such a layer is split.
DIMENSIONS: dict[str | None, dict[str, int]] = {
    "colwise": {"weight": 0, "bias": 0, "lora_B.default.weight": 0},
    "rowwise": {"weight": 1, "lora_A.default.weight": 1},
    "replicated_with_grad_allreduce": {},
}


def split(network: Network, ranks: Ranks) -> dict[str, int]:
    """Shrink a skeleton's weights to one rank's slices. Returns the dimension on which each was split."""
    plan, count = getattr(network.config, "base_model_tp_plan", None) or {}, ranks.tensor
    heads = getattr(network.config, "num_key_value_heads", None) or network.config.num_attention_heads
    if heads % count:
        raise UserError(f"learner.tensor_parallel = {count} does not divide the model's {heads} key-value heads")
    cuts: dict[int, int] = {}
    for path, block in network.body.named_modules():
        pattern = re.sub(r"\d+", "*", path)
        layers = {
            layer: plan.get(f"{pattern}.{name}") for name, layer in block.named_children() if list(layer.parameters())
        }
        # Only a block that the plan covers wholly: others, such as linear attention, run on every rank.
        if "rowwise" in layers.values() and {*layers.values()} <= DIMENSIONS.keys() and not block._parameters:
            for layer, style in layers.items():
                for name, weight in layer.named_parameters():
                    if (dimension := DIMENSIONS[style].get(plain(f".{name}")[1:])) is not None:
                        cuts[id(weight)] = dimension
                if style == "rowwise":
                    layer.register_forward_hook(partial(_add_up, ranks))
        # An adapter on fused experts mixes them in one matrix, so those stay whole.
        elif hasattr(block, "_is_expert_parallel") and "base_layer" not in path and not block.num_experts % count:
            cuts |= {id(weight): 0 for weight in block.parameters(recurse=False)}
            block.num_experts, block._is_expert_parallel = block.num_experts // count, True
            block.register_forward_pre_hook(partial(_own_routes, ranks.rank % count))
            block.register_forward_hook(partial(_add_up, ranks))
    if not cuts:
        raise UserError(f"learner.tensor_parallel: {type(network.model).__name__} has no plan for splitting its layers")
    dimensions = {name: cuts[id(weight)] for name, weight in network.parameters().items() if id(weight) in cuts}
    for name, dimension in dimensions.items():
        weight = network.model.get_parameter(name)
        if (size := weight.shape[dimension]) % count:
            raise UserError(f"learner.tensor_parallel = {count} does not divide the {size} features of {plain(name)}")
        weight.data = torch.empty_like(weight.data.chunk(count, dimension)[0], memory_format=torch.contiguous_format)
    return dimensions


def _add_up(ranks: Ranks, layer: nn.Module, _: Any, output: Tensor) -> Tensor:
    total, bias = ranks.total(output, "tensor"), getattr(layer, "bias", None)
    return total if bias is None else total - (ranks.tensor - 1) * bias  # each rank has added it


def _own_routes(rank: int, experts: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """transformers skips a route to the expert one past the last."""
    hidden, chosen, weights = inputs
    foreign = chosen // experts.num_experts != rank
    own = (chosen % experts.num_experts).masked_fill(foreign, experts.num_experts)
    return hidden, own, weights.masked_fill(foreign, 0.0)
