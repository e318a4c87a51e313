"""Cut a model into the stages of a pipeline, each of which computes some consecutive layers.

The first stage also has the embeddings, and the last one has the final norm and the head. Every stage runs the model's
own forward pass, which makes the masks and rotary angles, with stand-ins for the modules of the other stages.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from atoll.core.errors import UserError
from atoll.learn.ranks import Ranks
from atoll.model.architecture import ROWS, small_random_model
from atoll.model.attention import TreeAttention, rows_as_tree
from atoll.model.network import Network


def layers_by_stage(layers: int, stages: int) -> list[range]:
    """Divide the layers evenly. The last stage, which also computes the logits, never has more than another."""
    cuts = [layers - layers * (stages - stage) // stages for stage in range(stages + 1)]
    return [range(start, stop) for start, stop in pairwise(cuts)]


def stages_of_weights(network: Network, stages: int) -> dict[str, list[int]]:
    """Return the stages that compute with each weight. Only tied embeddings have two: the first and the last."""
    if stages == 1:
        return {name: [0] for name in network.parameters()}
    _require_divisible(network, stages)
    layers = network.layers()
    by_id = {id(weight): [0] for weight in network.model.get_input_embeddings().parameters()}
    for stage, own in enumerate(layers_by_stage(len(layers), stages)):
        by_id |= {id(weight): [stage] for index in own for weight in layers[index].parameters()}
    head = network.model.get_output_embeddings()
    if head is not None and id(head.weight) in by_id:
        by_id[id(head.weight)] = [0, stages - 1]
    return {name: by_id.get(id(weight), [stages - 1]) for name, weight in network.parameters().items()}


def only_stage(network: Network, ranks: Ranks, received: Tensor | None) -> AbstractContextManager[None]:
    """Make the body compute only this rank's stage. `received` is what the stage before it computed."""
    if ranks.pipeline_size == 1:
        return nullcontext()
    return _only_layers(network, layers_by_stage(len(network.layers()), ranks.pipeline_size)[ranks.stage], received)


@contextmanager
def _only_layers(network: Network, own: range, received: Tensor | None) -> Iterator[None]:
    """Make the body compute only these layers, from the [tokens, width] states that the layer before them gave."""
    layers = network.layers()
    stand_ins: dict[nn.Module, Callable[..., Tensor]] = {}
    if received is not None:
        stand_ins[network.model.get_input_embeddings()] = lambda ids: received.view(*ids.shape, -1)
        stand_ins |= dict.fromkeys(layers[: own.start], lambda hidden, *_, **__: received.view_as(hidden))
    if own.stop < len(layers):
        stand_ins |= dict.fromkeys([*layers[own.stop :], *_final_modules(network)], lambda hidden, *_, **__: hidden)
    with ExitStack() as stack:
        for module, stand_in in stand_ins.items():
            stack.enter_context(_replaced_forward(module, stand_in))
        yield


@contextmanager
def _replaced_forward(module: Any, forward: Callable[..., Tensor]) -> Iterator[None]:
    earlier = vars(module).get("forward")  # gradient checkpointing may have replaced it already
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if earlier:
            module.forward = earlier


def _final_modules(network: Network) -> list[nn.Module]:
    """Return the body's norms that come after its layers. Usually there is one."""
    children = list(network.body.children())
    first_layer = network.layers()[0]
    stack = next(index for index, child in enumerate(children) if first_layer in child.modules())
    return [child for child in children[stack + 1 :] if "Norm" in type(child).__name__]


def _require_divisible(network: Network, stages: int) -> None:
    kind = type(network.model).__name__
    layers = network.layers()
    if network.tower:
        raise UserError("learner.pipeline_parallel cannot train a vision model")
    if len(layers) < stages:
        raise UserError(f"learner.pipeline_parallel = {stages} is more than the {len(layers)} layers of {kind}")
    known = [network.model.get_input_embeddings(), *layers, *_final_modules(network)]
    known_weights = [id(weight) for module in known for weight in module.parameters()]
    has_other_weights = sorted(known_weights) != sorted(id(weight) for weight in network.body.parameters())
    shares_keys = getattr(network.config, "num_kv_shared_layers", 0)  # in late layers, which the trial does not have
    if has_other_weights or shares_keys or not _passes_trial(network):
        raise UserError(
            f"learner.pipeline_parallel cannot cut {kind} into stages: it is not just embeddings,"
            " layers that pass on only their hidden states, and a norm"
        )


@torch.no_grad()
def _passes_trial(network: Network) -> bool:
    """Return True if a small random model gives the same states with a stage for each layer as it does whole."""
    dtype = network.hardware.dtype
    rows = torch.tensor(ROWS, device=network.device)
    attend = TreeAttention(*rows_as_tree(rows)) if network.accepts_attend else None
    compute = partial(network.hidden_rows, rows, attend)
    with (
        network.adapter.disabled() if network.adapter else nullcontext(),  # peft would keep the random experts
        small_random_model(network, dtype),
        suppress(RuntimeError, TypeError, ValueError, KeyError, AttributeError),
    ):
        expected = compute().float()
        hidden = None
        for index in range(len(network.layers())):
            if hidden is not None and (hidden.dtype != dtype or hidden.shape[1:] != (network.config.hidden_size,)):
                return False
            with _only_layers(network, range(index, index + 1), hidden):
                hidden = compute()
        assert hidden is not None
        return bool((hidden - expected).norm() <= 4 * torch.finfo(dtype).resolution * expected.norm())
    return False
