"""Learner ranks, samplers and rollout workers, placed by Ray."""
