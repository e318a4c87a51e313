"""The learner's kernels as functions with gradients. Each takes the `Library` first."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from atoll.model.native.library import Library

MAX_PARTS = 8  # copies of the keys' gradient, each for its own threads


class Norm(Function):
    @staticmethod
    def forward(ctx: Any, library: Library, x: Tensor, weight: Tensor) -> Tensor:
        ctx.library, x = library, x.contiguous()
        ctx.save_for_backward(x, weight)
        library("norm", out := torch.empty_like(x), x, weight, x.numel() // len(weight), len(weight))
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[None, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        d_x, d_weights = torch.empty_like(x), torch.zeros(torch.get_num_threads(), len(weight))
        ctx.library(
            "norm_back", d_x, d_weights, d_out[0].contiguous(), x, weight, x.numel() // len(weight), len(weight)
        )
        return None, d_x, d_weights.sum(0)


class Rotate(Function):
    """`x` is [1, tokens, heads, size]."""

    @staticmethod
    def forward(ctx: Any, library: Library, x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
        ctx.library, ctx.back, x = library, (cos, sin, -sign), x.contiguous()
        library("rotate", out := torch.empty_like(x), x, cos, sin, *x.shape[1:3], sign)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, Rotate.apply(ctx.library, d_out[0], *ctx.back), None, None, None


class Gated(Function):
    """`silu(gate) * up`. They are two tensors, or the two halves of each row of one."""

    @staticmethod
    def forward(ctx: Any, library: Library, *inputs: Tensor) -> Tensor:
        ctx.library, inner = library, library.sizes["INNER"]
        ctx.save_for_backward(*inputs)
        out = inputs[0].new_empty(*inputs[0].shape[:-1], inner)
        library("gated", out, *_gate_and_up(inputs, inner), inputs[0].shape[-1], out.numel() // inner)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs, inner = ctx.saved_tensors, ctx.library.sizes["INNER"]
        d_inputs = [torch.empty_like(each) for each in inputs]
        tensors = *_gate_and_up(d_inputs, inner), d_out[0].contiguous(), *_gate_and_up(inputs, inner)
        ctx.library("gated_back", *tensors, inputs[0].shape[-1], d_out[0].numel() // inner)
        return None, *d_inputs


def _gate_and_up(tensors: Sequence[Tensor], inner: int) -> Sequence[Tensor]:
    """Tensors that start where the first gate and the first up value lie."""
    return tensors if len(tensors) == 2 else (tensors[0], tensors[0].view(-1)[inner:])


class Attention(Function):
    """Over the tree of `ends`. The others are [tokens, heads, size]."""

    @staticmethod
    def forward(ctx: Any, library: Library, ends: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        inputs = query.contiguous(), key.contiguous(), value.contiguous(), ends
        # Each head's last bundle may reach past the queries.
        out, logs = torch.empty_like(inputs[0]), torch.empty((len(ends) + 3 * library.lanes) * query.shape[1])
        library("attention", out, logs, *inputs, len(ends))
        ctx.library = library
        ctx.save_for_backward(out, logs, *inputs)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, ...]:
        *_, query, key, _, ends = saved = ctx.saved_tensors
        threads = torch.get_num_threads()
        parts = min(threads // math.gcd(threads, key.shape[1]), MAX_PARTS)
        d_query, d_shared = torch.empty_like(query), torch.zeros(2, parts, *key.shape)
        ctx.library("attention_back", d_query, *d_shared, d_out[0].contiguous(), *saved, len(ends), parts)
        return None, None, d_query, *d_shared.sum(1)


class Logprobs(Function):
    """`(logits / temperature).log_softmax(-1).flatten()[places]` in fp32, with no table but that of the gradient."""

    @staticmethod
    def forward(ctx: Any, library: Library, logits: Tensor, places: Tensor, temperature: float) -> Tensor:
        (tops, rests), cold = torch.empty(2, len(logits)), torch.tensor(1 / temperature)
        library("normalisers", tops, rests, logits, cold, len(logits))
        unique, inverse = places.unique(return_inverse=True)
        rows = unique // logits.shape[1]
        logprobs = (logits.flatten()[unique].float() - tops[rows]) * cold - rests[rows]
        ctx.library = library
        ctx.save_for_backward(logits, tops, rests, cold, unique, inverse, rows, logprobs)
        return logprobs[inverse]

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[None, Tensor, None, None]:
        logits, tops, rests, cold, unique, inverse, rows, logprobs = ctx.saved_tensors
        d_picked = torch.zeros_like(logprobs).index_add_(0, inverse.flatten(), d_out[0].flatten() * cold)
        factors = -torch.zeros_like(tops).index_add_(0, rows, d_picked)
        ctx.library(
            "probabilities", d_logits := torch.empty_like(logits), logits, tops, rests, factors, cold, len(logits)
        )
        # For a likely token the two terms nearly cancel, so they are added before they are rounded.
        d_logits.view(-1)[unique] = (d_picked + logprobs.exp() * factors[rows]).to(logits.dtype)
        return None, d_logits, None, None
