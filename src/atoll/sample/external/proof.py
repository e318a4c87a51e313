"""Whether a server has the learner's weights, judged by the log-probabilities that both give to a fixed probe."""

import numpy as np

# The mean difference that other kernels may cause, in nats.
ROUNDING = {"fp32": 0.005, "bf16": 0.25}


class Proof:
    """One update is often smaller than rounding, so each answer is also compared with those before it."""

    def __init__(self, precision: str) -> None:
        self.rounding = ROUNDING[precision]
        self._last: tuple[np.ndarray, np.ndarray] | None = None  # both answers, when the server's last changed

    def fault(self, learner: list[float], server: list[float]) -> str | None:
        expected, served = np.array(learner, dtype=float), np.array(server, dtype=float)
        if served.shape != expected.shape:
            return f"it scored {len(served)} tokens of the probe, and the learner {len(expected)}"
        gap = abs(served - expected)
        if not gap.mean() <= self.rounding:
            return f"their log-probabilities differ by {gap.mean():.3g}, and rounding explains {self.rounding}"
        if self._last:
            expected_before, served_before = self._last
            if np.array_equal(served, served_before):
                # A change near the last bit may show in a few of one side's tokens, and in none of the other's.
                change = abs(expected - expected_before)
                moved = (change > 0).mean() >= 0.9 and change.mean() > 1e-5
                return "its answer to the probe is what it was before, and the learner's is not" if moved else None
            # Medians, since one token that goes to another expert moves a mean.
            if np.median(gap) > 4 * np.median(abs(served - expected_before)) + self.rounding / 10:
                return "its answer to the probe is nearer to the learner's old one than to its new one"
        self._last = expected, served
        return None
