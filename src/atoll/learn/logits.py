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
    """Some consecutive rows of logits, and the tokens that read them."""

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


def plan_chunks(nodes: np.ndarray, masks: np.ndarray, size: int) -> tuple[np.ndarray, list[Chunk]]:
    """Return the node of each row of logits, and the chunks of `size` rows. There is always at least one chunk.

    `nodes` and `masks` have an entry for each token. Tokens share a row if they have the same node and the same mask.
    """
    mask_count = masks.max(initial=0) + 1
    row_keys, rows = np.unique(nodes * mask_count + masks, return_inverse=True)
    chunks = []
    for start in range(0, max(1, len(row_keys)), size):
        tokens = np.flatnonzero((start <= rows) & (rows < start + size))
        chunks.append(Chunk(row_keys[start : start + size] % mask_count, tokens, rows[tokens] - start))
    return row_keys // mask_count, chunks
