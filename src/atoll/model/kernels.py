"""Choose and make the learner's kernels, and test them before any weights are loaded."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from atoll.core.errors import UserError, describe
from atoll.core.records import Check
from atoll.model import architecture, fla, linear_attention
from atoll.model.attention import Attend, Spans, TreeAttention
from atoll.model.branches import BranchAttention
from atoll.model.flex import FlexAttention
from atoll.model.hardware import Hardware
from atoll.model.linear_attention import HybridAttention
from atoll.model.native.library import KernelsUnavailable, Library
from atoll.model.native.modules import tree_attention
from atoll.model.network import Network
from atoll.model.settings import ModelSettings
from atoll.model.transfers import Indices

# A kernel's output and gradients may each be off by this share of their norm.
TOLERANCE = {"fp32": 5e-3, "bf16": 5e-2}
# On a GPU, `auto` takes the first of these that passes its test. If none does, it stays with `TreeAttention`.
GPU_KERNELS = ("flex_attention", "flash")
# The tests use a prompt of 300 tokens, with replies of 200 and 161. Its blocks of 128 are full, partial and empty.
TEST_PROMPT = 300
TEST_ENDS = np.array([661] * 300 + [500] * 200 + [661] * 161)
TEST_POSITIONS = np.array([*range(500), *range(300, 461)])
TEST_ROWS = ([*range(500)], [*range(300), *range(500, 661)])
TEST_WINDOW = 290


def make_attention(ends: Indices, positions: Indices, kernel: str, spans: Spans | None = None) -> Attend:
    """Return attention over a tree, with the keys of all tokens and the queries of those in `spans`."""
    if kernel == "flex_attention":
        return FlexAttention(ends, positions, spans)
    if kernel.startswith("flash"):
        return BranchAttention(ends, positions, kernel, spans)
    return TreeAttention(ends, positions, kernel, spans)


def make_network_attention(network: Network, ends: Indices, positions: Indices) -> Attend:
    """Return attention over a whole tree. It uses the network's CPU kernel, unless the recipe names another."""
    if network.native and network.kernel == "auto":
        return tree_attention(network.native, torch.as_tensor(ends))
    attend = make_attention(ends, positions, network.kernel)
    if network.shares_linear_state:
        return HybridAttention(attend, ends, positions, network.config, network.uses_fla)
    return attend


def prepare(network: Network) -> None:
    """On a GPU, settle which kernels a learner uses, and say so. The network must not be sharded yet."""
    if network.hardware.device == "cuda":
        print(f"atoll: attention: {choose_for_gpu(network)}", file=sys.stderr)


def choose_for_gpu(network: Network) -> str:
    """Test the network's kernels, after replacing `auto` with the fastest one that works. Describe the result."""
    notes = []
    candidates = GPU_KERNELS if network.kernel == "auto" and network.accepts_attend else ()
    for kernel in candidates:
        try:
            summary = _test_attention(network, kernel)
        except _KernelFailure as failure:
            notes.append(f"{kernel} fails here ({failure})")
        else:
            network.kernel = kernel
            break
    else:
        summary = verify(network)
    if network.shares_linear_state:
        notes.append(_choose_linear_attention(network))
    return "; ".join([summary, *notes])


def check(settings: ModelSettings, folder: Path, hardware: Hardware) -> Check:
    """Test the attention kernel, and then the model's layers with it, for `atoll doctor`."""
    try:
        network = Network(folder, hardware, settings.attention)
        summary = choose_for_gpu(network) if hardware.device == "cuda" else verify(network)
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
    kernel = network.kernel
    if not network.accepts_attend and network.config._attn_implementation == "eager":
        return f"this architecture computes its own unfused attention, on {_place(network)}"
    try:
        return _test_attention(network, kernel)
    except _KernelFailure as failure:
        instead = "unfused" if kernel == "auto" else "auto"
        advice = f'set model.attention = "{instead}"'
        raise UserError(f'model.attention = "{kernel}" fails on {_place(network)} ({failure}): {advice}') from None


class _KernelFailure(Exception):
    """A kernel did not run, or gave other results than it should."""


def _place(network: Network) -> str:
    return f"{network.hardware.device} in {network.hardware.precision}"


