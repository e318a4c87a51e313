"""The built-in graders of `kind = "answer"`."""

from typing import Any

from atoll.core.records import Task
from atoll.tasks.formats import folded


def row_of(task: Task) -> dict[str, Any]:
    """With `Entry Point` as `entry_point`. The task keeps its own spelling, on which its id depends."""
    return {folded(key): value for key, value in task.data.items()}
