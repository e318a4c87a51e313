"""Episodes in, samples out: pure functions."""
