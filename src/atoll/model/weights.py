"""A version of the weights: its content hash, and how its tensors reach a sampler."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor

Part = Mapping[str, Tensor]
# A sampler that gives no hash is asked how likely each of these is, from the second on. Any vocabulary has them.
PROBE = [10 + (37 * n * n + 11 * n) % 241 for n in range(33)]
HASHERS = 4  # threads, each of which may hold a GPU's tensor in the host's memory


class Receiver(Protocol):
    """Takes a publication part by part, so that nobody holds all of it. It is called where the learner's first rank
    runs, so it must survive pickling. A part is only lent: what is kept must be copied."""

    as_saved: bool  # whether it wants the names and layout of the model's files, and not those in memory

    def __call__(self, part: Part, /) -> None: ...


@dataclass(frozen=True)
class Weights:
    """What the learner says of a publication. With LoRA, only the adapter is published."""

    version: int
    hash: str
    probe: list[float] = field(default_factory=list)  # for `PROBE` at temperature 1, if a receiver is `as_saved`
    adapter: dict[str, Any] | None = None  # peft's adapter_config.json


class Digest:
    """XXH3-128 of every name, shape, type and byte, in whatever parts they come. It runs at memory speed."""

    def __init__(self) -> None:
        self._tensors: dict[str, bytes] = {}

    def add(self, part: Part) -> "Digest":
        with ThreadPoolExecutor(min(torch.get_num_threads(), HASHERS)) as pool:
            self._tensors.update(zip(part, pool.map(_digest, part, part.values()), strict=True))
        return self

    def hex(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join(self._tensors[name] for name in sorted(self._tensors)))


def _digest(name: str, tensor: Tensor) -> bytes:
    digest = xxhash.xxh3_128(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
    digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def content_hash(tensors: Part) -> str:
    return Digest().add(tensors).hex()
