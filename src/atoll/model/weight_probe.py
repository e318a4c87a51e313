"""Check that a sampler has the learner's weights, if it cannot report their hash.

Both score one fixed sequence, the probe, at temperature 1. Their kernels round differently, often by more than one
update changes the scores. So the sampler's scores must be close to the learner's, and must also not look like those of
an earlier version.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from atoll.core.records import Sample

# These ids are small enough for any vocabulary. All but the first are scored.
PROBE = [10 + (37 * n * n + 11 * n) % 241 for n in range(33)]


def probe_sample() -> Sample:
    """Return the probe as a sample for a learner to score."""
    return Sample(PROBE, list(range(1, len(PROBE))), [], [], [])


@dataclass(frozen=True)
class ProbeLimits:
    """The limits for one kind of sampler. A gap is the difference between two log-probabilities of a token, in nats."""

    rounding: float  # the largest mean gap that different kernels can explain
    # A sampler is stale if average(gaps to this version) > ratio × average(gaps to an earlier version) + margin.
    average: Callable[[np.ndarray], Any]
    ratio: float
    margin: float
    # If the same weights always give the same scores, an ignored update shows at once as an unchanged answer, and only
    # the last version needs to be kept. With noisy scores it may take several updates to show.
    repeatable: bool


def server_limits(precision: str) -> ProbeLimits:
    """Return the limits for vLLM and SGLang."""
    rounding = {"fp32": 0.005, "bf16": 0.25}[precision]
    # They use the median, since a single token that is routed to another expert would move the mean.
    return ProbeLimits(rounding, np.median, ratio=4, margin=rounding / 10, repeatable=True)


TINKER_LIMITS = ProbeLimits(rounding=0.5, average=np.mean, ratio=3, margin=1e-3, repeatable=False)


class ProbeCheck:
    """Judges one sampler's scores of the probe, after each weight update."""

    def __init__(self, limits: ProbeLimits) -> None:
        self.limits = limits
        self._earlier: dict[int, np.ndarray] = {}  # the learner's scores, by version
        self._last_served: np.ndarray | None = None

    def fault(self, version: int, learner: Sequence[float], sampler: Sequence[float] | np.ndarray) -> str | None:
        """Return the reason to think that the sampler does not have this version, or None if it passes."""
        expected = np.array(learner, dtype=float)
        served = np.array(sampler, dtype=float)
        if served.shape != expected.shape:
            return f"it scored {len(served)} tokens of the probe, and the learner {len(expected)}"

        reasons = []
        gap = abs(served - expected).mean()
        if not gap <= self.limits.rounding:  # also true for NaN
            reasons.append(f"rounding explains only {self.limits.rounding}")
        unchanged = self._last_served is not None and np.array_equal(served, self._last_served)
        if not unchanged:
            stale_version = self._nearer_version(expected, served)
            if stale_version is not None:
                reasons.append(f"it answers like version {stale_version}")
        elif self._learner_has_changed(expected):
            reasons.append("its answer is what it was before, although the learner's has changed")
        if reasons:
            return ", and ".join([f"on the probe it is off by {gap:.3g}", *reasons])

        if not self.limits.repeatable:
            self._earlier[version] = expected
        elif not unchanged:
            self._earlier = {version: expected}
            self._last_served = served
        return None

    def _nearer_version(self, expected: np.ndarray, served: np.ndarray) -> int | None:
        """Return the latest earlier version whose scores are much nearer to the sampler's than the expected ones."""
        limits = self.limits
        gap = limits.average(abs(served - expected))
        for version, earlier in reversed(self._earlier.items()):
            if gap > limits.ratio * limits.average(abs(served - earlier)) + limits.margin:
                return version
        return None

    def _learner_has_changed(self, expected: np.ndarray) -> bool:
        """Compare the learner's scores with those that it gave when the sampler's last changed."""
        (earlier,) = self._earlier.values()
        change = abs(expected - earlier)
        # A change near the last bit may show in a few tokens on one side, and in none on the other.
        return bool((change > 0).mean() >= 0.9 and change.mean() > 1e-5)
