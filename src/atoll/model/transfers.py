"""Move indices and saved activations between the host and the device.

A GPU works through a queue, which the host fills. Whenever the host waits for the GPU, that queue runs empty. An
ordinary copy waits in either direction, and so does an operation whose result has a shape that depends on values, such
as `nonzero`. So indices are planned on the host in NumPy, and sent with `to_device`.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

Indices = np.ndarray | Tensor  # an array is better, since reading a GPU's tensor waits for it


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Queue a copy of `values` to the device, without waiting for it. On a CPU, the result may share their memory."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # PyTorch keeps pinned memory until the copy from it is done
    # MPS has no such guarantee, and might read the memory after it is freed.
    return tensor.to(device, non_blocking=device.type != "mps")


def on_host(indices: Indices) -> np.ndarray:
    return indices.cpu().numpy() if isinstance(indices, Tensor) else indices


def saving_on_host() -> saved_tensors_hooks:
    """Keep what autograd saves inside this context in the host's memory, and give it back with the strides that it had.

    PyTorch's `save_on_cpu` makes it contiguous, which a compiled backward pass such as FlexAttention's refuses.
    """
    return saved_tensors_hooks(_copy_to_host, lambda bring_back: bring_back())


def _copy_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    tensor = tensor.detach()
    if tensor.is_cpu or not tensor.numel():
        return lambda: tensor
    shape, strides, device, is_cuda = tensor.shape, tensor.stride(), tensor.device, tensor.is_cuda
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    copy = torch.empty(span, dtype=tensor.dtype, pin_memory=is_cuda)
    copy.copy_(tensor.as_strided([span], [1]), non_blocking=is_cuda)
    return lambda: copy.to(device, non_blocking=is_cuda).as_strided(shape, strides)
