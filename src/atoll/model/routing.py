"""Record which experts a mixture's routers choose, or make them take given ones (routing replay, Ma et al. 2025).

Routers differ in how they score experts and weigh them, but they choose with a last call of `topk`. That call is
intercepted, and the rest is the model's own code. So the weights of the given experts come from this model's scores,
and the router gets its gradient. A trial at the start shows whether this holds for a model.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

ROUTER_NAMES = ("gate", "router")  # of the module beside `experts`
FREE = -1  # in place of a token's experts, this lets the router choose

Choose = Callable[[Tensor, Tensor], Tensor]  # takes the scores and the router's own choice, and returns the one to use


class RoutedPass:
    """The routing of the forward pass that runs inside this context manager.

    Its tensors are [layers, tokens, k], with rows of tokens flattened. They stay on the device, and no layer waits for
    them. `chosen` gets each router's own choice, and stays zero in other layers. `forced` has the experts to use.
    """

    def __init__(self, chosen: Tensor, forced: Tensor | None = None) -> None:
        self.chosen = chosen
        self.forced = forced
        self.layers: set[int] = set()  # those whose routers have run

    def __enter__(self) -> Self:
        self._reset = _current_pass.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current_pass.reset(self._reset)

    def choose(self, layer: int, scores: Tensor, own: Tensor) -> Tensor:
        self.layers.add(layer)
        self.chosen[layer] = own.flatten(0, -2)
        if self.forced is None:
            return own
        forced = self.forced[layer].view_as(own)
        return torch.where(forced == FREE, own, forced)


_current_pass: ContextVar[RoutedPass | None] = ContextVar("routed_pass", default=None)


def checkpoint_contexts() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    """As `checkpoint`'s `context_fn`, this recomputes a layer with its own pass's experts, whatever has run since."""
    return nullcontext(), _current_pass.get() or nullcontext()


class _Intercept(TorchFunctionMode):
    """Gives `choose` the result of a router's call of `topk` with this `number`, or of every call."""

    def __init__(self, choose: Choose, number: int | None = None) -> None:
        super().__init__()
        self._choose = choose
        self._number = number
        self._calls = 0
        self._masked: Tensor | None = None  # the latest result of `masked_fill`
        self._unmasked: Any = None  # and its input

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.masked_fill, Tensor.masked_fill):
            self._masked, self._unmasked = result, args[0]
        if func not in (torch.topk, Tensor.topk):
            return result
        self._calls += 1
        if self._number not in (None, self._calls):
            return result
        # A router that first chooses groups masks the other groups' scores, and a given expert may be among those.
        scores = self._unmasked if args[0] is self._masked else args[0]
        experts = self._choose(scores, result.indices)
        if experts is result.indices:
            return result
        return torch.return_types.topk((scores.gather(-1, experts), experts))


@dataclass(frozen=True)
class Routers:
    """The routers of a model, which take part in any `RoutedPass`."""

    layers: int  # all of the model's, with or without a router
    experts: int
    k: int  # the experts for each token in a layer
    device: torch.device

    def record(self, tokens: int) -> RoutedPass:
        return RoutedPass(torch.zeros(self.layers, tokens, self.k, dtype=torch.int16, device=self.device))

    def replay(self, forced: Tensor) -> RoutedPass:
        """`forced` must be on the device already."""
        return RoutedPass(torch.zeros_like(forced), forced)


def find_routers(layers: nn.ModuleList) -> dict[nn.Module, int]:
    """Return each router, with the index of its layer."""
    routers: dict[nn.Module, int] = {}
    for index, layer in enumerate(layers):
        for block in layer.modules():
            children = dict(block.named_children())
            if "experts" in children:
                routers |= {children[name]: index for name in ROUTER_NAMES if name in children}
    return routers


def attach(routers: dict[nn.Module, int], layers: int, forward: Callable[[], Tensor]) -> Routers | None:
    """Make the routers take part in a `RoutedPass`, or leave them as they are and return None if replay would not work.

    `forward` returns the hidden states, [tokens, width], of a trial that runs a router of every class.
    """
    expected, calls = _topk_calls(routers, forward)
    last_shapes = {shapes[-1] for shapes in calls.values()}
    if len(last_shapes) != 1 or len(set(routers.values())) < len(routers):
        return None
    ((tokens, experts, k),) = last_shapes
    if tokens != len(expected):
        return None
    count_of_class = {type(router): len(shapes) for router, shapes in calls.items()}
    choosing = {router: layer for router, layer in routers.items() if type(router) in count_of_class}
    for router, layer in choosing.items():
        router.forward = partial(_route, router.forward, layer, count_of_class[type(router)])
    found = Routers(layers, experts, k, expected.device)
    if _passes_trial(found, forward, expected):
        return found
    for router in choosing:
        del router.forward
    return None


def _route(forward: Callable[..., Any], layer: int, last_call: int, *args: Any, **kwargs: Any) -> Any:
    routed = _current_pass.get()
    if not routed:
        return forward(*args, **kwargs)
    with _Intercept(partial(routed.choose, layer), last_call):
        return forward(*args, **kwargs)


def _topk_calls(
    routers: dict[nn.Module, int], forward: Callable[[], Tensor]
) -> tuple[Tensor, dict[nn.Module, list[tuple[int, int, int]]]]:
    """Run the trial. Return its result, and the rows, columns and `k` of each router's calls of `topk`."""
    calls: dict[nn.Module, list[tuple[int, int, int]]] = {}

    def note(router: nn.Module, scores: Tensor, own: Tensor) -> Tensor:
        calls.setdefault(router, []).append((scores.shape[:-1].numel(), scores.shape[-1], own.shape[-1]))
        return own

    def watched(router: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _Intercept(partial(note, router)):
            return type(router).forward(router, *args, **kwargs)

    for router in routers:
        router.forward = partial(watched, router)
    try:
        return forward(), calls
    finally:
        for router in routers:
            del router.forward


def _passes_trial(routers: Routers, forward: Callable[[], Tensor], expected: Tensor) -> bool:
    """The routers' own choices must give the same result when replayed in another order, and other choices must not."""
    with routers.record(len(expected)) as recorded:
        forward()
    with routers.replay(recorded.chosen.flip(-1)):
        same = forward()
    with routers.replay((recorded.chosen + 1) % routers.experts):
        other = forward()
    tolerance = 1e-3 * expected.abs().max()
    return bool((same - expected).abs().max() <= tolerance < (other - expected).abs().max())
