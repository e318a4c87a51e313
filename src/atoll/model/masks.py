"""Apply a grammar's masks to logits, in the same way for the sampler and the learner."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from atoll.core.vocabulary import Mask

# Its probability is exactly zero. With minus infinity, an entropy or a divergence would be NaN.
FORBIDDEN = -1e30


def forbid(logits: Tensor, masks: Sequence[Mask | None]) -> None:
    """Leave each row that has a mask only its allowed tokens, in place.

    Autograd need not know, since a softmax passes no gradient to a logit whose probability is zero.
    """
    if not any(masks):
        return
    width = logits.shape[1]
    # The output layer may be padded beyond the tokenizer's last id, and no grammar allows those ids.
    size = -(-width // 8)
    rows = b"".join(mask[:size].ljust(size, b"\0") if mask else b"\xff" * size for mask in masks)
    bits = ~np.frombuffer(rows, np.uint8).reshape(len(masks), size)
    forbidden = np.unpackbits(bits, axis=1, count=width, bitorder="little").view(bool)
    logits.detach().masked_fill_(torch.from_numpy(forbidden).to(logits.device), FORBIDDEN)
