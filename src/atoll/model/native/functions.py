"""The learner's C kernels, as autograd functions. The first argument of each is the compiled `Library`.

A kernel writes into the tensors that it is given first. A name that starts with `d_` is a gradient.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from atoll.model.native.library import Library

# In attention's backward pass, threads add to separate copies of the keys' gradient. This limits their number.
MAX_GRADIENT_COPIES = 8


class Norm(Function):
    """RMSNorm over the last dimension."""

    @staticmethod
    def forward(ctx: Any, library: Library, x: Tensor, weight: Tensor) -> Tensor:
        x = x.contiguous()
        ctx.library = library
        ctx.save_for_backward(x, weight)
        out = torch.empty_like(x)
        width = len(weight)
        library("norm", out, x, weight, x.numel() // width, width)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[None, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        width = len(weight)
        d_x = torch.empty_like(x)
        d_weights = torch.zeros(torch.get_num_threads(), width)  # each thread adds to its own row
        ctx.library("norm_back", d_x, d_weights, d_out[0].contiguous(), x, weight, x.numel() // width, width)
        return None, d_x, d_weights.sum(0)


class Rotate(Function):
    """Rotary position embeddings, for `x` of [1, tokens, heads, head size]. A `sign` of -1 rotates back."""

    @staticmethod
    def forward(ctx: Any, library: Library, x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
        x = x.contiguous()
        ctx.library = library
        ctx.inverse_rotation = (cos, sin, -sign)
        out = torch.empty_like(x)
        tokens, heads = x.shape[1:3]
        library("rotate", out, x, cos, sin, tokens, heads, sign)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, Rotate.apply(ctx.library, d_out[0], *ctx.inverse_rotation), None, None, None


class Gated(Function):
    """`silu(gate) * up`. The inputs are two tensors, or one in which each row is `gate` followed by `up`."""

    @staticmethod
    def forward(ctx: Any, library: Library, *inputs: Tensor) -> Tensor:
        ctx.library = library
        ctx.save_for_backward(*inputs)
        inner = library.sizes["INNER"]
        *row_shape, stride = inputs[0].shape
        out = inputs[0].new_empty(*row_shape, inner)
        library("gated", out, *_gate_and_up(inputs, inner), stride, out.numel() // inner)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        inner = ctx.library.sizes["INNER"]
        stride = inputs[0].shape[-1]
        d_inputs = [torch.empty_like(tensor) for tensor in inputs]
        gate, up = _gate_and_up(inputs, inner)
        d_gate, d_up = _gate_and_up(d_inputs, inner)
        ctx.library("gated_back", d_gate, d_up, d_out[0].contiguous(), gate, up, stride, d_out[0].numel() // inner)
        return None, *d_inputs


def _gate_and_up(tensors: Sequence[Tensor], inner: int) -> Sequence[Tensor]:
    """Return two tensors whose addresses are those of the first value of `gate` and of `up`."""
    return tensors if len(tensors) == 2 else (tensors[0], tensors[0].view(-1)[inner:])


class Attention(Function):
    """Attention over the tree that `ends` describes. The other tensors are [tokens, heads, head size]."""

    @staticmethod
    def forward(ctx: Any, library: Library, ends: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        out = torch.empty_like(query)
        # The kernel takes queries in bundles of three vectors, and each head's last bundle may reach past the end.
        log_sums = torch.empty((len(ends) + 3 * library.lanes) * query.shape[1])
        library("attention", out, log_sums, query, key, value, ends, len(ends))
        ctx.library = library
        ctx.save_for_backward(out, log_sums, query, key, value, ends)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        _, _, query, key, _, ends = saved
        threads = torch.get_num_threads()
        copies = min(threads // math.gcd(threads, key.shape[1]), MAX_GRADIENT_COPIES)
        d_query = torch.empty_like(query)
        d_key_and_value = torch.zeros(2, copies, *key.shape)
        ctx.library("attention_back", d_query, *d_key_and_value, d_out[0].contiguous(), *saved, len(ends), copies)
        d_key, d_value = d_key_and_value.sum(1)
        return None, None, d_query, d_key, d_value


class Logprobs(Function):
    """`(logits / temperature).log_softmax(-1).flatten()[indices]`, in fp32.

    The only tensor of [rows, vocabulary] that it makes is the gradient of the logits.
    """

    @staticmethod
    def forward(ctx: Any, library: Library, logits: Tensor, indices: Tensor, temperature: float) -> Tensor:
        scale = torch.tensor(1 / temperature)
        maxima, log_sums = torch.empty(2, len(logits))
        library("normalisers", maxima, log_sums, logits, scale, len(logits))
        unique, inverse = indices.unique(return_inverse=True)
        rows = unique // logits.shape[1]
        logprobs = (logits.flatten()[unique].float() - maxima[rows]) * scale - log_sums[rows]
        ctx.library = library
        ctx.save_for_backward(logits, maxima, log_sums, scale, unique, inverse, rows, logprobs)
        return logprobs[inverse]

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[None, Tensor, None, None]:
        logits, maxima, log_sums, scale, unique, inverse, rows, logprobs = ctx.saved_tensors
        d_picked = torch.zeros_like(logprobs).index_add_(0, inverse.flatten(), d_out[0].flatten() * scale)
        factors = -torch.zeros_like(maxima).index_add_(0, rows, d_picked)
        d_logits = torch.empty_like(logits)
        ctx.library("probabilities", d_logits, logits, maxima, log_sums, factors, scale, len(logits))
        # For a likely token the two terms nearly cancel, so they are added before they are rounded.
        d_logits.view(-1)[unique] = (d_picked + logprobs.exp() * factors[rows]).to(logits.dtype)
        return None, d_logits, None, None
