"""Environments set up a task, answer the agent's actions, and grade the result.

To add one, start with `base.py`. `shell.py` is a whole example.
"""
