"""Apply a grammar's masks to logits, in the same way for the sampler and the learner."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from atoll.core.vocabulary import Mask
from atoll.model.transfers import to_device

# This logit gives a probability of exactly zero. With minus infinity, an entropy or a divergence would be NaN.
FORBIDDEN = -1e30


def apply_masks(logits: Tensor, masks: Sequence[Mask | None]) -> None:
    """Change [rows, vocabulary] logits in place, so that a row with a mask can give only the tokens that it allows.

    A mask has one bit for each token. Autograd need not see the change, since a softmax passes no gradient to a logit
    whose probability is zero.
    """
    if not any(masks):
        return
    width = logits.shape[1]
    row_bytes = math.ceil(width / 8)
    allow_all = b"\xff" * row_bytes
    # The output layer may be padded beyond the tokenizer's last id, and no grammar allows those ids.
    rows = b"".join(mask[:row_bytes].ljust(row_bytes, b"\0") if mask else allow_all for mask in masks)
    forbidden_bits = ~np.frombuffer(rows, np.uint8).reshape(len(masks), row_bytes)
    logits.detach().masked_fill_(_unpack(forbidden_bits, logits), FORBIDDEN)


def _unpack(bits: np.ndarray, logits: Tensor) -> Tensor:
    """Return a boolean for each logit, on the same device. Each byte of `bits` has eight, with the lowest bit first."""
    width = logits.shape[1]
    if logits.is_cpu:
        return torch.from_numpy(np.unpackbits(bits, axis=1, count=width, bitorder="little").view(bool))
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    unpacked = (to_device(bits, logits.device)[..., None] >> shifts) & 1
    return unpacked.flatten(1)[:, :width].bool()
