"""Move small arrays, such as indices, between the host and the device.

A GPU works through a queue, which the host fills. Whenever the host waits for the GPU, that queue runs empty. An
ordinary copy waits in either direction, and so does an operation whose result has a shape that depends on values, such
as `nonzero`. So indices are planned on the host in NumPy, and sent with `to_device`.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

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
