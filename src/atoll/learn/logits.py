"""Plan the chunks in which logits are computed. All of a pack's logits at once would not fit in memory."""

from typing import NamedTuple

import numpy as np
import torch

# Off a GPU, a chunk has this many values, which is 128 MB in fp32.
LOGIT_CHUNK = 2**25
# With the CPU kernels, this many chunks are kept for the backward pass. Any others are computed again.
KEPT_CHUNKS = 4
# A chunk's backward pass holds about four fp32 tensors of its size. On a GPU, they may take this share of the memory.
BYTES_PER_LOGIT = 16
GPU_SHARE = 1 / 16
TILE = 128  # a GPU multiplies this many rows at a time


class Chunk(NamedTuple):
    """Some rows of logits that have one temperature, and the tokens that read them."""

    temperature: float
    nodes: np.ndarray  # for each row, its node in the pack
    masks: np.ndarray  # for each row, the number of its grammar mask
    tokens: np.ndarray  # indices of the tokens
    rows: np.ndarray  # for each of those tokens, its row within the chunk


def chunk_rows(device: torch.device, vocabulary: int) -> int:
    """Return the number of rows in a chunk. It does not depend on the free memory, so that rounding does not either."""
    if device.type != "cuda":
        return max(1, LOGIT_CHUNK // vocabulary)
    return gpu_chunk_rows(torch.cuda.get_device_properties(device).total_memory, vocabulary)


def gpu_chunk_rows(total_memory: float, vocabulary: int) -> int:
    return TILE * max(1, int(GPU_SHARE * total_memory / (BYTES_PER_LOGIT * vocabulary * TILE)))


def plan_chunks(nodes: np.ndarray, masks: np.ndarray, temperatures: np.ndarray, size: int) -> list[Chunk]:
    """Return chunks of at most `size` rows. There is always at least one.

    The arrays have an entry for each token. Tokens share a row if they have the same entry in all three.
    """
    mask_count = masks.max(initial=0) + 1
    chunks = []
    for temperature in np.unique(temperatures).tolist() or [1.0]:
        tokens = np.flatnonzero(temperatures == temperature)
        row_keys, rows = np.unique(nodes[tokens] * mask_count + masks[tokens], return_inverse=True)
        for start in range(0, max(1, len(row_keys)), size):
            row_nodes, row_masks = np.divmod(row_keys[start : start + size], mask_count)
            is_inside = (start <= rows) & (rows < start + size)
            chunks.append(Chunk(temperature, row_nodes, row_masks, tokens[is_inside], rows[is_inside] - start))
    return chunks
