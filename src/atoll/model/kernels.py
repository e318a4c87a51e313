"""The learner's attention kernels by name, and a trial of one before any weights load."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atoll.core.errors import UserError, describe
from atoll.core.records import Check
from atoll.model.attention import Attend, Spans, TreeAttention
from atoll.model.branches import BranchAttention
from atoll.model.hardware import Hardware
from atoll.model.native.library import Library, Unfit
from atoll.model.native.modules import tree_attention
from atoll.model.network import Network
from atoll.model.probe import backward
from atoll.model.settings import ModelSettings

# Of the norm of the output, and of each gradient.
TOLERANCE = {"fp32": 5e-3, "bf16": 5e-2}


def for_tree(ends: Tensor, positions: Tensor, kernel: str, spans: Spans | None = None) -> Attend:
    """The keys are those of all tokens, and the queries those in `spans`."""
    if kernel == "flex_attention":
        return FlexAttention(ends, positions, spans)
    return (BranchAttention if kernel.startswith("flash") else TreeAttention)(ends, positions, kernel, spans)


def for_network(network: Network, ends: Tensor, positions: Tensor) -> Attend:
    """The same for a whole tree, which a network's own kernel can take."""
    if network.native and network.kernel == "auto":
        return tree_attention(network.native, ends)
    return for_tree(ends, positions, network.kernel)


class FlexAttention:
    def __init__(self, ends: Tensor, positions: Tensor, spans: Spans | None = None) -> None:
        self.ends, self.positions = ends, positions
        self.queries = torch.cat([torch.arange(s.start, s.stop) for s in spans or [range(len(ends))]]).to(ends.device)
        self.masks: dict[int, Any] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        make_mask, flex = _flex(query.is_cuda)
        if window not in self.masks:
            # The kernel asks about whole blocks of 128, so also about tokens past the end.
            queries, ends, positions = (
                torch.nn.functional.pad(each, (0, 128)) for each in (self.queries, self.ends, self.positions)
            )
            oldest = positions[queries] - (window or len(ends))

            def visible(row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
                return (j <= queries[i]) & (queries[i] < ends[j]) & (positions[j] > oldest[i])

            self.masks[window] = make_mask(visible, None, None, len(self.queries), len(self.ends), query.device)
        return flex(query[None], key[None], value[None], block_mask=self.masks[window], scale=scale, enable_gqa=True)[0]


@cache
def _flex(compiled: bool) -> list[Callable[..., Any]]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    functions: list[Callable[..., Any]] = [create_block_mask, flex_attention]
    # With `fullgraph`, what does not compile raises, and does not go on as unfused code.
    options: dict[str, Any] = {"dynamic": True, "fullgraph": True, "recompile_limit": 64}
    return [torch.compile(each, **options) for each in functions] if compiled else functions


def check(settings: ModelSettings, folder: Path, hardware: Hardware) -> Check:
    try:
        found = verify(network := Network(folder, hardware, settings.attention))
    except UserError as error:
        return Check("attention", False, str(error))
    try:
        cause = "" if backward(network, partial(for_tree, kernel=network.kernel)) else "its gradient is not finite"
    except Exception as error:
        cause = describe(error).splitlines()[0]
    advice = 'set model.precision = "fp32", or uninstall the package of the kernel that is named'
    return Check("attention", not cause, f"the model's layers fail ({cause}): {advice}" if cause else found)


def why_not_native(folder: Path, hardware: Hardware) -> str | None:
    """Why this model cannot have the CPU kernels here, or None if it can."""
    network = Network(folder, hardware)
    try:
        Library(network.body, hardware.precision)
    except Unfit as reason:
        return str(reason) if network.shares_prefixes else f"{reason}. Nor can its layers compute a shared prefix once"
    return None


def verify(network: Network) -> str:
    """Run its kernel forward and backward on a small tree, against the math kernel. Returns what was found."""
    kernel, hardware = network.kernel, network.hardware
    place = f"{hardware.device} in {hardware.precision}"
    if not network.takes_kernel and network.config._attn_implementation == "eager":
        return f"this architecture computes its own unfused attention, on {place}"
    try:
        found, expected = _trial(network, kernel, hardware.dtype), _trial(network, "unfused", torch.float32)
        error = float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]).max())
        if error <= TOLERANCE[hardware.precision]:
            return f"{kernel} ran forward and backward on {place}, within {error:.0e} of the math kernel"
        cause = f"its results differ from the math kernel's by {error:.0e}"
    except Exception as failure:
        cause = describe(failure).splitlines()[0]
    instead = "unfused" if kernel == "auto" else "auto"
    raise UserError(f'model.attention = "{kernel}" fails on {place} ({cause}): set model.attention = "{instead}"')


@torch.enable_grad()
def _trial(network: Network, kernel: str, dtype: torch.dtype) -> list[Tensor]:
    config, generator = network.config, torch.Generator().manual_seed(0)
    heads = config.num_attention_heads
    shared = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    value_size = getattr(config, "v_head_dim", None) or size
    # A prompt of 150 tokens, with replies of 90 and 61.
    ends = torch.tensor([301] * 150 + [240] * 90 + [301] * 61, device=network.device)
    positions = torch.tensor([*range(240), *range(150, 211)], device=network.device)
    *inputs, upstream = (
        torch.randn(301, *shape, generator=generator).to(network.device, dtype).transpose(0, 1).requires_grad_()
        for shape in ((heads, size), (shared, size), (shared, value_size), (heads, value_size))
    )
    window = 100 if getattr(config, "sliding_window", None) else 0
    output = for_tree(ends, positions, kernel)(0, inputs[0], inputs[1], inputs[2], size**-0.5, window)
    return [each.detach().float() for each in (output, *torch.autograd.grad(output, inputs, upstream))]
