"""Expert parallelism (Lepikhin et al. 2020), in which each rank keeps some of each layer's experts.

Experts are most of a mixture's weights, so tokens travel to them, and FSDP need not gather all of them on every rank.
Each rank routes its own tokens. An all-to-all sends a copy of each token to the rank of each expert that it chose, and
a second one brings the results back. Routers and shared experts are left as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from atoll.core.errors import UserError
from atoll.learn.ranks import Ranks
from atoll.model.network import Network


def split_experts(network: Network, ranks: Ranks) -> dict[str, int]:
    """Shrink the experts of an unloaded network to one rank's. Return the dimension on which each weight is split."""
    blocks = network.expert_blocks()
    has_all_layers = len(network.layers()) == network.config.num_hidden_layers  # a critic may keep only dense ones
    if not blocks and has_all_layers and getattr(network.config, "num_experts_per_tok", None):
        raise UserError(f"learner.expert_parallel: the experts of {type(network.model).__name__} cannot be found")
    split: set[int] = set()  # the `id` of each weight
    for block in blocks:
        # An adapter wraps the experts once for each weight that it adapts.
        *adapters, experts = _wrapped_modules(block)
        _require_splittable(network, experts, ranks.expert_size)
        experts.num_experts //= ranks.expert_size
        for weight in experts.parameters(recurse=False):
            weight.data = weight.data.new_empty(experts.num_experts, *weight.shape[1:])
            split.add(id(weight))
        experts.forward = partial(_forward, ranks, experts.num_experts, experts.forward)
        first = ranks.expert_rank * experts.num_experts
        for adapter in adapters:
            own = slice(first, first + experts.num_experts)
            adapter.get_delta_factors = partial(_own_factors, adapter.get_delta_factors, own)
    return {name: 0 for name, weight in network.parameters().items() if id(weight) in split}


def _wrapped_modules(block: nn.Module) -> list[Any]:
    modules: list[Any] = [block]
    while hasattr(modules[-1], "base_layer"):
        modules.append(modules[-1].base_layer)
    return modules


def _require_splittable(network: Network, experts: Any, count: int) -> None:
    # transformers gives this attribute to experts with its common interface, whose weights have a row for each expert.
    if not hasattr(experts, "is_transposed") or not hasattr(experts, "num_experts"):
        kind = type(network.model).__name__
        raise UserError(f"learner.expert_parallel: {kind} computes its experts in a way of its own")
    if experts.num_experts % count:
        raise UserError(f"learner.expert_parallel = {count} does not divide the model's {experts.num_experts} experts")


def _own_factors(all_factors: Callable[[str], Any], own: slice, adapter_name: str) -> tuple[Tensor, Tensor, float]:
    """Return the factors of this rank's experts. peft interleaves all experts in one matrix, which is not split."""
    left, right, scale = all_factors(adapter_name)
    return left[own], right[own], scale


def _forward(
    ranks: Ranks,
    own_count: int,
    own_forward: Callable[..., Tensor],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Stand in for the experts' forward pass. The states are [tokens, width], and the other two are [tokens, k]."""
    exchange = partial(_exchange, ranks, own_count, own_forward)
    if ranks.tensor_size == 1:
        return exchange(hidden_states, top_k_index, top_k_weights)
    # Tensor-parallel ranks have the same tokens, so each sends only a share of them.
    tokens = len(hidden_states)
    start = tokens * ranks.tensor_rank // ranks.tensor_size
    stop = tokens * (ranks.tensor_rank + 1) // ranks.tensor_size
    share = exchange(hidden_states[start:stop], top_k_index[start:stop], top_k_weights[start:stop])
    return ranks.all_reduce(functional.pad(share, (0, 0, start, tokens - stop)), "tensor")


def _exchange(
    ranks: Ranks, own_count: int, own_forward: Callable[..., Tensor], hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Send each token to its `chosen` experts, and return the weighted sum of their outputs."""
    size, k = ranks.expert_size, chosen.shape[1]
    choices = chosen.flatten().long()
    order = choices.argsort(stable=True)  # by expert, and so by rank
    # `bincount` would wait for the device.
    sent_by_expert = choices.new_zeros(size * own_count).index_add_(0, choices, torch.ones_like(choices))
    received_by_expert = ranks.all_to_all(sent_by_expert, [own_count] * size, [own_count] * size)
    sent, received = torch.stack([sent_by_expert, received_by_expert]).view(2, size, own_count).sum(-1).tolist()

    rows = ranks.all_to_all(hidden.index_select(0, order // k), sent, received)
    own_experts = torch.arange(own_count, device=hidden.device).repeat(size)
    expert_of_row = own_experts.repeat_interleave(received_by_expert, output_size=len(rows))
    # With one more row, a rank that got no token still has a backward pass, which the others need it to join.
    rows = functional.pad(rows, (0, 0, 0, 1))
    expert_of_row = functional.pad(expert_of_row, (0, 1))
    outputs = own_forward(rows, expert_of_row[:, None], weights.new_ones(len(rows), 1))[:-1]

    returned = ranks.all_to_all(outputs, received, sent).index_select(0, order.argsort())
    return (returned.view(len(hidden), k, outputs.shape[1]) * weights[..., None]).sum(1).to(hidden.dtype)
