"""Choose the device and the precision. Where the recipe says `auto`, a short benchmark decides."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional

from atoll.core.errors import UserError
from atoll.model.allocator import limit_cached_products
from atoll.model.settings import ModelSettings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# MPS or bf16 must be this much faster to be chosen. Without hardware support bf16 is far slower, so it is seldom close.
MIN_SPEEDUP = 1.3


@dataclass(frozen=True)
class Hardware:
    device: str
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]


def choose(settings: ModelSettings) -> Hardware:
    limit_cached_products()
    device = _choose_device(settings.device)
    precision: str = settings.precision
    if precision == "auto":
        precision = "bf16" if _bf16_is_faster(device) else "fp32"
    return Hardware(device, precision)


def _choose_device(requested: str) -> str:
    available = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if requested != "auto":
        if not available[requested]:
            version = torch.__version__
            raise UserError(f'model.device = "{requested}", but this PyTorch ({version}) finds no such device')
        return requested
    if available["cuda"]:
        return "cuda"
    if available["mps"] and _mps_is_better():
        return "mps"
    return "cpu"


def _bf16_is_faster(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    try:
        bf16 = _benchmark(device, torch.bfloat16)
        fp32 = _benchmark(device, torch.float32)
    except (RuntimeError, TypeError):
        return False
    return bf16.seconds * MIN_SPEEDUP < fp32.seconds


def _mps_is_better() -> bool:
    cpu = _benchmark("cpu", torch.float32)
    try:
        mps = _benchmark("mps", torch.float32)
    except RuntimeError:
        return False
    is_correct = bool((mps.gradient - cpu.gradient).norm() < 1e-3 * cpu.gradient.norm())
    return is_correct and mps.seconds * MIN_SPEEDUP < cpu.seconds


class _Timing(NamedTuple):
    seconds: float  # of the fastest pass
    gradient: torch.Tensor


def _benchmark(device: str, dtype: torch.dtype) -> _Timing:
    """Time the forward and backward pass of a small layer."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(256, 512, generator=generator).to(device, dtype)
    weight = (torch.randn(2048, 512, generator=generator) / 24).to(device, dtype).requires_grad_()
    mask = torch.ones(256, 256, dtype=torch.bool, device=device).tril()
    times: list[float] = []
    while len(times) < 8 and sum(times[1:]) < 0.3:
        start = time.perf_counter()
        wide = functional.linear(inputs, weight)
        heads = wide[:, :64].reshape(1, 1, 256, 64)
        attended = functional.scaled_dot_product_attention(heads, heads, heads, attn_mask=mask)
        loss = (wide @ weight).square().mean() + attended.square().mean()
        (gradient,) = torch.autograd.grad(loss, weight)
        gradient = gradient.cpu()
        times.append(time.perf_counter() - start)
    return _Timing(min(times), gradient)