def _largest_error(results: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    """Return the largest difference as a share of its reference's norm, which is NaN if any result is."""
    pairs = zip(results, references, strict=True)
    return float(torch.stack([(found - exact).norm() / exact.norm() for found, exact in pairs]).max())


def _test_attention(network: Network, kernel: str) -> str:
    try:
        results = _run_on_small_tree(network, kernel, network.hardware.dtype)
        error = _largest_error(results, _run_on_small_tree(network, "unfused", torch.float32))
    except Exception as failure:
        raise _KernelFailure(describe(failure).splitlines()[0]) from failure
    if error <= TOLERANCE[network.hardware.precision]:
        return f"{kernel} ran forward and backward on {_place(network)}, within {error:.0e} of the math kernel"
    raise _KernelFailure(f"its results differ from the math kernel's by {error:.0e}")


def _choose_linear_attention(network: Network) -> str:
    """Keep flash-linear-attention only if, over a tree, it agrees with transformers' own kernel on separate rows."""
    if not linear_attention.fla_kernel():
        return "linear attention uses transformers' own kernel"
    print("atoll: testing flash-linear-attention, which takes minutes the first time on a machine", file=sys.stderr)
    try:
        error = _largest_error(_run_linear_layer(network, as_tree=True), _run_linear_layer(network, as_tree=False))
        if error <= TOLERANCE[network.hardware.precision]:
            return f"flash-linear-attention ran on a tree, within {error:.0e} of separate rows"
        cause = f"its results on a tree differ from those on separate rows by {error:.0e}"
    except Exception as failure:
        cause = describe(failure).splitlines()[0]
    network.uses_fla = False
    return f"flash-linear-attention fails here ({cause}), so linear attention uses transformers' own, slower kernel"


@torch.enable_grad()
def _run_linear_layer(network: Network, as_tree: bool) -> list[Tensor]:
    """Return a linear-attention layer's output for the replies, and its input's gradient for prompt and replies."""
    layer: Any = linear_attention.find_layers(network.body)[0]
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(network.device, network.hardware.dtype)

    weights = {name: random(*weight.shape) * weight.shape[-1] ** -0.5 for name, weight in layer.named_parameters()}
    weights["A_log"].fill_(-5)  # the state decays slowly, so that a reply depends on all of the prompt
    hidden = random(len(TEST_ENDS), layer.hidden_size).requires_grad_()
    if as_tree:
        attend = HybridAttention(TreeAttention(TEST_ENDS, TEST_POSITIONS), TEST_ENDS, TEST_POSITIONS, network.config)
        output = functional_call(layer, weights, hidden[None], {"attend": attend})[0]
        rows = [output[row] for row in TEST_ROWS]
    else:
        with fla.unused_by(layer):
            rows = [functional_call(layer, weights, hidden[row][None])[0] for row in TEST_ROWS]
    # Only the replies have a loss, so the prompt's gradient must come through the states.
    replies = torch.cat([row[TEST_PROMPT:] for row in rows])
    (gradient,) = torch.autograd.grad(replies, hidden, random(*replies.shape))
    return [tensor.detach().float() for tensor in (replies, gradient[:TEST_PROMPT], gradient[TEST_PROMPT:])]


@torch.enable_grad()
def _run_on_small_tree(network: Network, kernel: str, dtype: torch.dtype) -> list[Tensor]:
    """Return the kernel's output and its three gradients, for random inputs with the model's head sizes."""
    config = network.config
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    value_size = getattr(config, "v_head_dim", None) or size
    window = TEST_WINDOW if getattr(config, "sliding_window", None) else 0
    generator = torch.Generator().manual_seed(0)

    def random(head_count: int, head_size: int) -> Tensor:
        tensor = torch.randn(len(TEST_ENDS), head_count, head_size, generator=generator)
        return tensor.to(network.device, dtype).transpose(0, 1).requires_grad_()

    query = random(heads, size)
    key = random(key_heads, size)
    value = random(key_heads, value_size)
    output_gradient = random(heads, value_size)
    output = make_attention(TEST_ENDS, TEST_POSITIONS, kernel)(0, query, key, value, size**-0.5, window)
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
