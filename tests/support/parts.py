"""Real parts that a machine may lack."""

import os

import pytest


def require(present, what):
    """Skip without the part, except in CI, which must run everything."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
