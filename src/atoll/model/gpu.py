"""What makes a transformers model faster on a GPU, apart from the kernel of its attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# These compute `weight · x / √(mean(x²) + ε)`. Other families' norms differ, for example by adding 1 to the weight.
PLAIN_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "Qwen3MoeRMSNorm", "GraniteRMSNorm")


def speed_up(body: nn.Module) -> None:
    """Give the body's norms a fused kernel, and turn off cuDNN's attention in this process."""
    # PyTorch prefers cuDNN on an H100, but it builds a graph for each new shape, and our shapes seldom repeat.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for module in body.modules():
        if type(module).__name__ in PLAIN_NORMS:
            module.forward = partial(_fused_norm, module)


def _fused_norm(norm: Any, hidden: Tensor) -> Tensor:
    """transformers' own code launches eight kernels, and keeps an fp32 copy of its input for the backward pass."""
    return functional.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)
