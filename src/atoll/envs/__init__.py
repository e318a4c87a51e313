"""Environments: what an agent acts on, and how the result is graded."""
