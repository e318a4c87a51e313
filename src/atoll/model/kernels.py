"""Make the attention kernel that `model.attention` names, and test it before any weights are loaded."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from atoll.core.errors import UserError, describe
from atoll.core.records import Check
from atoll.model import architecture
from atoll.model.attention import Attend, Spans, TreeAttention
from atoll.model.branches import BranchAttention
from atoll.model.hardware import Hardware
from atoll.model.linear_attention import HybridAttention
from atoll.model.native.library import KernelsUnavailable, Library
from atoll.model.native.modules import tree_attention
from atoll.model.network import Network
from atoll.model.settings import ModelSettings

# A kernel's output and gradients may each be off by this share of their norm.
TOLERANCE = {"fp32": 5e-3, "bf16": 5e-2}


def make_attention(ends: Tensor, positions: Tensor, kernel: str, spans: Spans | None = None) -> Attend:
    """Return attention over a tree, with the keys of all tokens and the queries of those in `spans`."""
    if kernel == "flex_attention":
        return FlexAttention(ends, positions, spans)
    if kernel.startswith("flash"):
        return BranchAttention(ends, positions, kernel, spans)
    return TreeAttention(ends, positions, kernel, spans)


def make_network_attention(network: Network, ends: Tensor, positions: Tensor) -> Attend:
    """Return attention over a whole tree. It uses the network's CPU kernel, unless the recipe names another."""
    if network.native and network.kernel == "auto":
        return tree_attention(network.native, ends)
    attend = make_attention(ends, positions, network.kernel)
    return HybridAttention(attend, ends, positions, network.config) if network.shares_linear_state else attend


class FlexAttention:
    """An `Attend` with the same results as `TreeAttention`, computed by PyTorch's `flex_attention`."""

    def __init__(self, ends: Tensor, positions: Tensor, spans: Spans | None = None) -> None:
        self.ends = ends
        self.positions = positions
        spans = spans or [range(len(ends))]
        self.queries = torch.cat([torch.arange(span.start, span.stop) for span in spans]).to(ends.device)
        self.masks: dict[int, Any] = {}  # by window

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        make_mask, flex = _flex_functions(query.is_cuda)
        if window not in self.masks:
            # The kernel asks about whole blocks of 128 tokens, so it also asks about tokens past the end.
            queries, ends, positions = (pad(tensor, (0, 128)) for tensor in (self.queries, self.ends, self.positions))
            oldest = positions[queries] - (window or len(ends))

            def visible(row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
                return (j <= queries[i]) & (queries[i] < ends[j]) & (positions[j] > oldest[i])

            self.masks[window] = make_mask(visible, None, None, len(self.queries), len(self.ends), query.device)
        return flex(query[None], key[None], value[None], block_mask=self.masks[window], scale=scale, enable_gqa=True)[0]


@cache
def _flex_functions(compiled: bool) -> list[Callable[..., Any]]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    functions: list[Callable[..., Any]] = [create_block_mask, flex_attention]
    if not compiled:
        return functions
    # With `fullgraph`, code that does not compile raises an error, and does not silently run unfused.
    options: dict[str, Any] = {"dynamic": True, "fullgraph": True, "recompile_limit": 64}
    return [torch.compile(function, **options) for function in functions]


def check(settings: ModelSettings, folder: Path, hardware: Hardware) -> Check:
    """Test the attention kernel, and then the model's layers with it, for `atoll doctor`."""
    try:
        network = Network(folder, hardware, settings.attention)
        summary = verify(network)
    except UserError as error:
        return Check("attention", False, str(error))
    try:
        if _gradient_is_finite(network):
            return Check("attention", True, summary)
        cause = "its gradient is not finite"
    except Exception as error:
        cause = describe(error).splitlines()[0]
    advice = 'set model.precision = "fp32", or uninstall the package of the kernel that is named'
    return Check("attention", False, f"the model's layers fail ({cause}): {advice}")


def why_not_native(folder: Path, hardware: Hardware) -> str | None:
    """Return the reason why this model cannot use the CPU kernels here, or None if it can."""
    network = Network(folder, hardware)
    try:
        Library(network.body, hardware.precision)
    except KernelsUnavailable as reason:
        return str(reason) if network.trains_on_trees else f"{reason}. Nor can its layers compute a shared prefix once"
    return None


def verify(network: Network) -> str:
    """Compare the network's attention kernel with the math kernel, forward and backward on a small tree.

    Return a sentence that describes the result, or raise `UserError` if the kernel fails.
    """
    kernel, hardware = network.kernel, network.hardware
    place = f"{hardware.device} in {hardware.precision}"
    if not network.accepts_attend and network.config._attn_implementation == "eager":
        return f"this architecture computes its own unfused attention, on {place}"
    try:
        results = _run_on_small_tree(network, kernel, hardware.dtype)
        references = _run_on_small_tree(network, "unfused", torch.float32)
        errors = [(found - exact).norm() / exact.norm() for found, exact in zip(results, references, strict=True)]
        error = float(torch.stack(errors).max())
        if error <= TOLERANCE[hardware.precision]:
            return f"{kernel} ran forward and backward on {place}, within {error:.0e} of the math kernel"
        cause = f"its results differ from the math kernel's by {error:.0e}"
    except Exception as failure:
        cause = describe(failure).splitlines()[0]
    instead = "unfused" if kernel == "auto" else "auto"
    raise UserError(f'model.attention = "{kernel}" fails on {place} ({cause}): set model.attention = "{instead}"')


@torch.enable_grad()
def _run_on_small_tree(network: Network, kernel: str, dtype: torch.dtype) -> list[Tensor]:
    """Return the kernel's output and its three gradients, for random inputs with the model's head sizes."""
    config = network.config
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    value_size = getattr(config, "v_head_dim", None) or size
    window = 100 if getattr(config, "sliding_window", None) else 0
    # The tree is a prompt of 150 tokens, with replies of 90 and 61.
    ends = torch.tensor([301] * 150 + [240] * 90 + [301] * 61, device=network.device)
    positions = torch.tensor([*range(240), *range(150, 211)], device=network.device)
    generator = torch.Generator().manual_seed(0)

    def random(head_count: int, head_size: int) -> Tensor:
        tensor = torch.randn(len(ends), head_count, head_size, generator=generator)
        return tensor.to(network.device, dtype).transpose(0, 1).requires_grad_()

    query = random(heads, size)
    key = random(key_heads, size)
    value = random(key_heads, value_size)
    output_gradient = random(heads, value_size)
    output = make_attention(ends, positions, kernel)(0, query, key, value, size**-0.5, window)
    gradients = torch.autograd.grad(output, [query, key, value], output_gradient)
    return [tensor.detach().float() for tensor in (output, *gradients)]


@torch.enable_grad()
def _gradient_is_finite(network: Network) -> bool:
    """Run one layer of each kind forward and backward, as training does, on random weights."""
    positions = torch.arange(130, device=network.device)
    ids = positions % architecture.SMALL_VOCABULARY
    ends = torch.full_like(positions, len(positions))
    attend = make_network_attention(network, ends, positions) if network.accepts_attend else None
    with architecture.small_random_model(network, network.hardware.dtype):
        embeddings = network.model.get_input_embeddings().weight.requires_grad_()
        if attend and network.trains_on_trees:
            hidden = network.hidden(ids, positions, attend)
        else:
            hidden = network.hidden_rows(ids[None], attend)
        (gradient,) = torch.autograd.grad(network.logits(hidden).logsumexp(-1).mean(), embeddings)
    return bool(gradient.to_dense().isfinite().all())
