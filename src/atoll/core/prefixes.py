"""How far two sequences agree."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import Any


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the start that they share."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))
