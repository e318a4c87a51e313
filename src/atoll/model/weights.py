"""A version of the weights, and its content hash."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor


@dataclass(frozen=True)
class Weights:
    version: int
    tensors: Mapping[str, Tensor]
    hash: str


def content_hash(tensors: Mapping[str, Tensor]) -> str:
    """XXH3-128 of every name, shape, type and byte. It runs at memory speed, so it can run at every step."""
    digest = xxhash.xxh3_128()
    for name in sorted(tensors):
        tensor = tensors[name].detach()
        digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
