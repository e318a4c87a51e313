"""The types of a weight update, in which the learner publishes a version of its weights to the samplers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor

Part = Mapping[str, Tensor]  # some of a model's weights, by name
MAX_HASH_THREADS = 8
HASH_CHUNK = 2**24  # each thread holds this many bytes of a GPU's tensor in the host's memory


class Receiver(Protocol):
    """A sampler's end of a weight update. It takes the weights part by part, so that no process holds all of them.

    It is called in the process of one of the learner's ranks, so it must survive pickling. The calls come one at a
    time, but from any thread. A part is valid only during the call, so the receiver must copy whatever it keeps.
    """

    @property
    def as_saved(self) -> bool:
        """True if it wants the names and layout of the model's files, and not those in memory."""

    def __call__(self, part: Part, /) -> None: ...


class SharedGpuReceiver(ABC):
    """A receiver whose server is on the GPUs of some of the learner's ranks, and reads each part from their memory."""

    as_saved = True

    @abstractmethod
    def share(self, part: Part) -> tuple[Part, Any]:
        """Copy a part to this rank's GPU. Return the copy, and the handles with which another process can read it."""

    @abstractmethod
    def load(self, handles: Sequence[Any]) -> None:
        """Make the server read a part, given the handles from each of its GPUs. The copies must outlast this call."""

    def __call__(self, part: Part, /) -> None:
        _copy, handles = self.share(part)
        self.load([handles])


@dataclass(frozen=True)
class OnRanks:
    """Says which of the learner's ranks serve a receiver. Without this, the first rank does.

    A `SharedGpuReceiver` has the ranks on whose GPUs its server is, in order. Any other is called by `ranks[0]`.
    """

    receiver: Receiver
    ranks: tuple[int, ...]

    @property
    def as_saved(self) -> bool:
        return self.receiver.as_saved

    def __call__(self, part: Part, /) -> None:
        self.receiver(part)


@dataclass(frozen=True)
class Weights:
    """The learner's description of the weights that it has published. With LoRA, it publishes only the adapter."""

    version: int
    hash: str
    probe: list[float] = field(default_factory=list)  # see `weight_probe`; it is empty unless a receiver is `as_saved`
    adapter: dict[str, Any] | None = None  # the content of peft's adapter_config.json


class Digest:
    """A hash of the names, shapes, types and bytes of tensors, which does not depend on how they are split into parts.

    It uses XXH3-128, which runs at the speed of memory.
    """

    def __init__(self) -> None:
        self._hashes: dict[str, bytes] = {}

    def add(self, part: Part) -> "Digest":
        with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_HASH_THREADS)) as pool:
            hashes = pool.map(_hash_tensor, part.keys(), part.values())
            self._hashes.update(zip(part, hashes, strict=True))
        return self

    def merge(self, other: "Digest") -> None:
        """Add the tensors that another digest has hashed."""
        self._hashes |= other._hashes

    def hex(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join(self._hashes[name] for name in sorted(self._hashes)))


def _hash_tensor(name: str, tensor: Tensor) -> bytes:
    digest = xxhash.xxh3_128(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
    for chunk in tensor.detach().contiguous().reshape(-1).view(torch.uint8).split(HASH_CHUNK):
        digest.update(_on_host(chunk).numpy().data)
    return digest.digest()


def _on_host(chunk: Tensor) -> Tensor:
    if not chunk.is_cuda:
        return chunk.cpu()
    # A copy into pinned memory, which PyTorch reuses, is several times as fast as one into new pages.
    return torch.empty(len(chunk), dtype=chunk.dtype, pin_memory=True).copy_(chunk)


def content_hash(tensors: Part) -> str:
    return Digest().add(tensors).hex()
