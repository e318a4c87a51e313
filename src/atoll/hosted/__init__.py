"""Tinker: a hosted learner and sampler."""
