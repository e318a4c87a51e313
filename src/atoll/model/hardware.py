"""Choose the device and the precision by trying them."""

import time
from dataclasses import dataclass

import torch
from torch.nn import functional

from atoll.core.errors import UserError
from atoll.model.settings import ModelSettings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# How much faster MPS or bf16 must be. Without hardware support bf16 is far slower, so the call is seldom close.
WORTHWHILE = 1.3


@dataclass(frozen=True)
class Hardware:
    device: str
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]


def choose(settings: ModelSettings) -> Hardware:
    present = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    device: str = settings.device
    if device == "auto":
        device = "cuda" if present["cuda"] else "mps" if present["mps"] and _mps_is_better() else "cpu"
    elif not present[device]:
        raise UserError(f'model.device = "{device}", but this PyTorch ({torch.__version__}) finds no such device')
    precision: str = settings.precision
    if precision == "auto":
        precision = "bf16" if _bf16_is_faster(device) else "fp32"
    return Hardware(device, precision)


def _bf16_is_faster(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    try:
        return _probe(device, torch.bfloat16)[0] * WORTHWHILE < _probe(device, torch.float32)[0]
    except (RuntimeError, TypeError):
        return False


def _mps_is_better() -> bool:
    cpu_seconds, expected = _probe("cpu", torch.float32)
    try:
        seconds, gradient = _probe("mps", torch.float32)
    except RuntimeError:
        return False
    return bool((gradient - expected).norm() < 1e-3 * expected.norm()) and seconds * WORTHWHILE < cpu_seconds


def _probe(device: str, dtype: torch.dtype) -> tuple[float, torch.Tensor]:
    """The best time of a small layer's forward and backward pass, and its gradient."""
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
        (gradient,) = torch.autograd.grad((wide @ weight).square().mean() + attended.square().mean(), weight)
        gradient = gradient.cpu()
        times.append(time.perf_counter() - start)
    return min(times), gradient
