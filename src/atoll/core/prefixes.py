"""Find the common prefix of two sequences."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import Any


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the longest prefix that they share."""
    mismatches = compress(count(), map(ne, first, second))  # this runs in C, which matters for long prompts
    return next(mismatches, min(len(first), len(second)))
