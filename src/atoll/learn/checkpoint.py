"""Read and write one model's checkpoint.

It consists of safetensors files, which any number of ranks can read, whatever number wrote them. A weight is stored
under its name, and Adam's state for it under keys such as `name/exp_avg`.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from atoll.core.errors import UserError, describe


def verified_keys(folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> set[str]:
    """Return the checkpoint's keys, after checking that it is complete and has exactly the weights in `shapes`."""
    from torch.distributed.checkpoint import HuggingFaceStorageReader

    try:
        stored: Any = HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    except Exception as error:
        raise UserError(f"the checkpoint {folder} cannot be read: {describe(error)}") from error
    found = {key: tuple(entry.size) for key, entry in stored.items() if "/" not in key}
    for name in sorted(found.keys() | shapes.keys()):
        if found.get(name) != shapes.get(name):
            raise UserError(
                f"the checkpoint {folder} is of another model or adapter, or a rank's file is missing: "
                f"{name} is {found.get(name, 'absent')} there, and {shapes.get(name, 'not trained')} here"
            )
    for key, entry in stored.items():
        if sum(chunk.sizes.numel() for chunk in entry.chunks) != entry.size.numel():
            raise UserError(f"the checkpoint {folder} does not hold each part of {key} once: a rank's file is missing")
    return set(stored)


def read(folder: Path, into: dict[str, Tensor]) -> None:
    """Fill the tensors of `into`. Each rank reads its shards from a complete copy, without talking to the others."""
    from torch.distributed import checkpoint

    with _unwrap_errors():
        checkpoint.load(into, storage_reader=checkpoint.HuggingFaceStorageReader(str(folder)), no_dist=True)


def write(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Write this rank's shards to a file that is named after the rank."""
    from torch.distributed import checkpoint

    with _unwrap_errors():
        checkpoint.save(tensors, storage_writer=checkpoint.HuggingFaceStorageWriter(str(folder), save_distributed=True))


@contextmanager
def _unwrap_errors() -> Iterator[None]:
    """Raise the cause of a `CheckpointException`, which is not an `Exception` and so would pass every handler."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise cause from None
