"""Tensor parallelism (Shoeybi et al. 2019), in which each rank keeps some of each layer's heads, columns or experts.

The model's own plan, `base_model_tp_plan`, says how to split each layer. A rank's slices are plain tensors, so peft's
layers and FSDP need no special case. Every rank has a share of the loss, so a weight that is not split gets a share of
its gradient on each rank.
"""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from atoll.core.errors import UserError
from atoll.learn.ranks import Ranks
from atoll.model.lora import original_name
from atoll.model.network import Network

# For each style in transformers' plans, this gives the dimension on which each weight of such a layer is split.
SPLIT_DIMENSIONS: dict[str | None, dict[str, int]] = {
    "colwise": {"weight": 0, "bias": 0, "lora_B.default.weight": 0},
    "rowwise": {"weight": 1, "lora_A.default.weight": 1},
    "replicated_with_grad_allreduce": {},
}
Styles = dict[nn.Module, str | None]  # the plan's style for each layer of a block


def split_layers(network: Network, ranks: Ranks) -> dict[str, int]:
    """Shrink the parameters of an unloaded network to one rank's slices. Return the dimension of each one's split."""
    count = ranks.tensor_size
    heads = getattr(network.config, "num_key_value_heads", None) or network.config.num_attention_heads
    if heads % count:
        raise UserError(f"learner.tensor_parallel = {count} does not divide the model's {heads} key-value heads")

    plan = getattr(network.config, "base_model_tp_plan", None) or {}
    by_id: dict[int, int] = {}  # the dimension for each weight's `id`
    for path, block in network.body.named_modules():
        styles = _styles(plan, path, block)
        if _is_covered(block, styles):
            by_id |= _split_linear_layers(styles, ranks)
        elif ranks.expert_size == 1 and _has_splittable_experts(path, block, count):
            by_id |= _split_experts(block, ranks)
    if not by_id:
        raise UserError(f"learner.tensor_parallel: {type(network.model).__name__} has no plan for splitting its layers")

    dimensions = {name: by_id[id(weight)] for name, weight in network.parameters().items() if id(weight) in by_id}
    for name, dimension in dimensions.items():
        weight = network.model.get_parameter(name)
        size = weight.shape[dimension]
        if size % count:
            features = f"the {size} features of {original_name(name)}"
            raise UserError(f"learner.tensor_parallel = {count} does not divide {features}")
        weight.data = torch.empty_like(weight.data.chunk(count, dimension)[0], memory_format=torch.contiguous_format)
    return dimensions


def _styles(plan: dict[str, str], path: str, block: nn.Module) -> Styles:
    pattern = re.sub(r"\d+", "*", path)
    return {layer: plan.get(f"{pattern}.{name}") for name, layer in block.named_children() if list(layer.parameters())}


def _is_covered(block: nn.Module, styles: Styles) -> bool:
    """Return True if the plan covers all of the block. Other blocks, such as linear attention, run on every rank."""
    used = set(styles.values())
    return "rowwise" in used and used <= SPLIT_DIMENSIONS.keys() and not block._parameters


def _split_linear_layers(styles: Styles, ranks: Ranks) -> dict[int, int]:
    dimensions = {}
    for layer, style in styles.items():
        for name, weight in layer.named_parameters():
            dimension = SPLIT_DIMENSIONS[style].get(original_name(f".{name}").removeprefix("."))
            if dimension is not None:
                dimensions[id(weight)] = dimension
        if style == "rowwise":
            layer.register_forward_hook(partial(_sum_outputs, ranks))
    return dimensions


def _has_splittable_experts(path: str, block: Any, count: int) -> bool:
    # An adapter on fused experts mixes them in one matrix, so adapted experts are not split.
    is_adapted = "base_layer" in path
    return hasattr(block, "_is_expert_parallel") and not is_adapted and block.num_experts % count == 0


def _split_experts(experts: Any, ranks: Ranks) -> dict[int, int]:
    experts.num_experts //= ranks.tensor_size
    experts._is_expert_parallel = True
    experts.register_forward_pre_hook(partial(_route_to_local_experts, ranks.tensor_rank))
    experts.register_forward_hook(partial(_sum_outputs, ranks))
    return {id(weight): 0 for weight in experts.parameters(recurse=False)}


def _sum_outputs(ranks: Ranks, layer: nn.Module, _: Any, output: Tensor) -> Tensor:
    total = ranks.all_reduce(output, "tensor")
    bias = getattr(layer, "bias", None)
    if bias is None:
        return total
    return total - (ranks.tensor_size - 1) * bias  # every rank has added the bias, and it must count only once


def _route_to_local_experts(rank: int, experts: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Renumber the chosen experts for this rank. Those of other ranks get `num_experts`, which transformers skips."""
    hidden, chosen, weights = inputs
    is_remote = chosen // experts.num_experts != rank
    local = (chosen % experts.num_experts).masked_fill(is_remote, experts.num_experts)
    return hidden, local, weights.masked_fill(is_remote, 0.0)
