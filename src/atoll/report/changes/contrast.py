"""Tell a change in the policy from chance, and from a change in the tasks that were drawn."""

import math
import re
import zlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

FALSE_DISCOVERIES = 0.05
Z_FINDING = 2.33  # chance passes this many standard errors, in one given direction, once in 100 times
_DIMENSIONS = 1024  # into which a prompt's words are hashed
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Contrast:
    """Each array has an entry for each column of the values that were compared."""

    difference: np.ndarray
    z: np.ndarray  # the difference, in standard errors of a world in which there is none
    error: np.ndarray  # its standard error, given the difference that was found
    strata: int  # how many of them had both sides

    def rose(self, column: int = 0) -> bool:
        return bool(self.z[column] > Z_FINDING)

    def discoveries(self) -> np.ndarray:
        """Return which columns differ, so that 5% of those are expected to be chance (Benjamini and Hochberg 1995).

        If none differs in truth, any at all is returned at most 5% of the time.
        """
        p = np.array([math.erfc(abs(z) / math.sqrt(2)) for z in self.z])
        ordered = np.sort(p)
        passing = ordered[ordered <= FALSE_DISCOVERIES * np.arange(1, len(p) + 1) / len(p)]
        return p <= passing.max(initial=-1)


def contrast(values: np.ndarray, is_second: np.ndarray, strata: np.ndarray) -> Contrast:
    """Compare the rows of the second side with the other rows, within each stratum (Mantel 1963).

    The variance is that of shuffling the sides within strata. For pairs with differences d, z is Σd / √Σd², so it
    takes several strata to show anything, however large the difference.
    """
    sizes = np.bincount(strata)
    seconds = np.bincount(strata, is_second)
    weights = seconds * (sizes - seconds) / sizes
    totals = np.zeros((len(sizes), values.shape[1]))
    np.add.at(totals, strata, values)
    centred = values - (totals / sizes[:, None])[strata]
    centred[np.abs(centred) < 1e-12 * np.abs(values).max(axis=0)] = 0  # rounding must not pass for a difference
    side = is_second - (seconds / sizes)[strata]
    variance_weights = (weights / np.maximum(sizes - 1, 1))[strata]

    weight = weights.sum() or 1.0
    statistic = side @ centred
    spread = np.sqrt(variance_weights @ centred**2)
    difference = statistic / weight
    error = np.sqrt(variance_weights @ (centred - np.outer(side, difference)) ** 2) / weight
    z = np.divide(statistic, spread, out=np.zeros_like(spread), where=spread > 0)
    return Contrast(difference, z, error, int(np.count_nonzero(weights)))


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """Number the keys from 0, so that equal keys have the same number."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=int)


def alike_tasks(prompts: Sequence[str]) -> list[int]:
    """Return a cluster for each prompt. Each is in the cluster of the other prompt that has most words in common."""
    vectors = np.zeros((len(prompts), _DIMENSIONS), dtype=np.float32)
    for row, prompt in enumerate(prompts):
        words = _WORD.findall(prompt.lower())
        for term in (*words, *map(" ".join, pairwise(words))):
            vectors[row, zlib.crc32(term.encode(errors="replace")) % _DIMENSIONS] = 1
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)

    cluster = list(range(len(prompts)))

    def root(row: int) -> int:
        while cluster[row] != row:
            cluster[row] = cluster[cluster[row]]
            row = cluster[row]
        return row

    for row in range(len(prompts)):
        similarity = vectors @ vectors[row]
        similarity[row] = -1
        cluster[root(row)] = root(int(similarity.argmax()))
    return [root(row) for row in range(len(prompts))]
