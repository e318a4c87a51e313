"""A local copy of what a URL names."""

from pathlib import Path


def local(location: str) -> Path:
    return Path(location)
