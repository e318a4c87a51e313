"""Measure how deeply a JSON or TOML value is nested, without recursion."""

from typing import Any


def is_deeper_than(value: Any, limit: int) -> bool:
    """Return whether `value` has more than `limit` levels of lists and tables. One that contains itself always has."""
    level = [value]
    for _ in range(limit + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        if not containers:
            return False
        level = []
        for container in containers.values():
            level.extend(container.values() if isinstance(container, dict) else container)
    return True
