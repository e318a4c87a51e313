"""Paged attention (Kwon et al. 2023) with pages of one token: a query finds its keys through a table of slots."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from atoll.core.errors import describe
from atoll.model.attention import additive_mask, masked_attention

logger = logging.getLogger(__name__)

TOLERANCE = 0.03  # of an output's norm; rounding to bf16 alone changes it by up to 0.004


def gather_and_attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    rows: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """Attend with token `i` to the slots in `table[rows[i], : positions[i] + 1]`, or to the last `window` of them.

    `query` and the result are [heads, tokens, head size]. `keys` and `values` are [key heads, slots, head size].
    This is the slow reference for a kernel.
    """
    columns = torch.arange(table.shape[1], device=table.device)
    outputs = []
    for own_query, row, position in zip(query.split(1, dim=1), rows.split(1), positions.split(1), strict=True):
        visible = columns <= position
        if window:
            visible &= columns > position - window
        # A slot that was never written may hold NaN, which a mask would not hide.
        slots = table.index_select(0, row)[0].index_select(0, columns.where(visible, position))
        mask = additive_mask(visible[None], own_query, keys)
        own_keys, own_values = keys.index_select(1, slots), values.index_select(1, slots)
        outputs.append(masked_attention(own_query, own_keys, own_values, mask, scale))
    return torch.cat(outputs, dim=1)


def triton_kernel(*arguments: Any) -> Tensor:
    from atoll.sample import paged_triton

    return paged_triton.attend(*arguments)


class CheckedKernel:
    """Calls a kernel, and compares it with the reference whenever it gets a new kind of input.

    Once the kernel has failed, the reference takes its place.
    """

    def __init__(self, kernel: Callable[..., Tensor]) -> None:
        self.kernel = kernel
        self.has_failed = False
        self._checked: set[tuple[Any, ...]] = set()

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, *others: Any) -> Tensor:
        arguments: tuple[Any, ...] = (query, keys, values, *others)
        window = others[-1]
        count_class = (query.shape[1] - 1).bit_length()  # the kernel is chosen by the next power of two
        kind = (count_class, keys.shape, values.shape, window)
        if kind not in self._checked and not self.has_failed:
            self._checked.add(kind)
            if fault := self._find_fault(arguments):
                logger.warning("the sampler goes on without its attention kernel, and is slower: %s", fault)
                self.has_failed = True
        return gather_and_attend(*arguments) if self.has_failed else self.kernel(*arguments)

    def _find_fault(self, arguments: tuple[Any, ...]) -> str | None:
        expected = gather_and_attend(*arguments)
        try:
            output = self.kernel(*arguments)
        except Exception as error:  # Triton may be missing, or lack a C compiler, or not support this GPU
            return describe(error)
        return "its result is wrong" if differs(output.transpose(0, 1), expected.transpose(0, 1)) else None


def differs(output: Tensor, expected: Tensor) -> bool:
    """Return whether any token's output differs by more than rounding explains. Both tensors are [tokens, ...]."""
    output, expected = output.flatten(1).float(), expected.flatten(1).float()
    is_close = (output - expected).norm(dim=1) <= TOLERANCE * expected.norm(dim=1)
    # If the model itself is broken, sampling reports that.
    return bool((~is_close & expected.isfinite().all(1)).any())
