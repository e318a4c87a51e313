"""Encode a flat fp32 vector as fp32, bf16 or int4. Decoding is exact, so all machines get the same bits from a message.

This uses NumPy, which keeps to one core beside the training thread, and lets the syncer run without torch.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from atoll.islands.settings import Transport

Arrays = dict[str, np.ndarray]
BLOCK = 256  # this many values share one int4 scale, and every vector's length is a multiple of it
LEVELS = 7  # int4 has this many levels on each side of zero
CHUNK = 1024  # this many blocks are worked on at once, so that they stay in the CPU's cache
# No weight moves this far, and sums of such values cannot overflow.
LARGEST = 1e12


def layout(transport: Transport, size: int) -> dict[str, tuple[str, int]]:
    """Return the dtype and length of each array in the message for a vector of this size."""
    if transport == "int4":
        return {"codes": ("uint8", size // 2), "scales": ("uint16", size // BLOCK)}
    return {"values": ("float32" if transport == "fp32" else "uint16", size)}


def pieces(length: int) -> Iterator[slice]:
    """Cut a vector into spans of `CHUNK` blocks."""
    size = BLOCK * CHUNK
    for start in range(0, length, size):
        yield slice(start, min(start + size, length))


def empty(transport: Transport, size: int) -> Arrays:
    return {name: np.empty(length, kind) for name, (kind, length) in layout(transport, size).items()}


def view(arrays: Arrays, size: int, span: slice) -> Arrays:
    """Return the part of a vector's message that encodes the values in `span`, which must be whole blocks."""
    blocks = slice(span.start // BLOCK, span.stop // BLOCK)
    return {name: array.reshape(size // BLOCK, -1)[blocks].reshape(-1) for name, array in arrays.items()}


def encode(vector: np.ndarray, transport: Transport) -> Arrays:
    """Encode `vector`, and subtract the encoded values from it in place. What is left in it is the rounding error."""
    arrays = empty(transport, vector.size)
    for rows, part in _chunks(vector, arrays):
        if transport == "int4":
            scales = _to_bf16(np.abs(rows).max(1, keepdims=True) / LEVELS)
            levels = np.rint(rows / np.maximum(_from_bf16(scales), np.finfo(np.float32).tiny))
            codes = (levels + LEVELS).astype(np.uint8)
            part["scales"][:] = scales
            part["codes"][:] = codes[:, : BLOCK // 2] * 16 + codes[:, BLOCK // 2 :]  # two codes fit in a byte
        else:
            part["values"][:] = rows if transport == "fp32" else _to_bf16(rows)
        rows -= _decode(part)
    return arrays


def add(vector: np.ndarray, arrays: Arrays, weight: float = 1.0) -> None:
    """Decode a message, and add it times `weight` to `vector` in place."""
    for rows, part in _chunks(vector, arrays):
        rows += _decode(part) if weight == 1 else _decode(part) * np.float32(weight)


def check(arrays: Arrays, transport: Transport, size: int) -> None:
    """Raises `ValueError` unless these are a message of that size, with finite values."""
    found = {name: (array.dtype.name, *array.shape) for name, array in arrays.items()}
    if found != layout(transport, size):
        raise ValueError(f"its tensors are {str(found)[:200]}, not {layout(transport, size)}")
    values = arrays["scales" if transport == "int4" else "values"]
    if not is_finite(values if transport == "fp32" else _from_bf16(values)):
        raise ValueError("its values are not finite")


def is_finite(vector: np.ndarray) -> bool:
    return bool(vector.min() > -LARGEST and vector.max() < LARGEST)


def digest(pieces: Iterable[np.ndarray]) -> str:
    """Return the hash of a vector, which does not depend on how it is cut into pieces."""
    hashed = xxhash.xxh3_128()
    for piece in pieces:
        hashed.update(piece.data)
    return hashed.hexdigest()


def _chunks(vector: np.ndarray, arrays: Arrays) -> Iterator[tuple[np.ndarray, Arrays]]:
    """Yield matching views of the vector and of its message, with one row for each block."""
    for span in pieces(vector.size):
        rows = vector[span].reshape(-1, BLOCK)
        yield rows, {name: array.reshape(len(rows), -1) for name, array in view(arrays, vector.size, span).items()}


def _decode(part: Arrays) -> np.ndarray:
    if "codes" in part:
        # A level has 4 bits and a scale 8, so their product needs no rounding.
        levels = np.concatenate([part["codes"] >> 4, part["codes"] & 15], axis=1).view(np.int8) - LEVELS
        return levels.astype(np.float32) * _from_bf16(part["scales"])
    return part["values"] if part["values"].dtype == np.float32 else _from_bf16(part["values"])


def _to_bf16(values: np.ndarray) -> np.ndarray:
    """Keep the upper half of each value's bits, rounded to the nearest, and to the even one in a tie."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)
